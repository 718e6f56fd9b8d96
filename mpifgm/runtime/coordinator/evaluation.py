"""Scoring the shared model, as the run goes and at its end: on rank 0's held-out data, or at the sites on theirs."""

from concurrent.futures import Future
from pathlib import Path

from mpifgm.compression.segments import State, common_segments
from mpifgm.learning.score import Score
from mpifgm.learning.tally import Tally, doubts
from mpifgm.messages import Send
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.observers import by_site
from mpifgm.runtime.coordinator.observers.recording import Moment, Recorder
from mpifgm.runtime.coordinator.parts import Parts
from mpifgm.runtime.coordinator.roster import Roster
from mpifgm.runtime.node import Work

_EVALUATIONS = 10
_OPEN_ENDED_EVALUATION = 200


class Evaluator:
    def __init__(self, roster: Roster, parts: Parts, recorder: Recorder) -> None:
        hub, self._roster = roster.hub, roster
        self._hub, self._model, self._merger, self._recorder = hub, parts.model, parts.merger, recorder
        self._parts = parts
        total, every = hub.config.stop.batches, hub.config.evaluation.every
        usual = max(1, total // _EVALUATIONS) if total else _OPEN_ENDED_EVALUATION
        self._every = usual if every is None else every
        self.last = (0, -1)  # The last evaluation was in this interval of batches, and in this round.
        self._running: tuple[Moment, Future[Score]] | None = None
        self._at_sites: dict[int, tuple[Moment, set[int], Score]] = {}  # The set has those that have yet to answer.

    def look(self) -> Work[None]:
        hub, recorder = self._hub, self._recorder
        if self._model and self._is_due():
            self.last, moment = (hub.members.batches // self._every, recorder.counters()[0]), recorder.moment()
            if self._model.held_out:
                state = yield from self.shared_state()
                in_background = not (hub.simulated or hub.config.timing != "free")
                self._running = moment, self._model.evaluate(state, self._position(), in_background)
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
        hub, model, remarks = self._hub, self._model, []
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
        remarks += by_site.verdict({hub.name_of(site): reply.results for site, reply in replies.items()})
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
        self._hub.send(1, m.Fetch(tuple(common_segments(self._merger.layout))))
        return (yield from self._hub.gather(m.Snapshot, "send its model", [1]))[1].state

    def lacking(self) -> tuple[int, ...]:
        """The tensors of an export that must come from a site."""
        layout, kept = self._merger.layout, self._kept()
        lacking = [index for index in common_segments(layout) if index not in kept]
        if self._hub.config.save == "trained":
            lacking = [index for index in lacking if not layout[index].frozen or index in self._merger.thawed]
        return tuple(lacking)

    def _kept(self) -> State:
        """A job's script may have edited the shared model, which rank 0 does not see."""
        is_known = self._hub.config.definition.keeps_anchor and not self._hub.job
        return (self._merger.anchor or {}) if is_known else {}

    def export(self, path: Path) -> Work[None]:
        hub, lacking, kept = self._hub, self.lacking(), self._kept()
        fetched: State = {}
        while lacking and hub.live and not fetched:
            hub.send(site := min(hub.live), m.Fetch(lacking))
            for snapshot in (yield from hub.gather(m.Snapshot, "send the shared model", [site])).values():
                fetched = snapshot.state
        self._parts.write_model(fetched | kept, path)

    def _is_due(self) -> bool:
        members = self._hub.members
        if not self._every or self._running or members.all_done or members.batches // self._every <= self.last[0]:
            return False
        return self._recorder.counters()[0] != self.last[1] or self._hub.config.data.drift != "none"

    def _position(self) -> int:
        return max(0, self._hub.members.batches - 1)
