"""Periodic averaging (local SGD): synchronise every `period` batches a site, whatever the drift."""

import math
from typing import Literal

from mpifgm.messages import Message, Send
from mpifgm.protocols import rounds
from mpifgm.protocols.base import Definition, ProtocolConfig, Replica, Setting
from mpifgm.protocols.pacing import UNMONITORED, Terms, reached, stride
from mpifgm.protocols.rounds import Collect, Drift, RoundCoordinator, RoundSite
from mpifgm.settings import Count


class Config(ProtocolConfig):
    name: Literal["periodic"] = "periodic"
    period: Count = 32


class PeriodicSite(RoundSite):
    """The period comes as the round's `patience`, so that a budget can steer it."""

    saved = ("due",)

    def __init__(self, rank: int, config: Config, setting: Setting, replica: Replica) -> None:
        super().__init__(rank, config, setting, replica)
        self.due = 0.0

    @property
    def waiting(self) -> bool:
        return super().waiting or (self.sent and reached(self.batches, self.due + self._stride()))

    @property
    def may_exchange(self) -> bool:
        return super().may_exchange or reached(self.batches + 1, self.due)

    def after_batch(self) -> list[Send]:
        self.batches += 1
        return self.test()

    def test(self) -> list[Send]:
        due = self.patience and not self.sent and not self.resting and reached(self.batches, self.due)
        return self.send_drift() if due else []

    def begin_round(self) -> list[Send]:
        if not reached(self.captured_at, self.due):
            self.due = self.captured_at  # collected early, while it rested
        self.due += self._stride()
        return self.test()

    def rest(self, resting: bool) -> list[Send]:
        return super().rest(resting) + self.test()

    def _stride(self) -> float:
        return stride(self.patience, self.rank, self.setting)


class PeriodicCoordinator(RoundCoordinator):
    def handle(self, sender: int, message: Message) -> list[Send]:
        sends = []
        if isinstance(message, Drift) and message.round == self.round and not self.collecting:
            self.expect(sorted(self.live))
            sends = self._ask((self.resting & self.live) - {sender})
        return sends + super().handle(sender, message)

    def rest(self, site: int, resting: bool) -> list[Send]:
        super().rest(site, resting)
        return self._ask({site}) if resting and self.collecting and site not in self.lengths else []

    def first_terms(self) -> Terms:
        if not self.pacer.can_afford_a_round():
            return UNMONITORED
        if not self.setting.budget:
            return Terms(math.inf, self.config.period)
        return Terms(math.inf, math.ceil(self.pacer.length() / max(self.setting.shares) / len(self.setting.shares)))

    def next_terms(self) -> Terms:
        rate = super().next_terms().rate
        return self.first_terms()._replace(rate=rate)

    def _ask(self, sites: set[int]) -> list[Send]:
        self.pacer.charge(0, len(sites))
        return [Send(site, Collect(self.round, self._final)) for site in sorted(sites)]


DEFINITION = Definition(Config, PeriodicSite, PeriodicCoordinator, rounds.MESSAGES)
