"""Plain geometric monitoring: the first site to leave its safe zone ends the round."""

from typing import Literal

from mpifgm.messages import COORDINATOR, Send
from mpifgm.protocols import rounds, safe
from mpifgm.protocols.base import Definition, Replica, Setting
from mpifgm.protocols.rounds import MonitorConfig, Overdue, RoundCoordinator, RoundSite


class Config(MonitorConfig):
    name: Literal["gm"] = "gm"


class GmSite(RoundSite):
    def __init__(
        self,
        rank: int,
        config: MonitorConfig,
        setting: Setting,
        replica: Replica,
        zeta: safe.SafeFunction = safe.quadratic,
    ) -> None:
        super().__init__(rank, config, setting, replica)
        self.zeta = zeta

    def test(self) -> list[Send]:
        if self.held_at is not None:
            return []
        self.monitored = self.zeta(self.threshold, 1, self.replica.drift_norm2, self.replica.vectors)
        if self.monitored >= 0:
            return []
        self.hold()
        return [Send(COORDINATOR, Overdue(self.round))]


DEFINITION = Definition(Config, GmSite, RoundCoordinator, rounds.MESSAGES, can_be_paced=True)
