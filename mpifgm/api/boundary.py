"""The one point between two batches at which mpifgm reads or changes a user's model, optimiser and state.

Everything here runs on the user's thread, except `while_away`. That never touches a live tensor.
"""

import contextlib
import functools
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum, auto

import torch
from torch.optim import Optimizer

from mpifgm.api import process
from mpifgm.api.hooks import FirstBatch, refuse_second_copies
from mpifgm.api.loop import InARun, adapters_apart, ending
from mpifgm.api.watch import Edits, FinalCheck, Watch
from mpifgm.compression.segments import State
from mpifgm.errors import FINISHED, INTERRUPTED, Refusal, RunError
from mpifgm.escaping import some_of
from mpifgm.messages import COORDINATOR, Send
from mpifgm.records.live import say
from mpifgm.runtime import messages as m
from mpifgm.runtime.drivers.rank import Rank
from mpifgm.runtime.growth import SiteAdditions
from mpifgm.runtime.node import Ended, Work
from mpifgm.runtime.phases import SitePhase
from mpifgm.runtime.site.group.replicas import GroupModel
from mpifgm.runtime.site.runner import SiteRunner

# A loop is away once it has been gone for this many of its usual batches, and for at least these seconds.
_AWAY_BATCHES, _AWAY_SECONDS = 4, 0.5
_LISTENING_SECONDS = 0.1
_MOST_PASSED_OVER = 2  # absences in a row; then the others wait, or its training might never be shared
_OPTIMISER_CHECKS = (1, 8, 32)  # the steps after which its state is looked at


class Doing(Enum):
    BETWEEN_BATCHES = auto()
    IN_A_BATCH = auto()  # and silent, so that a site that is stuck there is noticed
    ASIDE_FROM_A_BATCH = auto()  # such as validating in the middle of an accumulation


class Leading(InARun):
    """The loop of the rank that speaks for its site, whose other ranks are `Following`. `launch` uses it as it is."""

    def __init__(self, rank: Rank, runner: SiteRunner, optimizers: Sequence[Optimizer]) -> None:
        super().__init__(runner.workload, runner.reporter, runner.node.batches)
        self._rank, self._runner, self._node, self._optimizers = rank, runner, runner.node, optimizers
        self.first_batch, self._crossed_at = FirstBatch(self.replica.tensors.module, optimizers), time.monotonic()
        self._node.shared_state = self.workload.common

    @property
    def round(self) -> int:
        return self._runner.machine.round

    def begin_batch(self) -> bool:
        """Counts the last batch, acts on the mail, and waits for this site's turn."""
        self._node.times["compute"] += time.monotonic() - self._crossed_at
        self._metrics.write()
        going_on = self._rank.drive(self._runner.begin_batch())
        self._crossed_at = time.monotonic()
        return going_on

    def end_batch(self, steps: int = 1) -> None:
        """It only takes note: the loop may have more to do for this batch, such as a scheduler's step."""
        super().end_batch(steps)
        self._runner.uncounted += steps
        if digest := self.first_batch.end():
            self._node.send(COORDINATOR, m.FirstBatch(digest))

    def settle(self) -> None:
        self._rank.drive(self._runner.settle())

    def close(self, error: BaseException | None, last_hooks: Callable[[], None] | None = None) -> None:
        self.first_batch.end()
        self._metrics.write(everything=True)
        with process.failing(self._rank), adapters_apart(self.replica.tensors.module):
            self._runner.stop_training()
            self._rank.drive(self._runner.until_end())
        self._metrics.say_doubts(self._node.rank)
        self._rank.leave(FINISHED)


class Boundary(Leading):
    """Under `join` and the callbacks, the loop has the site's own weights. It is watched, and may be away."""

    def __init__(self, rank: Rank, runner: SiteRunner, optimizers: Sequence[Optimizer]) -> None:
        super().__init__(rank, runner, optimizers)
        replica = self.replica
        self.workload.growth = SiteAdditions(replica.copies, isinstance(replica, GroupModel))
        self._watch, self._edits, self._first_step = Watch(replica.tensors), Edits(replica.tensors), self.steps
        self._doing, self._has_loaded, self._stopping = Doing.BETWEEN_BATCHES, False, False
        self._gaps = deque([_AWAY_SECONDS], 9)
        rank.while_away = self.while_away

    @property
    def interrupted(self) -> bool:
        return self._node.phase.now is SitePhase.ENDED

    def begin_batch(self) -> bool:
        if self._showing:
            return True
        if self._doing is not Doing.BETWEEN_BATCHES:
            with self._lock:  # A GAN may thaw one of its networks only in the midst of each batch.
                self._doing = Doing.IN_A_BATCH
                self.replica.copies.notice_changes()
            if not self.steps:
                self._watch.within_a_batch()
            return True
        if self._stopping:
            return False
        with self._lock:
            self._check_the_weights()
            self._edits.before_batch()
            if not self._cross():
                return False
            self._random.apply()
            self._doing = Doing.IN_A_BATCH
        return True

    def end_batch(self, steps: int = 1) -> None:
        with self._lock:
            super().end_batch(steps)
            self._doing = Doing.BETWEEN_BATCHES
            self._watch.after_step()
            self._edits.after_step()
        if self.steps - self._first_step in _OPTIMISER_CHECKS:
            refuse_second_copies(self._optimizers)

    def part_of_a_batch(self) -> None:
        if self.steps:  # Until then, the watch is for weights that change with no batch counted.
            self._watch.remember()

    def busy_elsewhere(self) -> None:
        if self._doing is Doing.IN_A_BATCH:
            self._doing = Doing.ASIDE_FROM_A_BATCH

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        with self._lock:
            self.mean([], 1.0, keeps_its_turn=True)
            yield

    def own_weights(self) -> dict[str, torch.Tensor]:
        """Those that are trained, also while the model shows the shared ones."""
        tensors, own = self.replica.tensors, self._shown.own
        return {tensors.layout[i].name: own.get(i, tensors[i]) for i in self.replica.copies.trained()}

    def take_as_drift(self, weights: Mapping[str, torch.Tensor]) -> None:
        """They become the site's own, as if it had just trained them."""
        for name, own in self.own_weights().items():
            own.copy_(weights[name])
        self._watch.remember()

    def mean(self, values: Sequence[float], weight: float, keeps_its_turn: bool = False) -> Sequence[float]:
        with self._lock:
            share = self._runner.share(values, weight)
            self._runner.mean = share.values
            if not self._node.done:
                self.busy_elsewhere()
                began = time.monotonic()
                self._rank.drive(self._until_mean(share, keeps_its_turn))
                self._node.times["compute"] -= time.monotonic() - began
            self._runner.pass_on_mean(self._runner.mean)
            return self._runner.mean

    def stop(self) -> None:
        if not self._node.site_group:  # whose ranks must all end at one batch, which rank 0's answer sets
            self._stopping, self._doing = True, Doing.BETWEEN_BATCHES
        self._node.request_end("site.stop()")

    def close(self, error: BaseException | None, last_hooks: Callable[[], None] | None = None) -> None:
        rank = self._rank
        with self._lock:
            rank.while_away = lambda: None
            self.first_batch.end()
            if isinstance(error, Ended | RunError | Refusal):
                process.end(rank, error)
            if error:
                rank.leave(rank.fail(error, show=False))  # Python shows the user's own exception
                return
            with process.failing(rank), ending(self.replica.copies, last_hooks) as hooks:
                self.workload.last_hooks = hooks and functools.partial(self._left_by, hooks)
                self._runner.stop_training()
                check = None if self.interrupted else self._end_the_loop()
                finish = rank.drive(self._runner.until_end())
                if check and finish.status == "finished" and self.steps > self._first_step:
                    check.compare()
                    self._metrics.say_doubts(self._node.rank)
            if rank.leave(FINISHED if finish.status == "finished" else INTERRUPTED):
                sys.exit(INTERRUPTED)

    def _end_the_loop(self) -> FinalCheck:
        workload, edited = self.workload, self._edits.recurring()
        if not self.steps:
            self._watch.at_the_end()
        was_replaced = self._watch.was_replaced(edited)
        check = FinalCheck(self.replica, [] if was_replaced else edited, speaks=self._node.tells_the_user)
        if was_replaced:
            loaded = self.replica.set_weights_aside()
            workload.final_values = lambda: loaded
        else:
            workload.final_values = check.constrained
        self._metrics.write(everything=True)
        self._cross()
        return check

    def _left_by(self, hooks: Callable[[], None]) -> State:
        """All of the site's ranks run the hooks at once, as those may call collectives."""
        if isinstance(self.replica, GroupModel):
            self.replica.end_meeting()
        self._node.tell_followers("last hooks")
        hooks()
        return self.replica.set_weights_aside()

    def while_away(self) -> None:
        if time.monotonic() - self._crossed_at < _LISTENING_SECONDS or not self._lock.acquire(blocking=False):
            return None
        try:
            if self._node.done:
                return self._node.listen() if self._node.phase.now is SitePhase.DONE else None
            self.replica.copies.workplace.claim_thread()
            if not self.steps:
                self._watch.from_afar()
            if self._doing is not Doing.IN_A_BATCH or self._node.phase.now is SitePhase.AWAY:
                self._answer(may_leave=self.replica.absence.passed_over < _MOST_PASSED_OVER)
        finally:
            self._lock.release()

    def _check_the_weights(self) -> None:
        if self._shown.changed:
            raise RunError(
                f"the script changed the frozen {some_of(self._shown.changed)} inside site.shared(), and would train "
                "on from that. If it merges an adapter there, it must unmerge that before it leaves the block."
            )
        sync = self.replica.sync
        if self._watch.has_loaded() and (sync.sparse or sync.low_rank):
            self.replica.is_loaded = True
            if not self._has_loaded:
                self._has_loaded = True
                say(f"site {self._node.rank}'s script has replaced its weights, which go whole to the other sites")

    def _cross(self) -> bool:
        self._gaps.append(time.monotonic() - self._crossed_at)
        going_on = super().begin_batch()
        self._watch.after_our_work()
        return going_on

    def _answer(self, may_leave: bool) -> None:
        """Under a deterministic timing, the clock decides nothing."""
        self._node.listen()
        if self._node.turns.goes_by_the_clock:
            if may_leave and time.monotonic() - self._crossed_at > self._usual_absence():
                self._runner.leave()
            if self._node.phase.now is SitePhase.AWAY:
                self._runner.serve()

    def _usual_absence(self) -> float:
        return max(_AWAY_SECONDS, _AWAY_BATCHES * statistics.median(self._gaps))

    def _until_mean(self, share: m.Share, keeps_its_turn: bool) -> Work[None]:
        runner, mail = self._runner, self._node.mail
        runner.mean = None
        mail.post([Send(COORDINATOR, share)])
        while True:
            if self._node.turns.goes_by_the_clock and not keeps_its_turn:
                self._answer(may_leave=True)
                for _, answer in mail.pluck(m.Mean):
                    runner.mean = answer.values
            else:
                runner.leave()
                runner.serve()
            if runner.session.is_cut_off:  # nobody will answer
                runner.mean = share.values
            if runner.mean is not None:
                return
            yield False
