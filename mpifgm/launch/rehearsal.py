"""For `mpifgm plan`: a few batches of a script, as rank 0 of a world whose other ranks give just what it gives.

Nothing may save a model of ten batches over a real one. So the script runs in a sandbox, and the process ends without
unwinding. Whoever started it kills what it leaves behind, such as a loader's workers.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from mpifgm import config as configs
from mpifgm.api import process
from mpifgm.api.optimizers import stepping
from mpifgm.compression.segments import trained_size
from mpifgm.launch import patches, rank, sandbox
from mpifgm.launch.groups import Groups
from mpifgm.launch.options import Program
from mpifgm.runtime.site.group.collectives import start_alone
from mpifgm.sync.averager import Averager
from mpifgm.sync.config import SPARSE_ROUND, Task
from mpifgm.sync.replica import TensorReplica
from mpifgm.tensors.module import Tensors

R = TypeVar("R")

_WARM_UP = 2  # The first batches allocate and compile, so they count as start-up.
_ENOUGH_BATCHES, _ENOUGH_SECONDS = SPARSE_ROUND, 30.0
_MOST_MERGED = 9  # More sites than this cost a site no more work.


class Rehearsal:
    def __init__(self, config: configs.RunConfig, sites: int, steps: int, result: Path) -> None:
        self._config, self._sites, self._steps, self._result = config, sites, steps, result
        self._called: dict[int, nn.Module] = {}
        self._optimizers: list[Optimizer] = []
        self._ends: list[float] = []
        self._sandbox = sandbox.Sandbox(result.parent)
        self._watching = register_module_forward_pre_hook(self._before_forward)
        register_optimizer_step_post_hook(self._after_step)

    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        self._called[id(module)] = module

    def _after_step(self, optimizer: Optimizer, *arguments: Any) -> None:
        self._sandbox.takes_new_files = True
        if stepping(optimizer) == [optimizer] and optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        if [optimizer] != self._optimizers[:1]:
            return
        if len(self._ends) == _WARM_UP - 1:
            self._watching.remove()
            self._replica = TensorReplica(Tensors(self._model(), optimizers=self._optimizers))
        self._ends.append(_now())
        timed = self._ends[_WARM_UP - 1 :]
        if len(timed) > _ENOUGH_BATCHES or (timed and timed[-1] - timed[0] > _ENOUGH_SECONDS):
            self._finish(timed)

    def _model(self) -> nn.Module:
        """Of the modules that were called, the one with the most of what is optimised."""
        optimised = {id(p) for each in self._optimizers for group in each.param_groups for p in group["params"]}

        def share(module: nn.Module) -> int:
            return sum(p.numel() for p in module.parameters() if id(p) in optimised)

        return max(self._called.values(), key=share, default=nn.Module())

    def _finish(self, ends: list[float]) -> None:
        step = statistics.median(later - earlier for earlier, later in zip(ends, ends[1:], strict=False))
        measured = {"parameters": trained_size(self._replica.layout), "step_seconds": step}
        measured |= {"started_at": ends[0] - _WARM_UP * step, "round_seconds": self._cost_of_a_round(step)}
        self._result.write_text(json.dumps(measured))
        sys.stdout.flush()
        os._exit(0)

    def _cost_of_a_round(self, step_seconds: float) -> float:
        """With a message of the size that it has in the middle of the run."""
        replica, sites = self._replica, min(self._sites, _MOST_MERGED)
        sync = self._config.sync.resolve(Task(trained_size(replica.layout)))._replace(guard=False)
        replica.configure(sync)
        merger = Averager(replica.layout, sync, None)
        if merger.steering:
            merger.steering.state = merger.steering.state._replace(batches=self._steps // 2)
            merger.steering.set_limits(batch_seconds=step_seconds)
        rate = merger.rate(sites)._replace(flush=0.0)
        capture, encoding = _timed(lambda: replica.capture(rate.length, rate))
        for site in range(1, sites + 1):
            merger.add(capture.update, site, batches=rate.length)  # type: ignore[arg-type]
        step = merger.step(sites, False, sites).for_site(1)
        return encoding + _timed(lambda: replica.apply(step))[1]


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.time()


def _timed(work: Callable[[], R]) -> tuple[R, float]:
    start = _now()
    return work(), _now() - start


def rehearse(program: Program, sites: int, steps: int, result: Path) -> None:
    config = configs.for_a_script(configs.overridden({}, dict(map(configs.parse_override, program.settings))))
    start_alone(1, torch.device("cpu"))
    alone = [[site] for site in range(sites)]
    groups = Groups(0, alone, lambda operation, part: [part] * sites, lambda operation, part: [part])
    patches.install(groups, patches.Listener())
    rank.set_variables(0, list(range(sites)))
    process.pretend_sites(sites)
    Rehearsal(config, sites, steps, result)
    rank.run_the_script(program)


if __name__ == "__main__":
    _program, _sites, _steps, _result = json.loads(sys.argv[1])
    rehearse(Program(*_program), _sites, _steps, Path(_result))
