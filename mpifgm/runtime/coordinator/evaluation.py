"""Scoring the shared model, as the run goes and at its end: on rank 0's held-out data, or at the sites on theirs."""

import math
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from typing import Any

from mpifgm.compression.segments import State, common_segments
from mpifgm.learning.score import Score
from mpifgm.learning.scoring import Tally, doubts
from mpifgm.messages import Send
from mpifgm.protocols.base import Note
from mpifgm.records.live import say
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.coordinator.recording import Moment, Recorder, verdict
from mpifgm.runtime.coordinator.roster import Roster
from mpifgm.runtime.coordinator.setup import Setup
from mpifgm.runtime.node import Work
from mpifgm.runtime.shared_model import SharedState

_EVALUATIONS = 10
_OPEN_ENDED_EVALUATION = 200
_VALIDATIONS = 50  # A run has no more than this many.
_OPEN_ENDED = 40  # A run of unknown length has this many batches between them.
_MOST_PENDING = 4
_CLEARLY_BETTER = 0.99  # Within this share of the last model's loss, the last is kept, as its steps were the finest.

Sums = dict[int, tuple[int, float]]  # These are each site's examples and summed loss.


class Evaluator:
    def __init__(self, roster: Roster, setup: Setup, recorder: Recorder) -> None:
        hub, self._roster = roster.hub, roster
        self._hub, self._model, self._merger, self._recorder = hub, setup.model, setup.merger, recorder
        total, every = hub.config.stop.batches, hub.config.evaluation.every
        usual = max(1, total // _EVALUATIONS) if total else _OPEN_ENDED_EVALUATION
        self._every = usual if every is None else every
        self._last = (0, -1)  # The last evaluation was in this interval of batches, and in this round.
        self._running: tuple[Moment, Future[Score]] | None = None
        self._at_sites: dict[int, tuple[Moment, set[int], Score]] = {}  # The set has those that have yet to answer.
        hub.registry.register("evaluated", lambda: self._last, lambda last: setattr(self, "_last", last))

    def poll(self) -> Work[None]:
        hub, recorder = self._hub, self._recorder
        if self._model and self._is_due():
            self._last, moment = (hub.members.batches // self._every, recorder.counters()[0]), recorder.moment()
            if self._model.held_out:
                state = yield from self.shared_state()
                self._running = moment, self._model.evaluate(state, self._position(), in_background=hub.may_lag)
            elif hub.config.sites_score:
                self._at_sites[moment.batches] = moment, set(hub.live), Score()
                hub.mail.post([Send(site, m.Assess(moment.batches)) for site in sorted(hub.live)])
        if self._running and self._running[1].done():
            self.finish()

    def take(self, site: int, answer: m.Assessed) -> None:
        if answer.batches not in self._at_sites:  # It was asked for before a resume.
            return
        (moment, awaited, so_far), score = self._at_sites.pop(answer.batches), answer.score or Score()
        if score.examples:
            self._recorder.of_site(site, {"accuracy": score.accuracy, "loss": score.mean_loss}, moment.batches)
        if awaited := (awaited - {site}) & self._hub.live:
            self._at_sites[answer.batches] = moment, awaited, so_far.plus(score)
        elif so_far.plus(score).examples:
            self._recorder.evaluated(so_far.plus(score), moment)

    def finish(self) -> None:
        if self._running:
            (moment, scoring), self._running = self._running, None
            self._recorder.evaluated(scoring.result(), moment)

    def conclude(self, state: State) -> Work[list[str]]:
        """Logs the final model's scores. Returns what there is to say about them."""
        hub, model = self._hub, self._model
        assert model
        tally, score = Tally(model.schema, stays_here=bool(model.held_out)), Score()
        hub.broadcast(m.ScoreModel(hub.members.batches))
        if model.held_out:
            with hub.timed("compute"):
                score = model.evaluate(state, self._position(), False, tally).result()
        replies = yield from hub.gather(m.Scored, "score the final model")
        for site, reply in replies.items():
            with self._roster.blame(site, Exception):
                if not model.held_out:
                    tally.absorb(reply.tally)
                    score = score.plus(reply.score or Score())
                spent = {} if reply.epsilon is None else {"epsilon": reply.epsilon}
                self._recorder.of_site(site, reply.results | spent, hub.members.batches)
        remarks = verdict({hub.name_of(site): reply.results for site, reply in replies.items()})
        if score.examples:
            self._recorder.evaluated(score, self._recorder.moment())
            self._recorder.measured(metrics := tally.metrics())
            if doubt := doubts(metrics, score.accuracy, model.schema):
                remarks.append(f"warning: {doubt}")
        return remarks

    def shared_state(self) -> Work[State]:
        assert self._merger.anchor is not None
        if self._hub.config.definition.keeps_anchor:
            return self._merger.anchor
        request = m.Fetch(tuple(common_segments(self._merger.layout)))
        return (yield from self._hub.ask(request, m.Snapshot, "send its model", 1))[1].state

    def _is_due(self) -> bool:
        members = self._hub.members
        if not self._every or self._running or members.all_done or members.batches // self._every <= self._last[0]:
            return False
        return self._recorder.counters()[0] != self._last[1] or self._hub.config.data.drift != "none"

    def _position(self) -> int:
        return max(0, self._hub.members.batches - 1)


class Validator:
    """Keeping the best model. Sites score the shared one on rows that they have set aside, and only sums travel.

    Two losses are compared only over the same sites. Otherwise a model from before a site with hard data joined would
    always look the best.
    """

    def __init__(self, hub: Hub, merger: SharedState, active: bool) -> None:
        self._hub, self._merger, self._active = hub, merger, active
        self._every = max(1, hub.config.stop.batches // _VALIDATIONS) if hub.config.stop.batches else _OPEN_ENDED
        self._asked_at = 0
        self._pending: dict[int, tuple[State, set[int], Sums]] = {}  # The set has those that have yet to answer.
        self._best: tuple[Sums, int, State | None] = {}, 0, None
        hub.registry.register("validator", self._state, self._restore)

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

    def _state(self) -> dict[str, Any]:
        return {"asked_at": self._asked_at, "pending": self._pending, "best": self._best}

    def _restore(self, state: dict[str, Any]) -> None:
        self._asked_at, self._best = state["asked_at"], state["best"]
        self._pending = state["pending"] if self._hub.registry.is_whole else {}


def _mean_loss(sums: Sums, sites: Collection[int]) -> float:
    """It is infinite unless all of those sites have scored the model."""
    if not sums.keys() >= set(sites) or not (examples := sum(sums[site][0] for site in sites)):
        return math.inf
    return math.fsum(sums[site][1] for site in sites) / examples
