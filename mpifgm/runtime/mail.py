"""The protocol's messages at one rank, held until the timing says to deliver them."""

from collections import Counter, deque
from collections.abc import Iterable
from typing import Any, TypeVar

from mpifgm.messages import Message, Send
from mpifgm.runtime.messages import MAIL
from mpifgm.transport.wire import Wire

M = TypeVar("M", bound=Message)

_BY_NAME: dict[str, type[Message]] = {cls.__name__: cls for cls in MAIL}
assert len(_BY_NAME) == len(MAIL), "checkpoints tell held messages apart by name"


class Mail:
    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._held: dict[int, deque[Message]] = {}
        self.sent: Counter[int] = Counter()
        self.received = 0
        self.notes_receivers = False  # Under a deterministic timing, rank 0 must learn of every message.
        self.unreported: list[int] = []

    def post(self, sends: list[Send]) -> None:
        if sends:
            self._wire.send(sends)
            self.sent.update(send.to for send in sends)
            if self.notes_receivers:
                self.unreported += [send.to for send in sends]

    def report(self) -> tuple[int, ...]:
        """Who was sent a message since the last call."""
        destinations, self.unreported = tuple(self.unreported), []
        return destinations

    def hold(self, sender: int, message: Message) -> None:
        self._held.setdefault(sender, deque()).append(message)
        self.received += 1

    def has(self, senders: Iterable[int]) -> bool:
        return all(len(self._held.get(sender, ())) >= count for sender, count in Counter(senders).items())

    def peek(self, sender: int) -> Message:
        return self._held[sender][0]

    def take(self, sender: int) -> Message:
        message = self._held[sender].popleft()
        if not self._held[sender]:
            del self._held[sender]
        return message

    def pluck(self, kind: type[M]) -> list[tuple[int, M]]:
        """Takes these out of turn, for a rank that cannot act on the mail before them."""
        found = [(sender, m) for sender, queue in self._held.items() for m in queue if isinstance(m, kind)]
        for sender in {sender for sender, _ in found}:
            self._held[sender] = deque(m for m in self._held[sender] if not isinstance(m, kind))
            if not self._held[sender]:
                del self._held[sender]
        return found

    def next_sender(self) -> int | None:
        return next(iter(self._held), None)

    def discard(self, sender: int) -> None:
        self._held.pop(sender, None)

    def clear(self) -> None:
        self._held, self.unreported = {}, []

    def state_dict(self) -> list[tuple[int, str, tuple[Any, ...]]]:
        return [(sender, type(m).__name__, m.fields()) for sender, queue in self._held.items() for m in queue]

    def load_state_dict(self, held: Iterable[tuple[int, str, tuple[Any, ...]]]) -> None:
        for sender, name, values in held:
            self._held.setdefault(sender, deque()).append(_BY_NAME[name].from_fields(values))
