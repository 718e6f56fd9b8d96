"""Putting the shared weights into the user's model for a while."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import torch
from torch import nn

from mpifgm.tensors.copies import Copies
from mpifgm.tensors.devices import spread

_SAMPLE = 64
_ROUNDING = 16  # Folding an adapter in and out again errs by less than this many of the last digit.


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
