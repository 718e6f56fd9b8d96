"""A launched script's loop at the rank that speaks for its site. `api/following.py` has that of the other ranks."""

import time
from collections.abc import Callable, Sequence

from torch.optim import Optimizer

from mpifgm.api import process
from mpifgm.api.following import InARun
from mpifgm.api.hooks import FirstBatch
from mpifgm.api.showing import adapters_apart
from mpifgm.compression.segments import State
from mpifgm.errors import FINISHED
from mpifgm.messages import COORDINATOR
from mpifgm.runtime import messages as m
from mpifgm.runtime.drivers.rank import Rank
from mpifgm.runtime.site.runner import SiteRunner
from mpifgm.sync.replica import TensorReplica


class Leading(InARun):
    def __init__(
        self, rank: Rank, runner: SiteRunner, replica: TensorReplica, optimizers: Sequence[Optimizer], random: object
    ) -> None:
        super().__init__(replica, runner.reporter, runner.node.batches)
        self._rank, self._runner, self._node = rank, runner, runner.node
        self._first_batch, self._crossed_at = FirstBatch(replica.tensors.module, optimizers), time.monotonic()
        self._node.shared_state = runner.workload.common

    @property
    def round(self) -> int:
        return self._runner.machine.round

    def end_batch(self, steps: int = 1) -> None:
        self.steps += steps
        self._runner.uncounted += steps
        if digest := self._first_batch.end():
            self._node.send(COORDINATOR, m.FirstBatch(digest))

    def begin_batch(self) -> bool:
        """Counts the batches that have ended, and waits for a step that is due."""
        self._node.times["compute"] += time.monotonic() - self._crossed_at
        self._metrics.write()
        going_on = self._rank.drive(self._runner.until_turn())
        self._crossed_at = time.monotonic()
        return going_on

    def meet(self) -> None:
        self._rank.drive(self._runner.settle())

    def start_over(self) -> None:
        tensors = self.replica.tensors
        frozen = tensors.frozen_digests() if self._node.config.save == "trained" else {}
        self._runner.workload.untouched = lambda: tensors.still_as(frozen)

    def end_with(self, final_values: Callable[[], State]) -> None:
        self._runner.workload.final_values = final_values

    def close(self, error: BaseException | None, last_hooks: object = None) -> None:
        self._first_batch.end()
        self._metrics.write(everything=True)
        with process.failing(self._rank), adapters_apart(self.replica.tensors.module):
            self._runner.stop_training()
            self._rank.drive(self._runner.until_end())
        self._metrics.say_doubts(self._node.rank)
        self._rank.leave(FINISHED)
