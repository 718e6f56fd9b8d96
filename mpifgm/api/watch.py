"""Noticing what a user's loop does to its weights: loading them, changing them uncounted, and keeping constraints.

The mean of weights that each keep a constraint need not keep it, and a compressed step keeps it still less. The
script's own code cannot be run again, so its two common kinds of constraint are read off its last weights: bounds,
and the lengths of rows or columns. That is done only for tensors that the loop has been seen to edit.
"""

import time
from collections import Counter
from collections.abc import Callable, Collection

import numpy as np
import torch

from mpifgm.compression.segments import State
from mpifgm.errors import RunError
from mpifgm.escaping import some_of
from mpifgm.records.live import say
from mpifgm.runtime.site.workload import SiteModel
from mpifgm.tensors.devices import OnTheirWay, is_accelerator, sample, spread, to_host
from mpifgm.tensors.module import Tensors, local

_SAMPLE, _SMALL_SAMPLE = 256, 16  # of the largest parameter, and of each other one
_CHECK_SECONDS, _MOST_MOVES = 2.0, 3  # SAM moves the weights twice in one batch.
_PATIENCE_SECONDS, _MOST_WRITES = 20.0, 8
_FIRST_BATCHES = 4  # in which a loop shows whether it edits its weights after every step, as by clipping them
_BEYOND_THE_USUAL = 3  # An edit that is this many times the recurring one is a load.
# An edit of up to a round's steps is sent as training is. One that keeps a constraint may also have a round to undo.
_BEYOND_TRAINING, _BEYOND_A_CONSTRAINT = 8, 32

_UNCOUNTED = (
    "its weights change, but no batch is counted, so the sites cannot synchronise. Give join every optimiser that "
    "steps, or give it none and call site.step() after each batch."
)
Projection = Callable[[np.ndarray], np.ndarray]

_EVERY = 32  # After those, the weights are checked once in this many batches.
_RECURRING = 2  # An edit counts as recurring once it has been seen this often, and at half of the checks.
_FAR = 2.0  # A difference this many times the tensor's own size is more than the sites' training explains.
_FEW = 16  # A tensor with fewer values than this may be near zero by chance, so its own size is no measure.


class Watch:
    """It keeps a sample of the trained parameters. Only `from_afar` may be called from another thread."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._crossings = self._edits = self._forwards = 0
        self._before_the_step: torch.Tensor | None = None
        self._usual_edit, self._was_large = 0.0, False
        self._choose()
        self.remember()

    def remember(self) -> None:
        if not self._weights.requires_grad or self._views[:1] and self._views[0].device != self._weights.device:
            self._choose()
        self._sample, self._version = self._values(), self._writes()
        self._checked_at, self._moves = time.monotonic(), 0
        self._versions_seen: set[int] = set()

    def after_step(self) -> None:
        self._before_the_step = self._sample
        self.remember()

    def after_our_work(self) -> None:
        if self._writes() != self._version:
            self.remember()
        self._checked_at = time.monotonic()

    def was_replaced(self, edited: Collection[int] = ()) -> bool:
        """Since the last step, and not by a recurring edit. It waits for the device.

        An edit that follows a round may be far larger than usual, so tensors that are not `edited` decide if they can.
        """
        if edited and set(self._indices) - set(edited):
            return bool(self.edited(edited))
        return self._differs() if self._edits < 2 else self._distance() > _BEYOND_THE_USUAL * self._usual_edit

    def edited(self, recurring: Collection[int]) -> list[int]:
        """The other tensors that have changed since the last step. It waits for the device."""
        sizes = [len(self._sample) - sum(map(len, self._views)), *map(len, self._views)]
        changes = (self._values().cpu() != self._sample.cpu()).split(sizes)
        return sorted({i for i, change in zip(self._indices, changes, strict=True) if change.any()} - set(recurring))

    def has_loaded(self) -> bool:
        """Call this between two batches. It waits for an accelerator only if torch has counted a write."""
        self._crossings += 1
        is_early, recurs = self._crossings <= _FIRST_BATCHES, self._edits >= 2
        was_large, self._was_large = self._was_large, False
        if not is_early and is_accelerator(self._weights.device) and (recurs or self._writes() == self._version):
            return was_large
        if not self._differs():
            return was_large
        edit, before = self._distance(), self._before_the_step
        if is_early:
            self._edits, self._usual_edit = self._edits + 1, edit
        is_comparable = before is not None and before.shape == self._sample.shape
        step = float((self._sample - before.to(self._sample)).norm()) if before is not None and is_comparable else 0.0
        if recurs or (is_early and self._edits > 1):
            return edit > max(_BEYOND_A_CONSTRAINT * step, _BEYOND_THE_USUAL * self._usual_edit)
        if is_early and self._crossings > 1:  # The next batch shows whether this edit recurs.
            self._was_large = edit > _BEYOND_TRAINING * step
            return False
        return edit > _BEYOND_TRAINING * step

    # The next three are for a site that has yet to count its first batch.

    def within_a_batch(self) -> None:
        self._forwards += 1
        if time.monotonic() - self._checked_at > _CHECK_SECONDS:
            self._checked_at = time.monotonic()
            self._moves += self._differs()
            self._sample = self._values()
            if self._moves > _MOST_MOVES:
                raise RunError(_UNCOUNTED)

    def from_afar(self) -> None:
        """Reads only torch's count of the writes to the parameter."""
        if time.monotonic() - self._checked_at > _PATIENCE_SECONDS:
            self._versions_seen.add(self._weights._version)
            if len(self._versions_seen) > _MOST_WRITES:
                raise RunError(_UNCOUNTED)

    def at_the_end(self) -> None:
        has_trained = self._forwards or self._writes() - self._version > _MOST_WRITES * len(self._watched)
        if has_trained and (self._moves or self._differs()):
            raise RunError(_UNCOUNTED)

    def _writes(self) -> int:
        return sum(tensor._version for tensor in self._watched)

    def _choose(self) -> None:
        """The largest that is trained; an embedding only if there is nothing else, as most of its rows lie still."""
        layout, held = self._tensors.layout, self._tensors.held
        merits = {
            index: (held(index).requires_grad, not segment.embedding, held(index).is_contiguous(), segment.size)
            for index, segment in enumerate(layout)
            if segment.is_trained
        }
        self._weights = held(largest := max(merits, key=merits.__getitem__))
        others = [i for i, merit in merits.items() if merit[0] and merit[2] and held(i).device == self._weights.device]
        self._watched = [self._weights, *map(held, others)]
        self._indices, self._views = [largest, *others], [spread(self._tensors[i], _SMALL_SAMPLE) for i in others]

    def _values(self) -> torch.Tensor:
        return torch.cat([spread(local(self._weights), _SAMPLE), *self._views])

    def _distance(self) -> float:
        return float((self._values() - self._sample.to(self._weights.device)).norm())

    def _differs(self) -> bool:
        return not torch.equal(self._values(), self._sample.to(self._weights.device))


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
        self._own = {i: sample(tensors[i]) for i, segment in enumerate(tensors.layout) if segment.is_exchanged}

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
