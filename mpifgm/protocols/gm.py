"""Plain geometric monitoring: the first site to leave its safe zone ends the round."""

from typing import Literal

from mpifgm.messages import COORDINATOR, Send
from mpifgm.protocols import rounds, safe
from mpifgm.protocols.base import Definition
from mpifgm.protocols.rounds import MonitorConfig, Overdue, RoundCoordinator, RoundSite


class Config(MonitorConfig):
    name: Literal["gm"] = "gm"


class GmSite(RoundSite):
    def test(self) -> list[Send]:
        if self.held_at is not None:
            return []
        zeta = self.setting.zeta or safe.quadratic
        self.monitored = zeta(self.threshold, 1, self.replica.drift_norm2, self.replica.vectors)
        if self.monitored >= 0:
            return []
        self.hold()
        return [Send(COORDINATOR, Overdue(self.round))]


DEFINITION = Definition(Config, GmSite, RoundCoordinator, rounds.MESSAGES, can_be_paced=True)
