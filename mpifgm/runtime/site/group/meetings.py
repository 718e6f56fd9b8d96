"""A site of several ranks: the *leader* speaks for it, and each *follower* trains beside it and does as it is told.

Weights are read for sending, changed or saved only in a meeting. Whether the next boundary is one is settled during
the batch before it, so all ranks act at the same batch, and no other boundary waits for anything.
"""

import contextlib
import math
import os
import time
import traceback
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from mpifgm import serial
from mpifgm.errors import FINISHED, INTERRUPTED, Refusal
from mpifgm.learning.score import Score
from mpifgm.protocols.base import SiteMachine
from mpifgm.records.checkpoints import Checkpoints
from mpifgm.records.files import Log
from mpifgm.runtime import messages as m
from mpifgm.runtime import placement, signals
from mpifgm.runtime.node import Work, explain, needs_traceback
from mpifgm.runtime.phases import SitePhase
from mpifgm.runtime.site.checkpointing import RankState
from mpifgm.runtime.site.group.collectives import Agenda, ExitNotice, SiteGroup
from mpifgm.runtime.site.group.replicas import GroupModel, ShardReplica, mirrored
from mpifgm.runtime.site.runner import SiteRunner
from mpifgm.runtime.site.workload import Workload
from mpifgm.sync.replica import TensorReplica
from mpifgm.tensors.devices import sample

if TYPE_CHECKING:
    from mpifgm.runtime.site.opening import Session
_LEADERS_TURN_SECONDS = 2.0  # a fault that strikes every rank is the leader's to report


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
        node, is_training = self.node, self.node.phase.now is SitePhase.TRAINING
        waiting = self.uncounted or node.orders or node.mail.next_sender() is not None
        return bool(waiting or self.session.is_due or self._exchange_is_near()) or not is_training

    def _adjourn(self, going_on: bool, meet_next: bool) -> None:
        self._model.end_meeting()
        ended = self.node.phase.now is SitePhase.ENDED
        self._site_group.tell("adjourn", going_on, ended, self.node.batches, self.schedule, self.machine.round)
        self._propose(meet_next)

    def _propose(self, meet: bool) -> None:
        meet = meet or not self.node.turns.goes_by_the_clock
        self._site_group.propose(Agenda(meet, drift_norm2=self._model.own_part_of_the_drift()))


def to_pool(values: Sequence[float], weight: float) -> list[float]:
    """A rank's part in a mean. The plain sums serve where no rank has any weight."""
    return [weight, 1, *(value * weight if weight else 0 for value in values), *values]


def pooled(sums: Sequence[float]) -> m.Share:
    weight, ranks, *values = sums
    half = len(values) // 2
    return m.Share(tuple(value / (weight or ranks) for value in (values[:half] if weight else values[half:])), weight)


class FollowerLink:
    """It ends the rank's process when its site's run ends badly, wherever its main thread is."""

    def __init__(self, site_group: SiteGroup, finalize: Callable[[], None], status_is_reported: bool = False) -> None:
        self.site_group, self._finalize, self._status_is_reported = site_group, finalize, status_is_reported
        self.log: Log | None = None
        self.born = time.monotonic()
        site_group.watchdog.on_bad_news = self._leave
        site_group.watchdog.hold()

    def fail(self, error: BaseException) -> NoReturn:
        watchdog = self.site_group.watchdog
        if not watchdog.bad_news(_LEADERS_TURN_SECONDS):
            if needs_traceback(error):
                traceback.print_exception(error)
            ended = explain(error, f"rank {self.site_group.info.number} failed")
            watchdog.let_go(ended.exit_status, ended.text)
        while True:  # the watchdog's thread ends the process
            time.sleep(60)

    def _leave(self, word: ExitNotice) -> None:
        exit_status = FINISHED if self._status_is_reported else word.exit_status
        with contextlib.suppress(Exception):
            if self.log:
                self.log.close(time.monotonic() - self.born, "failed", word.text or "the site's first rank has died")
        if word.text is not None:
            self.site_group.watchdog.let_go(word.exit_status, word.text)
            self._finalize()
        os._exit(exit_status)


class Follower:
    def __init__(self, link: FollowerLink, workload: Workload) -> None:
        assert isinstance(workload.replica, TensorReplica)
        self._site_group, self.workload, self._replica, self._link = link.site_group, workload, workload.replica, link
        self._shard = self._replica if isinstance(self._replica, ShardReplica) else None
        files = Checkpoints(workload.out, link.site_group.info.site, link.site_group.rank)
        self._rank_state = RankState(files, workload.objects, self._shard, self._replica.tensors)
        self.batches, self.round = 0, 0
        self.schedule: tuple[float, float] | None = None
        self.interrupted = self.wants_to_stop = False
        self._exit_status: int | None = None
        self._last_hooks: Callable[[], None] | None = None
        self.final: tuple[np.ndarray, int] | None = None  # The run had finished, with this file and these batches.
        self._began, self._meeting_seconds = time.monotonic(), 0.0
        self.meet()

    def cross(self) -> bool:
        """Once before each batch. False when the site is to train no more."""
        if self._site_group.agenda.meet:
            return self._attend()
        self._propose()
        return True

    def meet(self) -> None:
        """The leader has called a meeting, though no batch begins."""
        self._site_group.convene()
        self._attend()

    def after_batch(self, score: Score) -> None:
        self.batches += 1
        self._replica.after_batch()
        times = time.monotonic() - self._began - self._meeting_seconds, self._meeting_seconds, 0.0
        scores = score.examples, score.mean_loss, score.accuracy, math.nan
        self._record("batches", self.batches, self._seconds(), self.round, *scores, math.nan, *times)

    def metric(self, name: str, value: float, batch: int) -> None:
        self._record("metrics", self._seconds(), batch, self._site_group.info.site, name.encode(), value)

    def until_end(self, last_hooks: Callable[[], None] | None = None) -> int:
        self._last_hooks = last_hooks
        self.meet()
        self._site_group.watchdog.let_go()
        assert self._exit_status is not None
        return self._exit_status

    def _attend(self) -> bool:
        start = time.monotonic()
        self._replica.attach()
        while (going_on := self._obey(self._site_group.hear())) is None:
            pass
        self._replica.tensors.reshard()
        self._meeting_seconds += time.monotonic() - start
        return going_on

    def _obey(self, command: tuple[Any, ...]) -> bool | None:
        """Whether training goes on, if the command ends the meeting."""
        site_group, log = self._site_group, self._link.log
        match command:
            case "shard", method, arguments:
                if not self._shard:
                    raise Refusal("The model is sharded at only some of a site's ranks. Call fully_shard at each.")
                function = getattr(self._shard, method)
                site_group.answer(function(*serial.as_arguments(function.__func__, arguments)))
            case "mirror", weights, anchor:
                site_group.mirror(mirrored(self._replica.copies, weights, anchor))
            case "gained", buffers:
                self._replica.tensors.write_gained_buffers(buffers)
            case ("last hooks",) if self._last_hooks:
                self._last_hooks()
            case "sample", index:
                site_group.answer(sample(self._replica.tensors[index]))
            case ("checkpoints",):
                site_group.answer(self._rank_state.files.intact)
            case "save", number:
                self._rank_state.save(number, {})
                site_group.answer({site_group.info.number: log.flush()} if log else {})
            case "restore", number:
                self._rank_state.restore(number)
            case "prune", keep:
                self._rank_state.files.keep_only(keep)
            case "log", attempt, about, seconds:
                self.workload.out.mkdir(parents=True, exist_ok=True)
                own = {"host": placement.arrival().host, "device": str(self._replica.copies.device)}
                self._link.log = Log(self.workload.out, site_group.info.number, attempt, about | own)
                self._link.born = time.monotonic() - seconds
            case "adjourn", going_on, ended, batches, schedule, round:
                self.interrupted, self.batches, self.schedule, self.round = ended, batches, schedule, round
                self._propose()
                return going_on
            case "over", file, batches:
                self.final = file, batches
                return False
            case "end", status, reason:
                self._exit_status, self._link.log = FINISHED if status == "finished" else INTERRUPTED, None
                if log:
                    log.close(self._seconds(), status, reason)
                return False
        return None

    def _propose(self) -> None:
        norm2 = self._shard.monitored_drift() if self._shard else 0.0
        self._site_group.propose(Agenda(0, self.wants_to_stop, bool(signals.received), norm2))

    def _seconds(self) -> float:
        return time.monotonic() - self._link.born

    def _record(self, table: str, *row: Any) -> None:
        if self._link.log:
            self._link.log.add(table, *row)
