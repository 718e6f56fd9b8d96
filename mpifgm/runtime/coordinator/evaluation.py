"""Scoring the shared model on rank 0's held-out data, as the run goes and at its end."""

from concurrent.futures import Future

from mpifgm.compression.segments import State, common_segments
from mpifgm.learning.scoring import Score
from mpifgm.learning.tally import Tally, doubts
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.coordinator.parts import Parts
from mpifgm.runtime.coordinator.recording import Moment, Recorder
from mpifgm.runtime.node import Work

_EVALUATIONS = 10
_OPEN_ENDED_EVALUATION = 200


class Evaluator:
    def __init__(self, hub: Hub, parts: Parts, recorder: Recorder) -> None:
        self._hub, self._model, self._merger, self._recorder = hub, parts.model, parts.merger, recorder
        total, every = hub.config.stop.batches, hub.config.evaluation.every
        usual = max(1, total // _EVALUATIONS) if total else _OPEN_ENDED_EVALUATION
        self._every = usual if every is None else every
        self.last = (0, -1)  # which interval of batches, and which round
        self._running: tuple[Moment, Future[Score]] | None = None

    def look(self) -> Work[None]:
        hub, recorder = self._hub, self._recorder
        if self._model and self._model.held_out and self._is_due():
            state = yield from self.shared_state()
            scoring = self._model.evaluate(state, self._position(), not (hub.simulated or hub.mail.scheduled))
            self.last = hub.members.batches // self._every, recorder.counters()[0]
            self._running = recorder.moment(), scoring
        if self._running and self._running[1].done():
            self.finish()

    def finish(self) -> None:
        if self._running:
            (moment, scoring), self._running = self._running, None
            self._recorder.evaluated(scoring.result(), moment)

    def conclude(self, state: State, farewells: dict[int, m.Farewell]) -> str | None:
        """Logs the final model's scores, which are rank 0's own or the sites'. Returns any doubt that they raise."""
        assert self._model
        tally, score = Tally(self._model.schema, stays_here=bool(self._model.held_out)), Score()
        if self._model.held_out:
            with self._hub.timed("compute"):
                score = self._model.evaluate(state, self._position(), False, tally).result()
        for site, farewell in () if self._model.held_out else farewells.items():
            with self._hub.policy.blame(site, Exception):
                tally.absorb([farewell.tally])
                score = score.plus(Score(*farewell.held_out))
        if score.examples:
            self._recorder.evaluated(score, self._recorder.moment())
            self._recorder.measured(metrics := tally.metrics())
        return doubts(metrics, score.accuracy, self._model.schema) if score.examples else None

    def shared_state(self) -> Work[State]:
        if self._hub.config.definition.keeps_anchor:
            assert self._merger.anchor is not None
            return self._merger.anchor
        self._hub.send(1, m.Fetch(tuple(common_segments(self._merger.layout))))
        return (yield from self._hub.gather(m.Snapshot, "send its model", [1]))[1].state

    def _is_due(self) -> bool:
        members = self._hub.members
        if not self._every or self._running or members.all_done or members.batches // self._every <= self.last[0]:
            return False
        return self._recorder.counters()[0] != self.last[1] or self._hub.config.data.drift != "none"

    def _position(self) -> int:
        return max(0, self._hub.members.batches - 1)
