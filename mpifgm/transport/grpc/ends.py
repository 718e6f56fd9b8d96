"""What the two ends share. gRPC's threads move the bytes, and whole frames wait here for the rank."""

import os
import threading
import time
from collections import Counter, deque
from typing import NoReturn

import grpc

from mpifgm.transport.grpc.conduit import Conduit

_ASKING_SECONDS = 0.05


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
