"""What the callbacks share: a site whose batches a framework announces, and whose checkpoints are the framework's."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, MutableMapping
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim import Optimizer

from mpifgm.api import process
from mpifgm.api.boundary import Boundary
from mpifgm.api.loop import Alone, Loop
from mpifgm.api.site import PathLike, Script
from mpifgm.config import StopConfig
from mpifgm.errors import Refusal, RunError
from mpifgm.learning.storage import write_model
from mpifgm.records.files import LONGEST_METRIC_NAME
from mpifgm.runtime.messages import Restoring
from mpifgm.runtime.node import Ended

_fits: Counter[object] = Counter()
_KEPT = 2
_NEAR = 1.0  # Weights that are further from the checkpoint's than this share of their length are of another run.


class FrameworkSite:
    def __init__(self, out: PathLike | None, config: PathLike | None, tables: dict[str, Any]) -> None:
        known, ranks = process.current, tables.get("ranks_per_site")
        self.me = known.me if known else process.find_place(None, "auto", ranks, only_own_gpu=True)
        self._out, self._config, self._tables = out, config, {"checkpoint": {"every": 0}} | tables
        self._loop: Loop = Alone(StopConfig())  # Outside a fit, it has nobody to meet.
        self._own: OwnWeights | None = None
        self._exits, self._shown = contextlib.ExitStack(), contextlib.ExitStack()

    @property
    def writes(self) -> bool:
        return self.me.index == 0

    def open(self, model: nn.Module, optimizers: list[Optimizer], resumed_at: int | None, total_steps: float) -> None:
        """`resumed_at` is the framework's step, if it has loaded a checkpoint."""
        restoring = Restoring.AFRESH if resumed_at is None else Restoring.SCRIPT
        out = Path(self._out).resolve() if self._out else None
        _fits[out] += 1
        if out and _fits[out] > 1:  # Each fit is a run of its own.
            out = out / f"fit-{_fits[out]}"
        tables: dict[str, Any] = dict(self._tables)
        steps = tables.pop("total_steps", int(total_steps) if 1 <= total_steps < math.inf else None)
        script = Script(model, optimizers, out, self._config, tables, restoring, total_steps=steps)
        self._loop = script.open(self._exits)
        # The ranks of a larger site need not share a disk, and must hold the same weights.
        is_plain = isinstance(self._loop, Boundary) and self.me.ranks == 1
        self._own = OwnWeights(cast(Boundary, self._loop), self.me.index + 1) if is_plain else None
        if self._own:
            self._own.take_up(-1 if resumed_at is None else resumed_at)
        device = next(model.parameters()).device
        if self.me.count > 1 and device.type == self.me.device.type == "cuda" and device != self.me.device:
            self.refuse(f"The model is on {device}, and this site's GPU is {self.me.device}.")

    def keep_own_weights(self, step: int) -> None:
        if self._own:
            self._own.keep(step)

    def refuse(self, cause: str) -> None:
        remedy = "Create the SiteCallback before anything else, and give it ranks_per_site for a site of several GPUs."
        self.close(Refusal(f"{cause} {remedy}"))

    def begin_batch(self) -> bool:
        """False once training is to end."""
        self._shown.close()
        with self._ending_on_errors():
            if self._loop.begin_batch():
                return True
            if self._loop.interrupted:
                self.close()
        return False

    def note_batch(self, batch: Any) -> None:
        if isinstance(self._loop, Boundary):
            self._loop.first_batch.add(batch)

    def end_batch(self) -> None:
        with self._ending_on_errors():
            self._loop.end_batch()

    def show_shared(self) -> None:
        """Until the next batch, so that what is validated is what is saved. What a hook writes meanwhile stays.

        As under DDP, every site then holds the same weights, so that its hooks come to the same decisions.
        """
        with self._ending_on_errors(), self._loop.in_step():
            self._shown.enter_context(self._loop.shared(keep_edits=True))

    def log(self, values: MutableMapping[str, Any]) -> None:
        self._loop.log({name: values[name] for name in _numbers(values) if len(name.encode()) <= LONGEST_METRIC_NAME})

    def means(self, values: MutableMapping[str, Any]) -> dict[str, float]:
        names = _numbers(values)
        with self._ending_on_errors():
            return dict(zip(names, self._loop.mean([float(values[name]) for name in names], 1.0), strict=True))

    def close(self, error: BaseException | None = None, last_hooks: Callable[[], None] | None = None) -> None:
        self._shown.close()
        loop, self._loop, self._own = self._loop, Alone(StopConfig()), None
        with self._exits:
            loop.close(error, last_hooks)

    def close_with(self, hooks: Callable[[], None]) -> None:
        """The hooks run once, whether or not there is a run to call them."""
        once = functools.cache(hooks)
        self.close(last_hooks=once)
        once()

    @contextlib.contextmanager
    def _ending_on_errors(self) -> Iterator[None]:
        try:
            yield
        except (Ended, RunError, Refusal) as error:
            self.close(error)
            raise


def _numbers(values: MutableMapping[str, Any]) -> list[str]:
    scalars = {name for name, value in values.items() if isinstance(value, torch.Tensor) and value.numel() == 1}
    return sorted(name for name, value in values.items() if isinstance(value, int | float) or name in scalars)


class OwnWeights:
    """What a framework's checkpoint lacks: each site's training since the last round.

    The checkpoint holds one set of weights, and all sites resume from those. So each site keeps its own beside the
    run's logs whenever the framework saves, and takes them up again if it resumes at that step.
    """

    def __init__(self, boundary: Boundary, site: int) -> None:
        self._boundary, self._folder = boundary, boundary.workload.out / "checkpoints" / f"site-{site}"

    def keep(self, step: int) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        write_model(self._boundary.own_weights(), self._file(step))
        earlier = sorted(int(file.stem) for file in self._folder.glob("*.safetensors") if int(file.stem) <= step)
        self._remove_all_but(earlier[-_KEPT:])

    def take_up(self, step: int) -> None:
        if not self._file(step).exists():
            self._remove_all_but([])
            return
        own, loaded = load_file(self._file(step)), self._boundary.own_weights()
        if {name: values.shape for name, values in own.items()} != {name: v.shape for name, v in loaded.items()}:
            return
        gap2 = sum(float((own[name].float() - values.cpu()).square().sum()) for name, values in loaded.items())
        if gap2 < _NEAR**2 * sum(float(values.float().square().sum()) for values in own.values()):
            self._boundary.take_as_drift(own)

    def _file(self, step: int) -> Path:
        return self._folder / f"{step}.safetensors"

    def _remove_all_but(self, steps: list[int]) -> None:
        for file in set(self._folder.glob("*.safetensors")) - set(map(self._file, steps)):
            file.unlink()
