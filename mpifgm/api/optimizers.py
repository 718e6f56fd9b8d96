"""Finding the optimisers that really step, and refusing those that would undo a synchronisation."""

import re
from collections.abc import Iterator, Sequence

import torch
from torch.optim import Optimizer

from mpifgm.errors import Refusal
from mpifgm.tensors.module import local

_KNOWN_TO_KEEP_A_COPY = re.compile(r"lookahead|schedule_?free", re.IGNORECASE)
_HARMLESS_COPIES = ("p0",)  # Prodigy's start, which is never written back
_SAMPLE = 1024


def stepping(given: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    """A wrapper, such as SAM's or accelerate's, gives way to the optimiser inside it."""
    return list(dict.fromkeys([*layers(one)][-1] for one in as_list(given)))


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
