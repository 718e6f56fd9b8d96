"""What a user's loop needs of a run, and the loops of a script that is alone, has finished, or follows a leader.

Any of them may put the shared weights into the user's model for a while. `boundary.py` has the loop of the rank that
speaks for its site.
"""

import contextlib
import functools
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from safetensors.torch import load
from torch import nn

from mpifgm.config import StopConfig
from mpifgm.errors import Refusal, RunError
from mpifgm.learning.score import Score
from mpifgm.records.files import LONGEST_METRIC_NAME
from mpifgm.records.live import say
from mpifgm.runtime import signals
from mpifgm.runtime.site.checkpointing import RandomState
from mpifgm.runtime.site.group.meetings import Follower, FollowerLink, to_pool
from mpifgm.runtime.site.group.replicas import Sharded
from mpifgm.runtime.site.reporting import Reporter
from mpifgm.runtime.site.workload import Workload
from mpifgm.sync.replica import TensorReplica
from mpifgm.tensors.copies import Copies
from mpifgm.tensors.devices import OnTheirWay, spread
from mpifgm.tensors.module import local, plain_name

RANDOM = ".random"  # Torch's generators have this name among a checkpoint's objects.
Number = float | torch.Tensor
_COMPARED, _RISE = 5, 1.5  # The medians of this many first and last values may differ by this factor.
_SAMPLE = 64
_ROUNDING = 16  # Folding an adapter in and out again errs by less than this many of the last digit.


class Batches:
    def begin_batch(self) -> bool:
        """False once the loop is to end. Within a batch it does nothing."""
        raise NotImplementedError

    def end_batch(self, steps: int = 1) -> None:
        raise NotImplementedError

    def part_of_a_batch(self) -> None:
        """One of several optimisers has stepped."""

    def busy_elsewhere(self) -> None:
        """The script does something other than train."""


class Loop(Batches):
    """As it stands, it has no other sites to meet, and no log."""

    steps: int

    @property
    def interrupted(self) -> bool:
        return False

    def shared(self, keep_edits: bool = False) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Waits for every site that still trains. Inside, all hold the shared model of the same round."""
        self.mean([], 1.0)
        yield

    def log(self, values: Mapping[str, Number]) -> None:
        pass

    def mean(self, values: Sequence[float], weight: float) -> Sequence[float]:
        return values

    def stop(self) -> None:
        raise NotImplementedError

    def close(self, error: BaseException | None, last_hooks: Callable[[], None] | None = None) -> None:
        """Ends the process, if the run did not finish and `error` is not the script's own.

        A run calls `last_hooks` on the final model, and all sites then get the mean of what those leave there.
        """


class Alone(Loop):
    """It obeys the `stop` keys."""

    def __init__(self, limits: StopConfig) -> None:
        self.steps, self._last_step = 0, limits.batches or math.inf
        self._deadline = time.monotonic() + (limits.seconds or math.inf)

    def begin_batch(self) -> bool:
        return self.steps < self._last_step

    def end_batch(self, steps: int = 1) -> None:
        self.steps += steps
        if time.monotonic() >= self._deadline:
            self.stop()

    def stop(self) -> None:
        self._last_step = 0


class Finished(Alone):
    """A script that is run again after its run has finished. It gets the final model, and goes on after its block.

    The block ends at its first batch.
    """

    def __init__(self, copies: Copies, file: np.ndarray, steps: int) -> None:
        super().__init__(StopConfig())
        self._copies, self._saved, self.steps = copies, load(file.tobytes()), steps
        self.stop()
        self._load()

    def close(self, error: BaseException | None, last_hooks: Callable[[], None] | None = None) -> None:
        """A framework trains one batch before it obeys, and a script may load other weights as its last act."""
        self._load()

    @torch.no_grad()
    def _load(self) -> None:
        tensors, shard = self._copies.tensors, self._copies.shard
        tensors.reshard()
        for index, segment in enumerate(shard.whole_layout):
            if (values := self._saved.get(plain_name(segment.name))) is None:
                continue
            values = torch.view_as_real(values) if values.is_complex() else values
            if segment.is_trained and values.shape != segment.shape:
                raise Refusal(f"The run has finished, with another shape of {segment.name}. Choose another out.")
            tensors.write(index, shard.own_part(index, values))


def check_metrics(values: Mapping[str, Number]) -> None:
    for name, value in values.items():
        if not isinstance(name, str) or not 0 < len(name.encode()) <= LONGEST_METRIC_NAME:
            raise Refusal(f"site.log: {name!r} is no name for a metric. Use text of 1 to {LONGEST_METRIC_NAME} bytes.")
        is_one_number = hasattr(value, "__float__") and not getattr(value, "ndim", 0)
        if not (value.numel() == 1 if isinstance(value, torch.Tensor) else is_one_number):
            raise Refusal(f"site.log: {name!r} is not one number. Log a number, or a tensor with one value.")


class Metrics:
    """The values that a loop logs, held until they have left the device and the loop is between batches."""

    def __init__(self, write: Callable[[str, float, int], None]) -> None:
        self._write = write
        self._held: deque[tuple[int, list[str], OnTheirWay]] = deque()
        self._losses: dict[str, tuple[list[float], deque[float]]] = {}

    def add(self, values: Mapping[str, Number], batch: int) -> None:
        copies = [_copied(value) for value in values.values()]
        self._held.append((batch, list(values), OnTheirWay(copies)))

    def write(self, everything: bool = False) -> None:
        while self._held and (everything or self._held[0][2].have_arrived()):
            batch, names, values = self._held.popleft()
            for name, array in zip(names, values.arrays(), strict=True):
                self._write(name, array.item(), batch)
                if "loss" in name.lower():
                    first, last = self._losses.setdefault(name, ([], deque(maxlen=_COMPARED)))
                    (first if len(first) < _COMPARED else last).append(array.item())

    def say_doubts(self, site: int) -> None:
        """The losses that the script has logged may speak against the model."""
        for name, (first, last) in self._losses.items():
            start, end = np.median(first), np.median(last or first[-1:])
            if not np.isfinite(end) or (len(last) == _COMPARED and end > _RISE * start > 0):
                change = f"the logged {name} went from {start:.4g} to {end:.4g}"
                say(f"warning: at site {site}, {change}. Check the final model before you use it")


def _copied(value: Number) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return local(value).to(torch.float32, copy=True)
    return torch.tensor(float(value), dtype=torch.float64, device="cpu")


class InARun(Loop):
    """What a loop has at any of a site's ranks."""

    def __init__(self, workload: Workload, log: Reporter | Follower, steps: int) -> None:
        self.workload, self.steps, self._metrics = workload, steps, Metrics(log.metric)
        self.replica = cast(TensorReplica | Sharded, workload.replica)
        self._random = cast(RandomState, workload.objects[RANDOM])
        self._lock, self._showing, self._shown = threading.RLock(), False, Shown({}, [])

    def end_batch(self, steps: int = 1) -> None:
        if self._showing:
            raise RunError("it trained inside site.shared(), where the step would be lost. Step outside that block.")
        self.steps += steps

    @contextlib.contextmanager
    def shared(self, keep_edits: bool = False) -> Iterator[None]:
        if self._showing:
            yield
            return
        self.busy_elsewhere()
        self._showing = True
        try:
            with showing_shared(self.replica.copies, keep_edits, self._lock) as self._shown:
                yield
        finally:
            self._showing, self._shown = False, self._shown._replace(own={})

    def log(self, values: Mapping[str, Number]) -> None:
        self._metrics.add(values, self.steps)


class Following(InARun):
    """It reaches the boundary wherever the leader's loop does, as both run the same script."""

    def __init__(self, link: FollowerLink, follower: Follower) -> None:
        super().__init__(follower.workload, follower, follower.batches)
        self._link, self._site_group, self._follower, self._in_a_batch = link, link.site_group, follower, False

    @property
    def interrupted(self) -> bool:
        return self._follower.interrupted

    @property
    def round(self) -> int:
        return self._follower.round

    def begin_batch(self) -> bool:
        if not (self._in_a_batch or self._showing):
            self._metrics.write()
            self._in_a_batch = self._follower.cross()
            self._random.apply()
        return self._in_a_batch or self._showing

    def end_batch(self, steps: int = 1) -> None:
        super().end_batch(steps)
        self._in_a_batch = False
        for _ in range(steps):
            self._follower.after_batch(Score())

    def mean(self, values: Sequence[float], weight: float) -> Sequence[float]:
        self._site_group.add(to_pool(values, weight))
        return self._site_group.hear()

    def settle(self) -> None:
        """The leader does its part in the rounds, though no batch begins."""
        self._metrics.write()
        self._follower.meet()

    def stop(self) -> None:
        self._follower.wants_to_stop = True

    def close(self, error: BaseException | None, last_hooks: Callable[[], None] | None = None) -> None:
        try:
            if error:
                raise error
            self._metrics.write(everything=True)
            with ending(self.replica.copies, last_hooks) as hooks:
                exit_status = self._follower.until_end(hooks)
        except BaseException as fault:
            self._link.fail(fault)
        if exit_status:
            signals.received = None
            sys.exit(exit_status)


class Shown(NamedTuple):
    own: dict[int, torch.Tensor]  # These are the site's weights, which have been set aside.
    changed: list[str]  # After the block, these are the frozen tensors that the script has changed inside it.


@contextlib.contextmanager
def showing_shared(
    copies: Copies, keep_edits: bool, lock: contextlib.AbstractContextManager[object]
) -> Iterator[Shown]:
    """With `keep_edits`, a tensor that the script changes meanwhile stays as the script has left it."""
    module = copies.tensors.module
    with lock, adapters_apart(module):
        shown, frozen = Shown(copies.show_anchor(), []), _frozen_samples(copies)
        lengths = _lengths(copies, shown.own if keep_edits else ())
    try:
        yield shown
    finally:
        with lock, adapters_apart(module):
            edited = {index for index, length in _lengths(copies, lengths).items() if length != lengths[index]}
            copies.put_back({index: own for index, own in shown.own.items() if index not in edited})
            if not edited:  # Otherwise the script may have loaded a whole model.
                shown.changed.extend(_changed(copies, frozen))


def _lengths(copies: Copies, indices: Collection[int]) -> dict[int, tuple[float, ...]]:
    """Each tensor's length and sum, as an edit may keep one of the two."""
    copies.tensors.reshard()
    with copies.workplace():
        tensors = (copies.tensors[index].float() for index in indices)
        both = [torch.stack([tensor.norm(), tensor.sum()]).to(copies.device) for tensor in tensors]
        return dict(zip(indices, map(tuple, torch.stack(both).nan_to_num().tolist()), strict=True)) if both else {}


@contextlib.contextmanager
def adapters_apart(model: nn.Module) -> Iterator[None]:
    """Some LoRA layers add their adapter to the frozen weight on eval(), and subtract it again on train().

    If the adapter changed between the two, the frozen weight would never get its values back. So adapters change only
    inside this block, in which such layers are in training mode.
    """
    modes = [(module, module.training) for module in model.modules()]
    for module, _ in modes:
        has_its_own = getattr(type(module), "train", None) is not nn.Module.train
        if not module.training and has_its_own and len({p.requires_grad for p in module.parameters()}) == 2:
            module.train()
    try:
        yield
    finally:
        for module, was_training in modes:
            if module.training != was_training:
                module.train(was_training)


@contextlib.contextmanager
def ending(copies: Copies, last_hooks: Callable[[], None] | None) -> Iterator[Callable[[], None] | None]:
    """For the run's end, the model is on its first device and its adapters are apart, except while the hooks run."""
    with contextlib.ExitStack() as modes:

        def prepare() -> None:
            modes.enter_context(copies.as_first_placed())
            modes.enter_context(adapters_apart(copies.tensors.module))

        def run_the_hooks(hooks: Callable[[], None]) -> None:
            modes.close()
            hooks()
            copies.tensors.reshard()
            prepare()

        prepare()
        yield last_hooks and functools.partial(run_the_hooks, last_hooks)


def _frozen_samples(copies: Copies) -> dict[int, torch.Tensor]:
    frozen = (index for index, segment in enumerate(copies.layout) if segment.is_trained and index not in copies.anchor)
    return {index: spread(copies.tensors[index], _SAMPLE).clone() for index in frozen if copies.layout[index].size}


def _changed(copies: Copies, before: dict[int, torch.Tensor]) -> list[str]:
    changed = []
    for index, now in _frozen_samples(copies).items():
        if index in before and now.shape == before[index].shape:
            allowed = _ROUNDING * torch.finfo(now.dtype).eps * now.abs().max()
            changed += [copies.layout[index].name] if (now - before[index]).abs().max() > allowed else []
    return changed
