"""The base of every message, and the kinds that bytes are counted under."""

import inspect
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
    _records: ClassVar[dict[str, Any]]
    __match_args__: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls, kind: Kind, code: int) -> None:
        cls.kind, cls.code = kind, code
        cls._records = {name: hint for name, hint in inspect.get_annotations(cls).items() if hasattr(hint, "_make")}
        dataclass(frozen=True)(cls)

    def __post_init__(self) -> None:
        """A named tuple arrives as a plain one, and gets its names back here."""
        for name, record in self._records.items():
            if type(value := getattr(self, name)) is tuple:
                object.__setattr__(self, name, record(*value))

    def fields(self) -> tuple[Any, ...]:
        return tuple(vars(self).values())


class Send(NamedTuple):
    to: int
    message: Message
