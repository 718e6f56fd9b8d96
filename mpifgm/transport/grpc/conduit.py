"""What the two ends share. gRPC's threads move the bytes, and whole frames wait at an `End` for the rank.

A `Conduit` has one site's frames, both ways, across any number of streams. A frame goes in pieces. Each packet says how
many of the other side's pieces have arrived, and a piece is kept until then, so a new stream goes on exactly where the
last one broke.
"""

import os
import struct
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from enum import IntEnum
from typing import NoReturn

import grpc

from mpifgm.errors import ProtocolError

PIECE = 1 << 16  # bytes; half a second at 1 Mbit/s
HEADER = struct.Struct("<BI")  # the kind, and the pieces received, modulo 2³²
METHOD = "/mpifgm.Wire/Talk"
_UNCONFIRMED = 16  # pieces, after which a receipt goes even if nothing else does
OPTIONS = {
    "grpc.max_receive_message_length": PIECE + HEADER.size,
    "grpc.keepalive_time_ms": 20_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.ping_timeout_ms": 20_000,  # This, and not the one above, ends a link whose pings go unanswered.
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,
}
_ASKING_SECONDS = 0.05


class Kind(IntEnum):
    MORE, LAST, RECEIPT, ASK = range(4)


class Conduit:
    def __init__(self, largest_frame: float = float("inf")) -> None:
        self.largest_frame = largest_frame
        self.received = self.backlog = 0  # pieces that have come; bytes that the other side has not confirmed
        self.broken_at: float | None = time.monotonic()
        self._changed = threading.Condition()
        self._pieces: deque[tuple[Kind, memoryview]] = deque()
        self._confirmed = self._written = self._reported = self._stream = 0
        self._partial = bytearray()
        self._due: Kind | None = None
        self._closing = False

    def put(self, frame: bytearray) -> None:
        view = memoryview(frame)
        with self._changed:
            for start in range(0, len(frame), PIECE):
                self._pieces.append((Kind.MORE if start + PIECE < len(frame) else Kind.LAST, view[start:][:PIECE]))
            self.backlog += len(frame)
            self._changed.notify_all()

    def attach(self, received_there: int) -> int:
        """Returns the new stream's number. Any earlier one ends."""
        with self._changed:
            self._confirm(received_there)
            self._written, self._due, self.broken_at = self._confirmed, Kind.RECEIPT, None
            self._stream += 1
            self._changed.notify_all()
            return self._stream

    def detach(self, stream: int) -> None:
        with self._changed:
            if stream == self._stream:
                self._stream, self.broken_at = stream + 1, time.monotonic()
                self._changed.notify_all()

    def close(self) -> None:
        """The stream ends when it has carried what is waiting."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()

    def packets(self, stream: int) -> Iterator[bytes]:
        """gRPC takes the next only when the link has room for it."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: stream != self._stream or self._unwritten or self._due or self._closing)
                if stream != self._stream or not (self._unwritten or self._due):
                    return
                if self._due is Kind.RECEIPT or not self._unwritten:
                    kind, piece, self._due = self._due, memoryview(b""), None
                else:
                    kind, piece = self._pieces[self._written - self._confirmed]
                    self._written += 1
                self._reported = self.received
                header = HEADER.pack(kind, self.received % 2**32)
            yield header + piece

    def take(self, packet: bytes, stream: int) -> bytearray | None:
        """The frame that this packet completes, if any."""
        kind, received_there = header_of(packet)
        with self._changed:
            if stream != self._stream:
                return None
            self._confirm(received_there)
            self.received += kind <= Kind.LAST
            if kind is Kind.ASK or self.received - self._reported >= _UNCONFIRMED:
                self._due = Kind.RECEIPT
                self._changed.notify_all()
            if kind > Kind.LAST:
                return None
            if not 0 < len(self._partial) + len(packet) - HEADER.size <= self.largest_frame:
                raise ProtocolError(f"a frame is empty, or above the {self.largest_frame:,} bytes that are allowed")
            self._partial += memoryview(packet)[HEADER.size :]
            if kind is Kind.MORE:
                return None
            frame, self._partial = self._partial, bytearray()
            return frame

    def ask_for_a_receipt(self) -> None:
        with self._changed:
            self._due = self._due or Kind.ASK
            self._changed.notify_all()

    @property
    def _unwritten(self) -> bool:
        return self._written - self._confirmed < len(self._pieces)

    def _confirm(self, received_there: int) -> None:
        new = (received_there - self._confirmed) % 2**32
        if new > self._written - self._confirmed:
            raise ProtocolError("a packet confirms pieces that were never sent")
        for _ in range(new):
            self.backlog -= len(self._pieces.popleft()[1])
        self._confirmed += new


def header_of(packet: bytes) -> tuple[Kind, int]:
    if len(packet) < HEADER.size or packet[0] > max(Kind):
        raise ProtocolError("a packet has no header")
    return Kind(packet[0]), HEADER.unpack_from(packet)[1]


class End:
    tolerant = True

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size, self.about = rank, size, {"grpc": grpc.__version__}
        self.lost: set[int] = set()
        self.pieces_from: Counter[int] = Counter()
        self._changed = threading.Condition()
        self._inbox: deque[tuple[int, Conduit, bytearray]] = deque()
        # A new conduit is sent to only from when the rank has been told of it, so it gets no frame meant for the last.
        self._conduits: dict[int, Conduit] = {}

    def send(self, to: int, frame: bytearray) -> None:
        if conduit := self._conduits.get(to):
            conduit.put(frame)

    def receive(self) -> tuple[int, bytearray] | None:
        with self._changed:
            while self._inbox:
                sender, conduit, frame = self._inbox.popleft()
                self._changed.notify_all()
                if not frame:
                    self._conduits[sender] = conduit
                if self._conduits.get(sender) is conduit:
                    return sender, frame
        return None

    def pump(self) -> bool:
        return False

    def wait(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._inbox, seconds)

    def flush(self, seconds: float, mending: float = 0.0) -> None:
        """A stream that has broken is given `mending` seconds to come back."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            recently = time.monotonic() - mending
            conduits = (one for one in list(self._conduits.values()) if one.backlog)
            unconfirmed = [one for one in conduits if not one.broken_at or one.broken_at > recently]
            if not unconfirmed:
                return
            for conduit in unconfirmed:
                conduit.ask_for_a_receipt()
            time.sleep(_ASKING_SECONDS)

    def abort(self, status: int) -> NoReturn:
        self.flush(2)
        os._exit(status)

    def _arrived(self, sender: int, conduit: Conduit, frame: bytearray) -> None:
        with self._changed:
            self._inbox.append((sender, conduit, frame))
            self._changed.notify_all()
