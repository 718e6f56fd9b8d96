"""Telling, from hooks on the model and the optimisers, where a user's batches begin and end.

That needs the optimisers that really step. Those that would undo a synchronisation are refused.
"""

import contextlib
import functools
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from mpifgm.api.loop import Batches
from mpifgm.errors import Refusal
from mpifgm.records.checkpoints import Saveable
from mpifgm.tensors.module import local, optimised_by

_MOST_REPEATS = 16  # steps of one optimiser, after which the others are taken to be out of use
_MOST_REPLAYS = 16
_GRAPHS = (
    "A CUDA graph that holds the optimiser's step fires no hook when it is replayed, so no batch would be counted. "
    "Capture it before join, give join no optimiser, and call site.step() after each replay."
)
_BYTES = 3  # These are too few to tell a batch by, and enough to tell two apart.
_KNOWN_TO_KEEP_A_COPY = re.compile(
    r"lookahead|schedule_?free|deepspeed(zero|optimizer)|[bf][fp]16_\w*optimizer", re.IGNORECASE
)
_HARMLESS_COPIES = ("p0",)  # Prodigy's start, which is never written back
_SAMPLE = 1024


class Leave(BaseException):
    """Unwinds the user's loop as far as the `with` block."""


class Succession:
    """The optimisers that train the model now. A new one for the same parameters takes the place of the old."""

    def __init__(self, given: Sequence[Optimizer]) -> None:
        self.current = stepping(given)
        self._saved, self._given = list(self.current), list(self.current)
        self._is_settled = False

    def saveables(self) -> dict[str, Saveable]:
        return {f".optimizer{number or ''}": _Latest(self._saved, number) for number in range(len(self._saved))}

    def take_over(self, new: Optimizer) -> list[Optimizer]:
        """Returns those that it replaces."""
        if self._is_settled or stepping(new) != [new]:
            return []
        replaced = [old for old in self.current if optimised_by(old).keys() & optimised_by(new)]
        if replaced:
            refuse_second_copies([new])
            self.current[:] = [*(old for old in self.current if old not in replaced), new]
            # If the first one steps again, the other was a helper, such as for an inner loop.
            self._is_settled = new in self._given
        # A resumed script loads the checkpoint into its first optimiser, so only a like one can stand for that.
        self._saved[:] = [new if old in replaced and _are_alike(old, new) else old for old in self._saved]
        return replaced

    def trains_the_model(self, other: Optimizer, model: nn.Module) -> bool:
        wraps = stepping(other) != [other]
        return not (self._is_settled or wraps or optimised_by(other).keys().isdisjoint(map(id, model.parameters())))


class Hooks(contextlib.ExitStack):
    """With several optimisers, a batch ends when each that is in use has stepped."""

    def __init__(self, loop: Batches, model: nn.Module, optimizers: Succession, watches_forward: bool = True) -> None:
        super().__init__()
        self._loop, self._model, self._succession, self._optimizers = loop, model, optimizers, optimizers.current
        self._in_use, self._stepped = set(self._optimizers), Counter[Optimizer]()
        self._uncounted = 0  # These are steps of optimisers that join was not given, since the last of its own.
        self._steps_seen = self._replays = 0
        self._sees_forward = False
        for module in entries(model) if watches_forward else ():
            self.enter_context(module.register_forward_pre_hook(Uncopied(self._before_forward), prepend=True))
        if self._optimizers:
            # These hooks see every optimiser, as a script may make a new one for each epoch.
            self.enter_context(register_optimizer_step_pre_hook(lambda stepping, *_: self._before_step(stepping)))
            self.enter_context(register_optimizer_step_post_hook(lambda stepped, *_: self._after_any_step(stepped)))
            self._count_skipped_steps()
            if any(group.get("capturable") for each in self._optimizers for group in each.param_groups):
                self._watch_replays()

    def begin_batch(self) -> None:
        if not self._loop.begin_batch():
            raise Leave

    def step_by_hand(self) -> None:
        if not self._optimizers:
            self.begin_batch()
            self._loop.end_batch()
            self.begin_unannounced_batch()

    def begin_unannounced_batch(self) -> None:
        """Where nothing will show the next batch's start, it begins now."""
        if not (self._optimizers or self._sees_forward):
            self.begin_batch()

    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        if torch.compiler.is_compiling():  # the optimiser's step marks the batch instead, and the graph stays whole
            return
        if torch.is_grad_enabled() and (module.training or not self._optimizers):
            self._sees_forward = True
            self.begin_batch()
        else:
            self._loop.busy_elsewhere()

    def _before_step(self, optimizer: Optimizer) -> None:
        self._replays = 0
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise Refusal(_GRAPHS)
        if optimizer not in self._optimizers and (replaced := self._succession.take_over(optimizer)):
            self._in_use = (self._in_use - set(replaced)) | {optimizer}
        if optimizer in self._optimizers:
            self.begin_batch()

    def _after_any_step(self, optimizer: Optimizer) -> None:
        if optimizer in self._optimizers:
            self._uncounted = 0
            self._after_step(optimizer)
        elif self._succession.trains_the_model(optimizer, self._model):
            self._uncounted += 1
            if self._uncounted >= _MOST_REPEATS:  # The loop has gone on to other parameters.
                self._optimizers.append(optimizer)
                self._in_use, self._stepped = {optimizer}, Counter()
                self.begin_batch()
                self._loop.end_batch(self._uncounted)

    def _after_step(self, optimizer: Optimizer) -> None:
        self._steps_seen += 1
        self._stepped[optimizer] += 1
        if self._in_use <= self._stepped.keys() or self._stepped[optimizer] >= _MOST_REPEATS:
            stepped, self._stepped = self._stepped, Counter()
            self._in_use = set(stepped)
            self._loop.end_batch(max(stepped.values()))
        else:
            self._loop.part_of_a_batch()

    def _count_skipped_steps(self) -> None:
        """A GradScaler leaves the optimiser out when gradients overflow, and offers no hook. The batch still counts."""
        step = GradScaler.step

        @functools.wraps(step)
        def counting(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            before, result = self._steps_seen, step(scaler, optimizer, *args, **kwargs)
            if self._steps_seen == before and (inner := stepping(optimizer)[0]) in self._optimizers:
                self._after_step(inner)
            return result

        GradScaler.step = counting  # type: ignore[assignment, method-assign]
        self.callback(setattr, GradScaler, "step", step)

    def _watch_replays(self) -> None:
        """A step that was captured before the block shows only as replays, with no hook between them."""
        replay = torch.cuda.CUDAGraph.replay

        @functools.wraps(replay)
        def counting(graph: torch.cuda.CUDAGraph) -> None:
            self._replays += 1
            if self._replays > _MOST_REPLAYS and not self._steps_seen:
                raise Refusal(_GRAPHS)
            replay(graph)

        torch.cuda.CUDAGraph.replay = counting  # type: ignore[assignment, method-assign]
        self.callback(setattr, torch.cuda.CUDAGraph, "replay", replay)


def entries(model: nn.Module) -> list[nn.Module]:
    """The modules that a loop calls. TorchScript takes no hooks."""
    if isinstance(model, torch.jit.ScriptModule):
        return []
    is_container = type(model).forward is nn.Module.forward and "forward" not in vars(model)
    return [entry for child in model.children() for entry in entries(child)] if is_container else [model]


class FirstBatch:
    """A digest of what a script's model is given in its first batch, by which sites with the same data are noticed."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._hash, self._has_any = hashlib.sha256(), False
        # Under Opacus, nothing but the noisy gradients may depend on the data.
        self._is_over = any(hasattr(optimizer, "noise_multiplier") for optimizer in optimizers)
        hook = Uncopied(self._before_forward)
        self._hooks = [module.register_forward_pre_hook(hook, with_kwargs=True) for module in entries(model)]

    def add(self, inputs: Any) -> None:
        for tensor in () if self._is_over else tree_leaves(inputs):
            if type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested:
                self._hash.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
                self._has_any = True

    def end(self) -> bytes | None:
        """Only the first call gives it."""
        is_due, self._is_over = self._has_any and not self._is_over, True
        while self._hooks:
            self._hooks.pop().remove()
        return self._hash.digest()[:_BYTES] if is_due else None

    def _before_forward(self, module: nn.Module, *inputs: Any) -> None:
        is_traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
        if not is_traced and torch.is_grad_enabled() and module.training:
            self.add(inputs)


class Uncopied:
    """A hook that stays with its model: a deep copy or a pickle gets one that does nothing, and needs no mpifgm."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self._hook = hook

    def __call__(self, *arguments: Any) -> Any:
        return self._hook(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (None, "__init__")


def stepping(given: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    """A wrapper, such as SAM's or accelerate's, gives way to the optimiser inside it."""
    return list(dict.fromkeys([*layers(one)][-1] for one in as_list(given)))


class _Latest:
    def __init__(self, optimizers: list[Optimizer], number: int) -> None:
        self._optimizers, self._number = optimizers, number

    def state_dict(self) -> dict[str, Any]:
        return self._optimizers[self._number].state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizers[self._number].load_state_dict(state)


def _are_alike(old: Optimizer, new: Optimizer) -> bool:
    groups = [[list(map(id, group["params"])) for group in each.param_groups] for each in (old, new)]
    return type(old) is type(new) and groups[0] == groups[1]


def as_list(given: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    return [] if given is None else list(given) if isinstance(given, Sequence) else [given]


def layers(optimizer: Optimizer) -> Iterator[Optimizer]:
    yield optimizer
    inner = {id(value): value for value in vars(optimizer).values() if isinstance(value, Optimizer)}
    inner.pop(id(optimizer), None)
    if len(inner) == 1:
        yield from layers(inner.popitem()[1])


def refuse_second_copies(given: Sequence[Optimizer]) -> None:
    """By name, or by what its state holds for its largest parameter. It waits for the device."""
    for optimizer in (layer for one in given for layer in layers(one)):
        if _KNOWN_TO_KEEP_A_COPY.search(type(optimizer).__name__) or _holds_a_copy(optimizer):
            raise Refusal(
                f"The optimiser {type(optimizer).__name__} keeps a second copy of the weights, and would pull each "
                "site back from the shared model. Use one that does not, such as AdamW."
            )


def _holds_a_copy(optimizer: Optimizer) -> bool:
    states = getattr(optimizer, "state", {})
    weights = max((key for key in states if isinstance(key, torch.Tensor)), key=torch.numel, default=None)
    if weights is None or weights.numel() < 16 or not weights.is_floating_point():
        return False
    if type(optimizer).__module__.startswith("torch.optim"):
        return False
    ours = _sample(weights)
    return any(
        bool((_sample(value) - ours).norm() < 0.5 * (ours - ours.mean()).norm())
        for key, value in states[weights].items()
        if isinstance(value, torch.Tensor) and value.shape == weights.shape and not value.is_sparse
        if key not in _HARMLESS_COPIES
    )


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return local(tensor).flatten()[:: max(1, tensor.numel() // _SAMPLE)].float().cpu()
