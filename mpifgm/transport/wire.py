"""Framing, and the one place where bytes are counted."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future

from mpifgm import serial
from mpifgm.errors import ProtocolError, Refusal
from mpifgm.messages import COORDINATOR, Message, Send
from mpifgm.transport.base import Transport

VERSION = 7  # rises whenever a message or a payload changes


class Hello(Message, kind="runtime", code=24):
    """The first frame between a site and the coordinator, each way."""

    release: str


class TimingProbe(Message, kind="control", code=120):
    """It goes just before a frame whose time on the link is to be measured."""


class Anew(Message, kind="runtime", code=-1):
    """Never sent: a party has dialled in or restarted, and knows nothing of what was said before."""


_HELLO = Hello(f"mpifgm wire {VERSION}")


def byte_column(kind: str, sender: int, receiver: int) -> str:
    if kind != "model":
        return f"bytes_{kind}"
    return "bytes_up" if receiver == COORDINATOR else "bytes_down" if sender == COORDINATOR else "bytes_peer"


class Wire:
    def __init__(self, transport: Transport, types: Sequence[type[Message]]) -> None:
        self.transport, self.rank, self.size = transport, transport.rank, transport.size
        known: list[type[Message]] = [*types, Hello, TimingProbe]
        self._types = {cls.code: cls for cls in known}
        assert len(self._types) == len(known), "two messages have one code"
        others = set(range(1, self.size)) if self.rank == COORDINATOR else {COORDINATOR}
        self._to_greet, self._to_hear, self.foreign = set(others), set(others), set[int]()
        self._counts: dict[tuple[int, bool, type[Message]], list[int]] = {}
        self.totals: Counter[str] = Counter()  # by summary column, in both directions
        self.to_sites: Counter[str] = Counter()  # the part sent to sites
        self._outbox: deque[Send] = deque()
        self.on_bad_frame: Callable[[int, Exception], None] | None = None  # Without it, the error is raised.
        self.gate: Callable[[Message], Message] = lambda message: message  # All that is sent passes through it.
        self.timed: tuple[type[Message], ...] = ()
        self.on_timed_frame: Callable[[int, int, float], None] = lambda sender, size, seconds: None
        self._probed_at: dict[int, float] = {}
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
                self._outbox.append(Send(to, self.gate(message)))
            while self._outbox:
                to, message = self._outbox[0]
                if any(isinstance(field, Future) and not field.done() for field in message.fields()):
                    return
                self._outbox.popleft()
                if message is not framed:  # a broadcast is framed once, and held once
                    fields = (field.result() if isinstance(field, Future) else field for field in message.fields())
                    framed, frame = message, serial.dumps((message.code, *fields))
                if isinstance(message, self.timed):
                    self._count(to, True, TimingProbe(), len(probe := serial.dumps((TimingProbe.code,))))
                    self.transport.send(to, probe)
                self._count(to, True, message, len(frame))
                self.transport.send(to, frame)

    def receive(self) -> Iterator[tuple[int, Message]]:
        self.send(())
        while True:
            with self.lock:  # nothing is sent between a party's new beginning and the greeting that it needs
                if not (arrival := self.transport.receive()):
                    return
                sender, frame = arrival
                if not frame:
                    self._begin_anew(sender)
            try:
                message = self._read(sender, frame) if frame else Anew()
            except (ProtocolError, Refusal) as error:
                if not self.on_bad_frame:
                    raise
                self.on_bad_frame(sender, error)
                continue
            if message:
                yield sender, message

    def decode(self, frame: bytearray) -> Message:
        match serial.loads(frame):
            case int(code), *values if code in self._types and len(values) == len(self._types[code].__match_args__):
                return self._types[code].from_fields(values)
        raise ProtocolError("a frame holds no known message")

    def rows(self) -> list[tuple[int, bool, str, str, int, int]]:
        """Peer, whether sent, message, kind, count and bytes."""
        with self.lock:
            counts = self._counts.items()
            return sorted((peer, sent, cls.__name__, cls.kind, n, size) for (peer, sent, cls), (n, size) in counts)

    def _read(self, sender: int, frame: bytearray) -> Message | None:
        if sender in self.foreign:
            return None
        if sender in self._to_hear:
            self._check_greeting(sender, frame)
            return None
        if sender in self._probed_at:
            self.on_timed_frame(sender, len(frame), time.monotonic() - self._probed_at.pop(sender))
        message = self.decode(frame)
        self._count(sender, False, message, len(frame))
        if isinstance(message, TimingProbe):
            self._probed_at[sender] = time.monotonic()
            return None
        return message

    def _begin_anew(self, party: int) -> None:
        self._outbox = deque(send for send in self._outbox if send.to != party)
        self._to_greet.add(party)
        self._to_hear.add(party)
        self.foreign.discard(party)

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
