"""Finding the optimisers that really step, and refusing those that would undo a synchronisation."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from mpifgm.errors import Refusal
from mpifgm.records.checkpoints import Saveable
from mpifgm.tensors.module import local

_KNOWN_TO_KEEP_A_COPY = re.compile(
    r"lookahead|schedule_?free|deepspeed(zero|optimizer)|[bf][fp]16_\w*optimizer", re.IGNORECASE
)
_HARMLESS_COPIES = ("p0",)  # Prodigy's start, which is never written back
_SAMPLE = 1024


def stepping(given: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    """A wrapper, such as SAM's or accelerate's, gives way to the optimiser inside it."""
    return list(dict.fromkeys([*layers(one)][-1] for one in as_list(given)))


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
        replaced = [old for old in self.current if _identities(old) & _identities(new)]
        if replaced:
            refuse_second_copies([new])
            self.current[:] = [*(old for old in self.current if old not in replaced), new]
            # If the first one steps again, the other was a helper, such as for an inner loop.
            self._is_settled = new in self._given
        # A resumed script loads the checkpoint into its first optimiser, so only a like one can stand for that.
        self._saved[:] = [new if old in replaced and _are_alike(old, new) else old for old in self._saved]
        return replaced

    def trains_the_model(self, other: Optimizer, model: nn.Module) -> bool:
        is_a_wrapper = stepping(other) != [other]
        return not (self._is_settled or is_a_wrapper or _identities(other).isdisjoint(map(id, model.parameters())))


class _Latest:
    def __init__(self, optimizers: list[Optimizer], number: int) -> None:
        self._optimizers, self._number = optimizers, number

    def state_dict(self) -> dict[str, Any]:
        return self._optimizers[self._number].state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizers[self._number].load_state_dict(state)


def _identities(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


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
