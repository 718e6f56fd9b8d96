"""Keeping the best model. Sites score the shared one on rows that they have set aside, and only sums travel.

Two losses are compared only over the same sites. Otherwise a model from before a site with hard data joined would
always look the best.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

from mpifgm.compression.segments import State
from mpifgm.learning.base import SharedState
from mpifgm.learning.score import Score
from mpifgm.protocols.base import Note
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.node import say

_VALIDATIONS = 50  # A run has no more than this many.
_OPEN_ENDED = 40  # A run of unknown length has this many batches between them.
_MOST_PENDING = 4
_CLEARLY_BETTER = 0.99  # Within this share of the last model's loss, the last is kept, as its steps were the finest.

Sums = dict[int, tuple[int, float]]  # These are each site's examples and summed loss.


class Validator:
    def __init__(self, hub: Hub, merger: SharedState, active: bool) -> None:
        self._hub, self._merger, self._active = hub, merger, active
        self._every = max(1, hub.config.stop.batches // _VALIDATIONS) if hub.config.stop.batches else _OPEN_ENDED
        self._asked_at = 0
        self._pending: dict[int, tuple[State, set[int], Sums]] = {}  # The set has those that have yet to answer.
        self._best: tuple[Sums, int, State | None] = {}, 0, None

    def after_round(self) -> m.Assess | None:
        batches, anchor = self._hub.members.batches, self._merger.anchor
        if not (self._active and anchor and batches >= self._asked_at + self._every):
            return None
        self._asked_at = batches
        self._pending = dict(list(self._pending.items())[1 - _MOST_PENDING :])
        self._pending[batches] = {index: values.copy() for index, values in anchor.items()}, set(self._hub.live), {}
        return m.Assess(batches, True, self._best[1])

    def take(self, site: int, answer: m.Assessed) -> Note | None:
        """Returns the loss, once every site has answered."""
        if answer.batches not in self._pending:
            return None
        state, awaited, sums = self._pending.pop(answer.batches)
        sums = sums | {site: (answer.score or Score())[:2]}
        if awaited := (awaited - {site}) & self._hub.live:
            self._pending[answer.batches] = state, awaited, sums
            return None
        if (loss := _mean_loss(sums, sums)) < _mean_loss(self._best[0], sums):
            self._best = sums, answer.batches, state
        return Note("validation", loss) if loss < math.inf else None

    def better_than_the_last(self, adopted: Mapping[int, m.Adopted]) -> tuple[int, State] | None:
        sums, batches, state = self._best
        if state is None:
            return None
        loss = _mean_loss(sums, adopted)
        last = _mean_loss({site: (reply.validation or Score())[:2] for site, reply in adopted.items()}, adopted)
        if not loss < _CLEARLY_BETTER * last:
            return None
        say(f"keeping the model of batch {batches:,}, with a validation loss of {loss:.4g}; the last has {last:.4g}")
        return batches, state

    def state_dict(self) -> dict[str, Any]:
        return {"asked_at": self._asked_at, "pending": self._pending, "best": self._best}

    def load_state_dict(self, state: dict[str, Any], whole: bool) -> None:
        self._asked_at, self._best, self._pending = state["asked_at"], state["best"], state["pending"] if whole else {}


def _mean_loss(sums: Sums, sites: Collection[int]) -> float:
    """It is infinite unless all of those sites have scored the model."""
    if not sums.keys() >= set(sites) or not (examples := sum(sums[site][0] for site in sites)):
        return math.inf
    return math.fsum(sums[site][1] for site in sites) / examples
