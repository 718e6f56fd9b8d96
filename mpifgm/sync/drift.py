"""Measuring a drift without holding a copy of it."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

from mpifgm.compression.dense import raw
from mpifgm.compression.segments import State, offsets
from mpifgm.compression.update import Update
from mpifgm.sync.base import Absence
from mpifgm.sync.dense import check_finite
from mpifgm.tensors.copies import Bucket, BySegment, Copies
from mpifgm.tensors.devices import OnTheirWay, is_accelerator, to_device, to_host

_SLICE = 1 << 18  # values subtracted at once on a CPU, which stay in its cache
_SWEEPS = 4  # over the model on an accelerator: more would take less scratch space, and more calls


def start_measuring(copies: Copies) -> Callable[[], float]:
    """The result gives the squared length of the drift, as it is now."""
    trained = copies.trained()
    if is_accelerator(copies.device):
        return _start_on_an_accelerator(copies.buckets(trained), copies.tensors, copies.reference)
    measured = norm2((copies.tensors[index], copies.reference[index]) for index in trained)
    return lambda: measured


def norm2(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> float:
    """The squared distance between weights and their references, on a CPU."""
    # As floats: tensors, however small, would pin each slice's scratch space in the heap, a whole copy in all.
    lengths = [_distance(*pair).item() for a, b in pairs for pair in zip(_slices(a), _slices(b), strict=True)]
    return torch.tensor(lengths, dtype=torch.float64, device="cpu").square().sum().item()


def _start_on_an_accelerator(buckets: list[Bucket], weights: BySegment, reference: BySegment) -> Callable[[], float]:
    by_device = []
    for _, alike in itertools.groupby(buckets, lambda bucket: (bucket.device, bucket.dtype)):
        lengths: list[torch.Tensor] = []
        own = list(alike)
        step = -(-len(own) // _SWEEPS)
        for first in range(0, len(own), step):
            sweep = own[first : first + step]
            now, before = ([part for bucket in sweep for part in bucket.of(side)] for side in (weights, reference))
            lengths += torch._foreach_norm(torch._foreach_sub(now, before), dtype=sweep[0].dtype)
        by_device.append(torch.stack(lengths))
    arriving = OnTheirWay(by_device)
    return lambda: float(sum(np.square(lengths, dtype=np.float64).sum() for lengths in arriving.arrays()))


class LateMeter:
    """Reads what was measured a batch ago, so that the device always has work queued."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._value, self._due = 0.0, False
        self._started: Callable[[], float] = lambda: 0.0

    def after_batch(self) -> None:
        self._due = True

    def read(self, copies: Copies) -> float:
        if self._due:
            earlier, self._started, self._due = self._started, start_measuring(copies), False
            self._value = earlier()
        return self._value


def _distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.dist(a, b) if a.element_size() >= 4 else torch.dist(a.float(), b.float())


def _slices(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if tensor.numel() <= _SLICE:
        return (tensor,)
    return tensor.split(max(1, _SLICE * len(tensor) // tensor.numel()))


@functools.lru_cache(maxsize=64)
def _cells(rows: int, width: int, count: int, key: tuple[int, ...]) -> torch.Tensor:
    """Each value's cell in each row of a sketch; the upper half stands for a minus sign."""
    return torch.from_numpy(np.random.default_rng(key).integers(2 * width, size=(rows, count), dtype=np.int16))


class DriftProbes:
    """The ways in which some protocols look at a site's drift, beyond its length. Each waits for the device.

    A site that is away has no drift to show.
    """

    def __init__(self, copies: Copies) -> None:
        self.copies, self.absence = copies, Absence()
        self._placed = Update()  # This drift was given to it while it was away.

    def projection(self, direction: Update) -> float:
        along = length2 = 0.0
        dense, entries, starts = direction.tensors, direction.entries(), offsets(self.copies.layout)
        with self.copies.workplace():
            for index, moved in self._drifts(self.copies.trained()):
                if index in dense:
                    part = to_device(dense[index].values(), moved.device)
                else:
                    places, values = entries.within(starts[index], starts[index + 1])
                    part, moved = to_device(values, moved.device), moved.flatten()[to_device(places, moved.device)]
                along += torch.vdot(moved.flatten().float(), part.flatten().float()).item()
                length2 += part.square().sum().item()
        return along / math.sqrt(length2) if length2 else 0.0

    def sketch(self, rows: int, width: int, seed: int) -> np.ndarray:
        with self.copies.workplace():
            sums = torch.zeros(rows, 2 * width, device=self.copies.device)
            for index, drift in self._drifts(self.copies.trained()):
                for number, part in enumerate(drift.flatten().float().split(_SLICE)):
                    for row, cells in enumerate(_cells(rows, width, len(part), (seed, index, number))):
                        sums[row].index_add_(0, cells.to(sums.device, torch.int64), part.to(sums.device))
            return to_host(sums[:, :width] - sums[:, width:])

    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        copies = self.copies
        watched = [index for index in copies.trained() if not copies.layout[index].frozen]
        with copies.workplace():
            anchor = np.concatenate([to_host(copies.anchor[index]) for index in watched], None)
            moved = [to_host(values) for _, values in self._drifts(watched)]
        return anchor, np.concatenate(moved, None) if moved else np.zeros_like(anchor)

    def peek(self) -> Update:
        if not self.absence.can_give():
            return self._placed
        payloads = {}
        with self.copies.workplace():
            for index, values in self._drifts(self.copies.shared()):
                if values.any():
                    sent = values.float() if values.is_floating_point() else values
                    payloads[index] = raw(self._on_host(index, sent))
        return Update(payloads)

    def export(self, drift_weight: float = 1.0) -> State:
        """The reference plus that many times the drift."""
        copies, state = self.copies, {}
        own = set(copies.shared()) if self.absence.can_give() else set()
        with copies.workplace():
            for index, segment in enumerate(copies.layout):
                if segment.is_exchanged and not segment.frozen:
                    source = copies.tensors[index] if index in own else copies.anchor[index]
                    values = copies.tensors.widened(index, source, copy=True)
                    if segment.is_trained and drift_weight != 1 and index in own:
                        values += (drift_weight - 1) * copies.drift(index)
                    state[index] = self._on_host(index, values)
        return state

    def _drifts(self, indices: list[int]) -> Iterator[tuple[int, torch.Tensor]]:
        return ((index, self.copies.drift(index)) for index in indices if not self.absence.is_away)

    def _on_host(self, index: int, values: torch.Tensor) -> np.ndarray:
        check_finite(self.copies.layout[index].name, values.sum().item())
        return to_host(values)
