"""The base of every message, and the kinds that bytes are counted under."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, dataclass_transform

COORDINATOR = 0

Kind = Literal["model", "control", "runtime"]


@dataclass_transform(frozen_default=True)
class Message:
    """Subclasses become frozen dataclasses: `class Poll(Message, kind="control", code=58)`.

    The code names the message on the wire. One below 128 takes a single byte.
    """

    kind: ClassVar[Kind]
    code: ClassVar[int]
    __match_args__: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls, kind: Kind, code: int) -> None:
        cls.kind, cls.code = kind, code
        dataclass(frozen=True)(cls)

    def fields(self) -> tuple[Any, ...]:
        return tuple(vars(self).values())


class Send(NamedTuple):
    to: int
    message: Message
