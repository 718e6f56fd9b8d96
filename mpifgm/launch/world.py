"""All the ranks of a launched script, at every site, as one of them sees them.

Whenever the script needs the other ranks, it comes here with a *want*: to train a batch, to read the model, or a
collective. The ranks of a site meet, and their leader does what is wanted. A rank that wants to read is served
first, and alone if need be, since often only rank 0 saves. The others then say their wants again.

Every collective is an all-gather of bytes, which goes from the leader through rank 0.
"""

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Protocol

from mpifgm.api.process import Connection, FollowerLink
from mpifgm.errors import FAILED, RunError
from mpifgm.messages import COORDINATOR
from mpifgm.runtime import messages as m
from mpifgm.runtime.node import Work
from mpifgm.runtime.site.group.collectives import SiteGroup

READ, _WITHIN = "reading the model", " within the site"


class Training(Protocol):
    """What is asked of a site that has joined. `edited` are the tensors that the script has just set itself."""

    def batches(self) -> int: ...
    def wait(self, has_come: Callable[[], object]) -> None: ...
    def settle(self) -> list[int] | None: ...
    def show(self, edited: list[int]) -> None: ...

    def meet(self, edited: list[int]) -> None:
        """At the other ranks, whenever the leader calls them."""


class World:
    def __init__(self, link: Connection | FollowerLink, site_group: SiteGroup) -> None:
        self._link, self.site_group = link, site_group
        self.training: Training | None = None
        self._listening, self._is_joining = threading.Lock(), False
        if isinstance(link, Connection):
            link.rank.while_away = lambda: self._listen_from_afar(link)

    def hand_over(self) -> None:
        """The site is about to join, and from here on `join`'s own code listens."""
        with self._listening:
            self._is_joining = True

    def gather(self, operation: str, part: bytes) -> list[bytes]:
        """Every rank's part, in the order of the ranks."""
        return list(self._want(operation, part))

    def gather_within(self, operation: str, part: bytes) -> list[bytes]:
        """The same, of this site's ranks alone."""
        return list(self._want(operation + _WITHIN, part))

    def before_batch(self) -> None:
        self.gather_within("a batch", b"")

    def before_reading(self) -> None:
        self._want(READ)

    def _want(self, operation: str, part: bytes = b"") -> Sequence[bytes]:
        if not isinstance(link := self._link, Connection):
            return self._follow(operation, part)
        if link.node.quiet:  # The run has failed, and this is the script's way out, such as a `finally` clause.
            sys.exit(link.rank.exit_status or FAILED)
        while True:
            operations, parts = zip((operation, part), *self.site_group.answers(), strict=True)
            if READ not in operations:
                break
            assert self.training
            self._tell("read", edited := self.training.settle())
            if edited is not None:
                self.training.show(edited)
            if operation == READ:
                return ()
        if other := next((other for other in operations if other != operation), None):
            raise RunError(
                f"the script is at {operation} on one rank, and at {other} on another. Every rank must call the same "
                "collectives in the same order, as under torchrun."
            )
        gathered: Sequence[bytes] = parts
        if not operation.endswith(_WITHIN):
            gathered = self._exchange(link, m.Given(operation, self.training.batches() if self.training else 0, parts))
        self._tell("done", gathered)
        return gathered

    def _follow(self, operation: str, part: bytes) -> Sequence[bytes]:
        self.site_group.answer((operation, part))
        while True:
            match self.site_group.hear():
                case "meet", edited if self.training:
                    self.training.meet(list(edited))
                case "read", edited if self.training:
                    if edited is not None:
                        self.training.show(list(edited))
                    if operation == READ:
                        return ()
                    self.site_group.answer((operation, part))
                case "done", gathered:
                    return gathered

    def _exchange(self, link: Connection, given: m.Given) -> list[bytes]:
        node = link.node
        node.gathered = None
        node.send(COORDINATOR, given)
        if self.training:
            self.training.wait(lambda: node.gathered)
        else:
            with self._listening:
                link.rank.drive(self._until_gathered(link))
        assert node.gathered
        parts = node.gathered.others | {node.rank: given.parts}
        return [part for site in sorted(parts) for part in parts[site]]

    def _until_gathered(self, link: Connection) -> Work[None]:
        link.node.listen()
        while not link.node.gathered:
            yield False
            link.node.listen()

    def _listen_from_afar(self, link: Connection) -> None:
        """A script may take long over its data, and must end meanwhile if the run does."""
        if self._listening.acquire(blocking=False):
            try:
                if not (self._is_joining or link.node.quiet):
                    link.node.listen()
            finally:
                self._listening.release()

    def call_the_other_ranks(self, edited: list[int]) -> None:
        self._tell("meet", edited)

    def _tell(self, *command: object) -> None:
        if self.site_group.size > 1:
            self.site_group.tell(*command)
