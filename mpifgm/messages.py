"""The base of every message, and the kinds that bytes are counted under."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar, dataclass_transform

from pydantic_core import core_schema

from mpifgm import serial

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

    @classmethod
    def from_fields(cls, values: Sequence[Any]) -> Self:
        """The values come from the wire or a checkpoint, and get their types back here."""
        return cls(*serial.as_arguments(cls, values))

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        """For a message that is a field of another."""
        return core_schema.no_info_plain_validator_function(cls.from_fields)

    def fields(self) -> tuple[Any, ...]:
        return tuple(vars(self).values())


M = TypeVar("M", bound=Message)


class Send(NamedTuple):
    to: int
    message: Message
