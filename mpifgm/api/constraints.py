"""Keeping the constraints that a loop puts on its weights after each step.

The mean of weights that each keep a constraint need not keep it, and a compressed step keeps it still less. The
script's own code cannot be run again, so its two common kinds of constraint are read off its last weights: bounds,
and the lengths of rows or columns. That is done only for tensors that the loop has been seen to edit.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np
import torch

from mpifgm.tensors.devices import OnTheirWay, to_host
from mpifgm.tensors.module import Tensors

Projection = Callable[[np.ndarray], np.ndarray]

_FIRST_BATCHES, _EVERY = 4, 32  # The weights are looked at after these batches.
_HABIT = 2  # A tensor that is edited this often, and at half of the looks, is edited by habit.


class Edits:
    """It compares each tensor's length after a step with its length when the next batch begins."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors, self._batches, self._looks = tensors, 0, 0
        self._counts: Counter[int] = Counter()
        self._after_step: tuple[list[int], OnTheirWay] | None = None
        self._unread: list[tuple[list[int], OnTheirWay, OnTheirWay]] = []

    def after_step(self) -> None:
        self._batches += 1
        self._after_step = None
        if self._batches <= _FIRST_BATCHES or self._batches % _EVERY == 0:
            layout, held = self._tensors.layout, self._tensors.held
            indices = [i for i, segment in enumerate(layout) if segment.is_trained and held(i).requires_grad]
            self._after_step = (indices, self._lengths(indices)) if indices else None

    def before_batch(self) -> None:
        if self._after_step:
            self._unread.append((*self._after_step, self._lengths(self._after_step[0])))
            self._after_step = None
        while self._unread and self._unread[0][2].have_arrived():
            self._read_one()

    def habitual(self) -> list[int]:
        while self._unread:
            self._read_one()
        return sorted(index for index, count in self._counts.items() if count >= max(_HABIT, self._looks / 2))

    def _read_one(self) -> None:
        indices, before, after = self._unread.pop(0)
        self._looks += 1
        changed = before.arrays()[0] != after.arrays()[0]
        self._counts.update(index for index, has_changed in zip(indices, changed, strict=True) if has_changed)

    def _lengths(self, indices: list[int]) -> OnTheirWay:
        lengths = torch._foreach_norm([self._tensors[index] for index in indices])
        return OnTheirWay([torch.stack([length.to(lengths[0].device) for length in lengths]).float()])


def inferred(weights: torch.Tensor) -> list[Projection]:
    """The constraints that these weights keep, in ways that chance would not."""
    rounding = max(1e-5, 2 * torch.finfo(weights.dtype).eps)
    values, found = to_host(weights.double()), list[Projection]()
    if values.size < 2:
        return found
    low, high = (bound if (values == bound).sum() > 1 else None for bound in (values.min(), values.max()))
    if (low, high) != (None, None) and low != high:
        found.append(lambda anchor: np.clip(anchor, low, high))
    rows, columns = tuple(range(1, values.ndim)), (0,)
    for axes in (rows, columns) if values.ndim > 1 else ():
        for order in (2, 1):
            lengths = _lengths(values, axes, order)
            longest, at_the_limit = lengths.max(), lengths > (1 - rounding) * lengths.max()
            if at_the_limit.sum() > 1 and (at_the_limit.all() or rounding < 1e-4):
                # The limit is rounded so that every site finds the same one.
                return [*found, _rescaling(axes, order, float(f"{longest:.4g}"), bool(at_the_limit.all()))]
    return found


def _rescaling(axes: tuple[int, ...], order: int, limit: float, is_exact: bool) -> Projection:
    def project(anchor: np.ndarray) -> np.ndarray:
        factors = limit / np.maximum(_lengths(anchor, axes, order), 1e-30)
        return anchor * (factors if is_exact else np.minimum(factors, 1))

    return project


def _lengths(values: np.ndarray, axes: tuple[int, ...], order: int) -> np.ndarray:
    return (np.abs(values) ** order).sum(axes, np.float64, keepdims=True) ** (1 / order)
