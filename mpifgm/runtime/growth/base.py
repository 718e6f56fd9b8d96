"""What the runtime asks of a model that can grow. Its messages travel as mail, beside the protocol's."""

from collections.abc import Iterator
from typing import Protocol

from mpifgm.messages import Message
from mpifgm.protocols.base import Note


class SiteGrowth(Protocol):
    wanted: tuple[int, ...] | None  # the site trains nothing until it has that

    def take(self, answer: Message) -> None: ...


class SharedGrowth(Protocol):
    """Each method yields what to tell all sites, and what to log."""

    planned_steps: int  # carried out so far

    def grant(self, request: Message) -> Iterator[tuple[Message, Note]]: ...
    def after_round(self, batches: int) -> Iterator[tuple[Message, Note]]: ...
