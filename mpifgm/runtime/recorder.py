"""What rank 0 measures while the run goes: progress rows, protocol events and evaluations."""

import math
import time
from concurrent.futures import Future
from typing import Any

from mpifgm.learning.scoring import Score
from mpifgm.protocols.base import Coordinator, Note
from mpifgm.runtime.display import ProgressLine
from mpifgm.runtime.hub import Hub

_ROW_SECONDS = 1.0
_EVALUATIONS = 10
_OPEN_ENDED_EVALUATION = 200


class Recorder:
    def __init__(self, hub: Hub, machine: Coordinator) -> None:
        self.hub, self.machine = hub, machine
        config = hub.config
        self.accuracy = math.nan
        self.ended_at: float | None = None
        self._began = self._row_at = time.monotonic()
        self._earlier = (0, 0, 0)  # rounds, subrounds and rebalances of attempts whose protocol state is gone
        self._line = ProgressLine(config.stop.batches, hub.batches, launched=not hub.simulated)
        usual = max(1, config.stop.batches // _EVALUATIONS) if config.stop.batches else _OPEN_ENDED_EVALUATION
        self._every = usual if config.evaluation.every is None else config.evaluation.every
        self._evaluated = (0, -1)  # which interval of batches, and which round
        self._evaluation: tuple[tuple[Any, ...], Future[Score]] | None = None

    @property
    def train_seconds(self) -> float:
        return (self.ended_at or time.monotonic()) - self._began

    def counters(self) -> tuple[int, int, int]:
        machine, keeps_anchor = self.machine, self.hub.config.definition.keeps_anchor
        rounds = machine.round if keeps_anchor else max(0, self.hub.site_round - 1)
        return (
            self._earlier[0] + rounds,
            self._earlier[1] + machine.subrounds,
            self._earlier[2] + machine.rebalances,
        )

    def note(self, note: Note) -> None:
        assert self.hub.log
        self.hub.log.add("events", self.hub.seconds, self.hub.batches, self.counters()[0], *note)

    def row(self) -> None:
        hub, self._row_at = self.hub, time.monotonic()
        if hub.log:
            hub.log.add(
                "progress",
                *(hub.seconds, self.train_seconds, hub.batches, *self.counters(), *hub.byte_counts()),
                *(
                    hub.own.accuracy,
                    hub.shared.accuracy,
                    hub.own.mean_loss,
                    *hub.time_columns(self.train_seconds),
                ),
            )

    def update(self, last: bool = False) -> None:
        if self._evaluation and self._evaluation[1].done():
            (where, future), self._evaluation = self._evaluation, None
            self.evaluated(future.result(), where)
        if time.monotonic() - self._row_at > _ROW_SECONDS:
            self.row()
        if last or self._line.due():
            self._line.show(self.hub.batches, self.accuracy, self.counters()[0], sum(self.hub.byte_counts()), last)

    def evaluation_due(self) -> bool:
        if not self._every or self._evaluation or self.hub.batches // self._every <= self._evaluated[0]:
            return False
        return self.counters()[0] != self._evaluated[1] or self.hub.config.data.drift != "none"

    def evaluating(self, future: Future[Score]) -> None:
        self._evaluated = self.hub.batches // self._every, self.counters()[0]
        self._evaluation = self._where(), future

    def finish_evaluating(self) -> None:
        if self._evaluation:
            self._evaluation[1].exception()
            self.update()

    def evaluated(self, score: Score, where: tuple[Any, ...] | None = None) -> None:
        assert self.hub.log
        self.accuracy = score.accuracy
        self.hub.log.add("evaluations", *(where or self._where()), score.accuracy, score.mean_loss)

    def state_dict(self) -> dict[str, Any]:
        return {
            **{"train_seconds": self.train_seconds, "counters": self.counters(), "earlier": self._earlier},
            **{"own": tuple(self.hub.own), "shared": tuple(self.hub.shared), "evaluated": self._evaluated},
            "site_round": self.hub.site_round,
        }

    def load_state_dict(self, state: dict[str, Any], whole: bool) -> None:
        self._began -= state["train_seconds"]
        self._earlier, self._evaluated = state["earlier" if whole else "counters"], state["evaluated"]
        self.hub.own, self.hub.shared = Score(*state["own"]), Score(*state["shared"])
        self.hub.site_round = state["site_round"] if whole else 0

    def _where(self) -> tuple[Any, ...]:
        return self.hub.seconds, self.hub.batches, self.counters()[0], sum(self.hub.byte_counts())
