"""Keeping the constraints that a loop puts on its weights after each step.

The mean of weights that each keep a constraint need not keep it, and a compressed step keeps it still less. The
script's own code cannot be run again, so its two common kinds of constraint are read off its last weights: bounds,
and the lengths of rows or columns. That is done only for tensors that the loop has been seen to edit.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np
import torch

from mpifgm.compression.segments import State
from mpifgm.runtime.node import say
from mpifgm.runtime.site.workload import SiteModel
from mpifgm.tensors.devices import OnTheirWay, sample, to_host
from mpifgm.tensors.module import Tensors
from mpifgm.tensors.rules import some_of

Projection = Callable[[np.ndarray], np.ndarray]

_FIRST_BATCHES, _EVERY = 4, 32  # The weights are checked after these batches.
_RECURRING = 2  # An edit counts as recurring once it has been seen this often, and at half of the checks.
_FAR = 2.0  # A difference this many times the tensor's own size is more than the sites' training explains.
_FEW = 16  # A tensor with fewer values than this may be near zero by chance, so its own size is no measure.


class Edits:
    """It compares each tensor's length after a step with its length when the next batch begins."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors, self._batches, self._checks = tensors, 0, 0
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

    def recurring(self) -> list[int]:
        while self._unread:
            self._read_one()
        return sorted(index for index, count in self._counts.items() if count >= max(_RECURRING, self._checks / 2))

    def _read_one(self) -> None:
        indices, before, after = self._unread.pop(0)
        self._checks += 1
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


class FinalCheck:
    """Comparing the final model with what the loop last had, to catch whatever the rounds have changed without cause.

    It is made as the loop ends. `edited` are the tensors that the loop changes after each step.
    """

    def __init__(self, replica: SiteModel, edited: list[int], speaks: bool) -> None:
        self._replica, self._speaks = replica, speaks
        tensors = replica.tensors
        self._constraints = {index: [] if tensors.are_sharded else inferred(tensors[index]) for index in edited}
        self._own = {
            index: sample(tensors[index]) for index, segment in enumerate(tensors.layout) if segment.is_exchanged
        }

    def constrained(self) -> State:
        """The shared model's values of the tensors that have constraints, with those put on them again."""
        kept = [index for index, projections in self._constraints.items() if projections]
        state = {}
        for index, anchor in zip(kept, self._replica.anchor_arrays(kept), strict=True):
            values = anchor
            for project in self._constraints[index]:
                values = project(values)
            state[index] = values.astype(anchor.dtype)
        if kept and self._speaks:
            say(f"the loop keeps a constraint on {self._names(kept)}, so the final model has been given it too")
        if (unknown := sorted(self._constraints.keys() - kept)) and self._speaks:
            say(
                f"warning: the loop changes {self._names(unknown)} after each step. If that keeps a constraint, the "
                "final model may break it: apply it once more after the block, and save the model yourself"
            )
        return state

    def compare(self) -> None:
        """Call this once the weights are the final ones."""
        tensors, far = self._replica.tensors, []
        levels = [np.linalg.norm(own) / np.sqrt(own.size) for own in self._own.values() if own.any()]
        usual_level = np.median(levels or [0.0])
        for index, own in self._own.items():
            final = sample(tensors[index])
            if final.shape == own.shape and own.any() and np.isfinite(own).all() and final.size > 1:
                size = min(np.linalg.norm(own), np.linalg.norm(final))
                if own.size < _FEW:
                    size = max(size, usual_level * np.sqrt(own.size))
                far += [index] if np.linalg.norm(final - own) > _FAR * size else []
        if far:
            say(
                f"warning: the final model's {self._names(far)} are far from this site's own last values. Check the "
                "final model on this site's data; if those tensors are meant to differ by site, list them in local"
            )

    def _names(self, indices: list[int]) -> str:
        return some_of([self._replica.layout[index].name for index in indices])
