"""Federated dynamic averaging: synchronise when an estimate of the models' variance passes the threshold."""

import math
from typing import Annotated, Literal

import numpy as np

from mpifgm.compression.update import Update
from mpifgm.errors import ProtocolError
from mpifgm.messages import COORDINATOR, Message, Send
from mpifgm.protocols import rounds
from mpifgm.protocols.base import Definition, Merger, ModelReplica, Note, Setting
from mpifgm.protocols.pacing import reached, stride
from mpifgm.protocols.rounds import MonitorConfig, RoundCoordinator, RoundSite, Step
from mpifgm.settings import AnyCase

SKETCH_ROWS, SKETCH_WIDTH = 5, 250


class Config(MonitorConfig):
    name: Literal["fda"] = "fda"
    estimate: Annotated[Literal["linear", "sketch"], AnyCase] = "linear"


class Probe(Message, kind="control", code=66):
    round: int
    norm2: float
    summary: float | np.ndarray  # linear in the drift, so the mean of these describes the mean drift


class Proceed(Message, kind="control", code=67):
    round: int


def variance_estimate(probes: list[tuple[float, float | np.ndarray]]) -> float:
    mean = np.array([summary for _, summary in probes], np.float64).mean(0)
    squared = np.median((mean**2).sum(1)) / (1 + 1 / math.sqrt(SKETCH_WIDTH)) if mean.ndim else mean**2
    return math.fsum(norm2 for norm2, _ in probes) / len(probes) - float(squared)


class FdaSite(RoundSite):
    saved = ("due", "direction")
    replica: ModelReplica
    direction: Update

    def __init__(self, rank: int, config: Config, setting: Setting, replica: ModelReplica) -> None:
        super().__init__(rank, config, setting, replica)
        self.due = 0.0
        self.direction = Update()  # the last global step

    def due_for_a_test(self) -> bool:
        return self.threshold < math.inf and self.held_at is None and reached(self.batches, self.due)

    def test(self) -> list[Send]:
        self.hold()
        self.monitored = self.replica.drift_norm2()
        summary: float | np.ndarray
        if self.config.estimate == "linear":
            summary = self.replica.projection(self.direction)
        else:
            summary = self.replica.sketch(SKETCH_ROWS, SKETCH_WIDTH, self.setting.seed)
        return [Send(COORDINATOR, Probe(self.round, self.monitored, summary))]

    def handle(self, sender: int, message: Message) -> list[Send]:
        match message:
            case Proceed(self.round):
                self.held_at = self.held_at if self.sent else None
                return self._schedule()
            case Step() if self.config.estimate == "linear":
                self.direction = message.update
        return super().handle(sender, message)

    def begin_round(self) -> list[Send]:
        self.due = self.captured_at
        return self._schedule()

    def _schedule(self) -> list[Send]:
        self.due = max(self.due, self.batches - 1) + stride(self.config.check_every, self.rank, self.setting)
        return self.test() if not self.resting and self.due_for_a_test() else []


class FdaCoordinator(RoundCoordinator):
    saved = ("latest", "fresh")

    def __init__(self, config: Config, setting: Setting, merger: Merger) -> None:
        super().__init__(config, setting, merger)
        self.latest: dict[int, tuple[float, float | np.ndarray]] = {}  # a resting site's probe stays valid
        self.fresh: set[int] = set()

    def begin_round(self) -> list[Send]:
        self.latest, self.fresh = {}, set()
        return []

    def monitor(self, sender: int, message: Message) -> list[Send]:
        if not isinstance(message, Probe):
            return super().monitor(sender, message)
        if np.shape(message.summary) != (() if self.config.estimate == "linear" else (SKETCH_ROWS, SKETCH_WIDTH)):
            raise ProtocolError("its probe has another shape than the estimate needs")
        self.pacer.charge(np.asarray(message.summary).nbytes)
        self.latest[sender] = message.norm2, message.summary
        self.fresh.add(sender)
        return self._decide()

    def rest(self, site: int, resting: bool) -> list[Send]:
        return super().rest(site, resting) + self._decide()

    def awaited(self) -> set[int]:
        return self.live - self.fresh - self.resting if self.fresh and not self.collecting else super().awaited()

    def go_on(self) -> list[Send]:
        return super().go_on() if self.collecting else self._estimate()

    def measure(self) -> float:
        if not self.latest:  # the first round has no threshold to probe for; this bounds the variance
            return math.fsum(norm**2 for norm in self.norms.values()) / len(self.live)
        return variance_estimate([self.latest[site] for site in sorted(self.latest)])

    def _decide(self) -> list[Send]:
        if self.collecting or not self.fresh or len(self.fresh) + len(self.resting) < len(self.live):
            return []
        return [] if self.awaited() else self._estimate()

    def _estimate(self) -> list[Send]:
        estimate = self.measure()
        if estimate > self.threshold or not self.pacer.can_afford_a_round():
            return self.collect()
        self.subrounds += 1
        self.notes.append(Note("subround", estimate, self.threshold))
        self.pacer.charge(0, len(self.fresh))
        answered, self.fresh = sorted(self.fresh), set()
        return [Send(site, Proceed(self.round)) for site in answered]


DEFINITION = Definition(Config, FdaSite, FdaCoordinator, (*rounds.MESSAGES, Probe, Proceed))
