"""Framing, and the one place where bytes are counted."""

import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Protocol

from mpifgm import serial
from mpifgm.messages import COORDINATOR, Message, Send


class Transport(Protocol):
    rank: int
    size: int
    lost: set[int]  # ranks that have died, or been given up on

    def send(self, to: int, frame: bytearray) -> None:
        """Never blocks, and never changes `frame`."""

    def receive(self) -> tuple[int, bytearray] | None:
        """The next whole frame and its sender, if one has arrived."""


def byte_column(kind: str, sender: int, receiver: int) -> str:
    if kind != "model":
        return f"bytes_{kind}"
    return "bytes_up" if receiver == COORDINATOR else "bytes_down" if sender == COORDINATOR else "bytes_peer"


class Wire:
    """Every rank must be given the same `types` in the same order."""

    def __init__(self, transport: Transport, types: Sequence[type[Message]]) -> None:
        self.transport, self.rank, self.size = transport, transport.rank, transport.size
        self._types = types
        self._codes = {cls: code for code, cls in enumerate(types)}
        self._counts: dict[tuple[int, bool, type[Message]], list[int]] = {}
        self.totals: Counter[str] = Counter()  # by summary column, in both directions
        self.to_sites: Counter[str] = Counter()  # the part sent to sites
        self._outbox: deque[Send] = deque()
        self.lock = threading.RLock()  # heartbeats are sent from another thread

    def send(self, sends: Iterable[Send]) -> None:
        """A message with a field that is still being computed waits, and all after it, for a later call."""
        framed: Message | None = None
        frame = bytearray()
        with self.lock:
            self._outbox.extend(sends)
            while self._outbox:
                to, message = self._outbox[0]
                if any(isinstance(field, Future) and not field.done() for field in message.fields()):
                    return
                self._outbox.popleft()
                if message is not framed:  # a broadcast is framed once, and held once
                    fields = (field.result() if isinstance(field, Future) else field for field in message.fields())
                    framed, frame = message, serial.dumps((self._codes[type(message)], *fields))
                self._count(to, True, message, len(frame))
                self.transport.send(to, frame)

    def receive(self) -> Iterator[tuple[int, Message]]:
        self.send(())
        while arrival := self.transport.receive():
            sender, frame = arrival
            code, *values = serial.loads(frame)
            message = self._types[code](*values)
            self._count(sender, False, message, len(frame))
            yield sender, message

    def rows(self) -> list[tuple[int, bool, str, str, int, int]]:
        """Peer, whether sent, message, kind, count and bytes."""
        with self.lock:
            counts = self._counts.items()
            return sorted((peer, sent, cls.__name__, cls.kind, n, size) for (peer, sent, cls), (n, size) in counts)

    def _count(self, peer: int, sent: bool, message: Message, size: int) -> None:
        column = byte_column(message.kind, *((self.rank, peer) if sent else (peer, self.rank)))
        with self.lock:
            counts = self._counts.setdefault((peer, sent, type(message)), [0, 0])
            counts[0] += 1
            counts[1] += size
            self.totals[column] += size
            if sent and peer != COORDINATOR:
                self.to_sites[column] += size
