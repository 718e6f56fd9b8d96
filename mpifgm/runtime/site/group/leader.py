"""The turns of a site of several ranks, at the rank that speaks for it.

Weights are read for sending, changed or saved only in a meeting. Whether the next boundary is one is settled during
the batch before it, so all ranks act at the same batch, and no other boundary waits for anything.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mpifgm.learning.score import Score
from mpifgm.protocols.base import SiteMachine
from mpifgm.runtime import messages as m
from mpifgm.runtime.node import Work
from mpifgm.runtime.phases import SitePhase
from mpifgm.runtime.site.group.collectives import Agenda
from mpifgm.runtime.site.group.replicas import GroupModel
from mpifgm.runtime.site.runner import SiteRunner

if TYPE_CHECKING:
    from mpifgm.runtime.site.opening import Session


class Leader(SiteRunner):
    def __init__(self, session: "Session", machine: SiteMachine, quota: m.Quota | None) -> None:
        super().__init__(session, machine, quota)
        assert self.node.site_group and isinstance(self.workload.replica, GroupModel)
        self._site_group, self._model = self.node.site_group, self.workload.replica
        self._last_meeting = False

    def begin(self, anew: bool, was_done: bool) -> None:
        super().begin(anew, was_done)
        self._adjourn(going_on=True, meet_next=True)

    def until_turn(self) -> Work[bool]:
        agenda = self._site_group.agenda
        if agenda.stop or agenda.signal:
            self.node.request_end("site.stop()" if agenda.stop else "a signal", interrupt=not agenda.stop)
        if not agenda.meet:
            self._count_quietly()
            self._propose(self._needs_a_meeting())
            return True
        self._model.begin_meeting()
        going_on = yield from super().until_turn()
        if not self._last_meeting:
            self._adjourn(going_on, self._needs_a_meeting())
        return going_on

    def after_batch(self, own: Score, shared: Score | None = None) -> None:
        if self._site_group.agenda.meet:
            self._model.begin_meeting()
        super().after_batch(own, shared)

    def stop_training(self) -> None:
        self._site_group.convene()
        self._last_meeting = True

    def until_end(self) -> Work[m.Finish]:
        self.stop_training()
        finish = yield from super().until_end()
        self._model.end_meeting()
        self._site_group.tell("end", finish.status, finish.reason)
        self._site_group.watchdog.let_go()
        return finish

    def settle(self) -> Work[None]:
        """The other ranks have been told to come, though no batch begins."""
        self._site_group.convene()
        self._model.begin_meeting()
        yield from super().settle()
        self._adjourn(going_on=True, meet_next=True)

    def share(self, values: Sequence[float], weight: float) -> m.Share:
        return pooled(self._site_group.add(to_pool(values, weight)))

    def pass_on_mean(self, values: Sequence[float]) -> None:
        self._site_group.tell(*values)

    def _count_quietly(self) -> None:
        while self.uncounted and self.node.phase.now is SitePhase.TRAINING and not self._exchange_is_near():
            self.uncounted -= 1
            self.after_batch(Score())
        self.node.listen()

    def _exchange_is_near(self) -> bool:
        ends = (end for end in (self.quota, self._limit or None) if end is not None)
        return self.machine.may_exchange or any(self.node.batches + 1 >= end for end in ends)

    def _needs_a_meeting(self) -> bool:
        node = self.node
        waiting = self.uncounted or node.orders or node.mail.next_sender() is not None
        return bool(
            waiting or self.session.is_due or self._exchange_is_near() or node.phase.now is not SitePhase.TRAINING
        )

    def _adjourn(self, going_on: bool, meet_next: bool) -> None:
        self._model.end_meeting()
        ended = self.node.phase.now is SitePhase.ENDED
        self._site_group.tell("adjourn", going_on, ended, self.node.batches, self.schedule, self.machine.round)
        self._propose(meet_next)

    def _propose(self, meet: bool) -> None:
        self._site_group.propose(
            Agenda(meet or not self.node.turns.goes_by_the_clock, drift_norm2=self._model.own_part_of_the_drift())
        )


def to_pool(values: Sequence[float], weight: float) -> list[float]:
    """A rank's part in a mean. The plain sums serve where no rank has any weight."""
    return [weight, 1, *(value * weight if weight else 0 for value in values), *values]


def pooled(sums: Sequence[float]) -> m.Share:
    weight, ranks, *values = sums
    half = len(values) // 2
    return m.Share(tuple(value / (weight or ranks) for value in (values[:half] if weight else values[half:])), weight)
