"""What every codec does at a site and is told at the coordinator, and when a site's weights may be touched."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol, TypeVar

from mpifgm.compression.segments import Layout, State
from mpifgm.compression.update import Rate, Update

Delta = TypeVar("Delta")


class SiteSync(Protocol[Delta]):
    """It looks after some of a rank's tensors. A `Delta` is its part of a step, decoded."""

    def encode(self, batches: int, rate: Rate) -> Callable[[], Update]:
        """Takes the drift, which is then zero. It never waits for the device; its result does, on any thread."""

    def decode(self, step: Update, sent: Update) -> tuple[Delta, Collection[int]]:
        """Also gives the tensors that the step moves. It may be called on any thread."""

    def move_anchor(self, delta: Delta) -> None: ...

    def move_weights(self) -> None:
        """The weights follow all that the anchor has moved by since the last call, and keep their drift."""

    def forget(self) -> None:
        """Drops whatever it holds back."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Contribution(NamedTuple):
    update: Update
    site: int
    weight: float
    late: bool = False  # Its own round has ended without it.
    batches: int = 1


class Round(NamedTuple):
    """What a merge is told when its round ends."""

    layout: Layout
    anchor: State | None  # The merge moves it by exactly what the sites will add.
    total_weight: float
    sites: int  # This many will be sent the step.
    final: bool
    other_bytes: int = 0  # The merges that have finished send the sites this many.


class Absence:
    """A user's loop is *away* while it does something other than train, such as validating.

    Its weights are then neither read nor written. The site has nothing new to give, and steps wait for its return.
    """

    def __init__(self) -> None:
        self.is_away = False
        self.passed_over = 0  # These are the absences in a row in which it was asked for its drift.
        self._was_asked = False

    def leave(self) -> None:
        self.is_away = True

    def come_back(self) -> None:
        if self._was_asked:
            self.passed_over += 1
        self.is_away = self._was_asked = False

    def can_give(self) -> bool:
        """Call this when the site is asked for its drift."""
        self._was_asked = self.is_away
        if not self.is_away:
            self.passed_over = 0
        return not self.is_away
