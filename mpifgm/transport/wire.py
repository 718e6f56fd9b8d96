"""Framing, and the one place where bytes are counted."""

import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future

from mpifgm import serial
from mpifgm.errors import REFUSED, Refusal
from mpifgm.messages import COORDINATOR, Message, Send
from mpifgm.transport.base import Transport

VERSION = 2  # rises whenever a message or a payload changes


class Hello(Message, kind="runtime", code=24):
    """The first frame between a site and the coordinator, each way. Wire version 1 reads it as a refusal."""

    exit_status: int
    text: str


_HELLO = Hello(REFUSED, f"a rank speaks mpifgm wire {VERSION}; install one release on all")


def byte_column(kind: str, sender: int, receiver: int) -> str:
    if kind != "model":
        return f"bytes_{kind}"
    return "bytes_up" if receiver == COORDINATOR else "bytes_down" if sender == COORDINATOR else "bytes_peer"


class Wire:
    def __init__(self, transport: Transport, types: Sequence[type[Message]]) -> None:
        self.transport, self.rank, self.size = transport, transport.rank, transport.size
        self._types: dict[int, type[Message]] = {cls.code: cls for cls in types} | {Hello.code: Hello}
        assert len(self._types) == len(types) + 1, "two messages have one code"
        others = set(range(1, self.size)) if self.rank == COORDINATOR else {COORDINATOR}
        self._to_greet, self._to_hear, self.foreign = set(others), set(others), set[int]()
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
            for to, message in sends:
                if to in self._to_greet:
                    self._to_greet.remove(to)
                    self._outbox.append(Send(to, _HELLO))
                self._outbox.append(Send(to, message))
            while self._outbox:
                to, message = self._outbox[0]
                if any(isinstance(field, Future) and not field.done() for field in message.fields()):
                    return
                self._outbox.popleft()
                if message is not framed:  # a broadcast is framed once, and held once
                    fields = (field.result() if isinstance(field, Future) else field for field in message.fields())
                    framed, frame = message, serial.dumps((message.code, *fields))
                self._count(to, True, message, len(frame))
                self.transport.send(to, frame)

    def receive(self) -> Iterator[tuple[int, Message]]:
        self.send(())
        while arrival := self.transport.receive():
            sender, frame = arrival
            if sender in self.foreign:
                continue
            if sender in self._to_hear:
                self._check_greeting(sender, frame)
                continue
            code, *values = serial.loads(frame)
            message = self._types[code](*values)
            self._count(sender, False, message, len(frame))
            yield sender, message

    def rows(self) -> list[tuple[int, bool, str, str, int, int]]:
        """Peer, whether sent, message, kind, count and bytes."""
        with self.lock:
            counts = self._counts.items()
            return sorted((peer, sent, cls.__name__, cls.kind, n, size) for (peer, sent, cls), (n, size) in counts)

    def _check_greeting(self, sender: int, frame: bytearray) -> None:
        self._to_hear.remove(sender)
        if frame != serial.dumps((Hello.code, *_HELLO.fields())):
            self.foreign.add(sender)
            raise Refusal(
                f"Rank {sender} runs another release of mpifgm than rank {self.rank}, whose wire has version "
                f"{VERSION}. Install the same release everywhere."
            )
        self._count(sender, False, _HELLO, len(frame))

    def _count(self, peer: int, sent: bool, message: Message, size: int) -> None:
        column = byte_column(message.kind, *((self.rank, peer) if sent else (peer, self.rank)))
        with self.lock:
            counts = self._counts.setdefault((peer, sent, type(message)), [0, 0])
            counts[0] += 1
            counts[1] += size
            self.totals[column] += size
            if sent and peer != COORDINATOR:
                self.to_sites[column] += size
