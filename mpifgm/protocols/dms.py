"""Kamp's dynamic model synchronisation: average a violator with as few other sites as will do."""

from typing import Literal

import numpy as np

from mpifgm.compression.update import Update
from mpifgm.messages import COORDINATOR, Message, Send
from mpifgm.protocols import rounds
from mpifgm.protocols.base import AveragingMerger, Definition, ModelReplica, Note, Setting
from mpifgm.protocols.rounds import Collect, Drift, MonitorConfig, RoundCoordinator, RoundSite, Step


class Config(MonitorConfig):
    name: Literal["dms"] = "dms"


class Violation(Message, kind="model", code=62):
    round: int
    batches: int
    norm2: float
    update: Update


class Balanced(Message, kind="model", code=63):
    """The mean drift of a group, which each of its sites takes as its own."""

    round: int
    update: Update


class DmsSite(RoundSite):
    replica: ModelReplica
    sends_unasked = False

    def test(self) -> list[Send]:
        self.monitored = self.threshold - self.replica.drift_norm2()
        return self._offer(Violation) if self.monitored < 0 and self.held_at is None else []

    def send_drift(self, is_final: bool = False) -> list[Send]:
        return self._offer(Drift)

    def handle(self, sender: int, message: Message) -> list[Send]:
        match message:
            case Balanced(self.round, update) if self.sent:
                self.replica.place(update)
                self.held_at, self.sent = None, False
                return []
            case Step(self.round):
                self.replica.place(Update())
                self.captured_at = self.batches
        return super().handle(sender, message)

    def _offer(self, kind: type[Violation | Drift]) -> list[Send]:
        self.sent = True
        self.hold()
        message = kind(self.round, self.batches - self.began, self.replica.drift_norm2(), self.replica.peek())
        return [Send(COORDINATOR, message)]


class DmsCoordinator(RoundCoordinator):
    saved = ("violations", "group", "waiting", "draws", "everyone")
    merger: AveragingMerger
    waiting: dict[int, tuple[int, float, Update]]

    def __init__(self, config: Config, setting: Setting, merger: AveragingMerger) -> None:
        super().__init__(config, setting, merger)
        self.violations = self.draws = 0
        self.group: set[int] = set()
        self.waiting = {}  # violators that the group has not reached
        self.everyone = False  # this balancing must end in a full synchronisation

    def handle(self, sender: int, message: Message) -> list[Send]:
        if not isinstance(message, Violation):
            return super().handle(sender, message)
        self.violations += 1
        if sender in self.group:  # it crossed the request for that site's model
            return super().handle(sender, Drift(*message.fields()))
        self.waiting[sender] = message.batches, message.norm2, message.update
        return [] if self.group else self._widen()

    def collect(self) -> list[Send]:
        self.everyone = True
        return [] if self.collecting else self._widen()

    def collected(self) -> list[Send]:
        self.contributors = set(self.group & self.live | self.contributors)  # an unmoved model counts too
        if self.group >= self.live:
            self.group, self.violations, self.everyone = set(), 0, False
            self._final = self.concluding or self.is_flushing  # Sites wait once they have sent, so no batch is left.
            return self.end_round()
        count = max(1, len(self.contributors))
        if self.waiting or self._must_be_full() or self.merger.balance_norm2() / count**2 > self.threshold:
            return self._widen()
        balanced = Balanced(self.round, self.merger.take_mean(count))
        sends = [Send(site, balanced) for site in sorted(self.group & self.live)]
        self.subrounds += 1
        self.notes.append(Note("subround", count, self.threshold))
        self.group, self.contributors, self.lengths, self.norms = set(), set(), {}, {}
        return sends

    def lose(self, site: int) -> list[Send]:
        self.waiting.pop(site, None)
        self.everyone = True
        return super().lose(site)

    def _must_be_full(self) -> bool:
        return self.everyone or self.violations >= len(self.live)

    def _widen(self) -> list[Send]:
        outside = sorted(self.live - self.group)
        if self._must_be_full():
            added = outside
        elif self.waiting:
            added = sorted(self.waiting)
        else:
            self.draws += 1
            added = [outside[np.random.default_rng([self.setting.seed, self.draws]).integers(len(outside))]]
        self.group.update(added)
        self.expect(added)
        offers, self.waiting = self.waiting, {}
        sends = [Send(site, Collect(self.round)) for site in added if site not in offers]
        for site in sorted(offers):
            sends += super().handle(site, Drift(self.round, *offers[site]))
        return sends


_MESSAGES = (*rounds.MESSAGES, Violation, Balanced)
DEFINITION = Definition(
    Config, DmsSite, DmsCoordinator, _MESSAGES, cheap_sync=False, can_be_paced=True, needs_equal_sites=True
)
