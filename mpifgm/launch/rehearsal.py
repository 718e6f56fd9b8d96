"""For `mpifgm plan`: a few batches of a script, as rank 0 of a world whose other ranks give just what it gives.

Nothing may save a model of ten batches over a real one. So the script runs in a sandbox, and the process ends without
unwinding. Whoever started it kills what it leaves behind, such as a loader's workers.

In the sandbox a write goes to a stand-in in a scratch folder, and a removal does nothing. Until the script trains, it
may still make new files where it likes, as it may be fetching its data. Caches are always left to it.
"""

import builtins
import bz2
import functools
import io
import json
import os
import shutil
import statistics
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import h5py
import safetensors.torch
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from mpifgm import config as configs
from mpifgm.api import process
from mpifgm.api.hooks import stepping
from mpifgm.compression.segments import trained_size
from mpifgm.launch import patches, rank
from mpifgm.launch.groups import Groups
from mpifgm.launch.options import Program
from mpifgm.runtime.site.group.collectives import start_alone
from mpifgm.sync.averager import Averager
from mpifgm.sync.config import SPARSE_ROUND, Task
from mpifgm.sync.replica import TensorReplica
from mpifgm.tensors.module import Tensors, optimised_by

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CACHES = ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME")
R = TypeVar("R")

_WARM_UP = 2  # The first batches allocate and compile, so they count as start-up.
_ENOUGH_BATCHES, _ENOUGH_SECONDS = SPARSE_ROUND, 30.0
_MOST_MERGED = 9  # More sites than this cost a site no more work.


class Sandbox:
    def __init__(self, scratch: Path) -> None:
        self._scratch, self.takes_new_files = scratch, False
        self._stand_ins: dict[Path, Path] = {}
        self._made: set[Path] = set()
        caches = [Path(os.environ[name]) for name in _CACHES if os.environ.get(name)]
        free = scratch, Path("/dev"), Path("/proc"), Path.home() / ".cache", *caches
        self._free = [path.resolve() for path in free]
        os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)
        self._divert(builtins, "open", 0, lambda path, mode="r", *_, **__: bool(set(mode) & set("wax+")))
        io.open = builtins.open
        vars(tarfile)["bltn_open"] = vars(bz2)["_builtin_open"] = builtins.open
        os.system = lambda command: 0  # There is no telling what a shell would do.
        self._divert(os, "open", 0, lambda path, flags, *_, **__: bool(flags & _WRITING))
        self._divert(h5py.File, "__init__", 1, lambda file, name, mode="r", *_, **__: mode != "r")
        # These write from native code.
        self._divert(torch._C, "PyTorchFileWriter", 0)
        self._divert(torch.jit.ScriptModule, "save", 1)
        self._divert(torch.jit.RecursiveScriptModule, "save", 1)
        self._divert(safetensors.torch, "serialize_file", 1)
        for owner, name in ((os, "remove"), (os, "unlink"), (os, "rmdir"), (os, "truncate"), (shutil, "rmtree")):
            self._skip(owner, name, slice(0, 1))
        for name in ("rename", "replace"):
            self._skip(os, name, slice(0, 2))
        for name in ("link", "symlink", "mkdir"):
            self._skip(os, name, slice(0, 1) if name == "mkdir" else slice(1, 2))

    def _is_kept(self, name: Any) -> bool:
        """Whether the script must not change this file."""
        if not isinstance(name, str | bytes | os.PathLike):
            return False
        path = Path(os.fsdecode(name)).resolve()
        if any(map(path.is_relative_to, self._free)):
            return False
        if not (self.takes_new_files or os.path.lexists(path)):
            self._made.add(path)
        return self.takes_new_files or path not in self._made

    def _divert(self, owner: Any, name: str, position: int, writes: Callable[..., bool] | None = None) -> None:
        original = getattr(owner, name)

        @functools.wraps(original, updated=())
        def diverted(*arguments: Any, **named: Any) -> Any:
            if len(arguments) <= position:  # The file is given by name.
                arguments = *arguments, named.pop(next(key for key in ("file", "path", "name", "f") if key in named))
            before, target, after = arguments[:position], arguments[position], arguments[position + 1 :]
            if isinstance(target, str | bytes | os.PathLike):
                path = Path(os.fsdecode(target)).absolute()
                if (not writes or writes(*arguments, **named)) and self._is_kept(path):
                    self._stand_ins.setdefault(path, self._scratch / f"stand-in-{len(self._stand_ins)}")
                target = str(self._stand_ins[path]) if path in self._stand_ins else target
            return original(*before, target, *after, **named)

        setattr(owner, name, diverted)

    def _skip(self, owner: Any, name: str, changed: slice) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def skipping(*arguments: Any, **named: Any) -> Any:
            # Only a walk through a folder that may be removed gives a descriptor.
            if named.get("dir_fd") is None and any(map(self._is_kept, (*arguments, *named.values())[changed])):
                return None
            return original(*arguments, **named)

        setattr(owner, name, skipping)


class Rehearsal:
    def __init__(self, config: configs.RunConfig, sites: int, steps: int, result: Path) -> None:
        self._config, self._sites, self._steps, self._result = config, sites, steps, result
        self._called: dict[int, nn.Module] = {}
        self._optimizers: list[Optimizer] = []
        self._ends: list[float] = []
        self._sandbox = Sandbox(result.parent)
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
        optimised = optimised_by(*self._optimizers)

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
    patches.install(groups)
    rank.set_variables(0, list(range(sites)))
    process.pretend_sites(sites)
    Rehearsal(config, sites, steps, result)
    rank.run_the_script(program)


if __name__ == "__main__":
    _program, _sites, _steps, _result = json.loads(sys.argv[1])
    rehearse(Program(*_program), _sites, _steps, Path(_result))
