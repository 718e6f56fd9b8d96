"""A model's tensors in a few flat buckets, so that a device is called once a bucket and not once a tensor."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from mpifgm.compression.segments import Segment, offsets
from mpifgm.compression.sparse import Entries
from mpifgm.tensors.devices import is_accelerator
from mpifgm.tensors.module import Inputs, Tensors

_SMALLEST, _LARGEST = 1 << 20, 1 << 25
# Scratch space is a few buckets. A GPU is charged by the call, so it gets fewer and larger ones.
_BUCKETS_ON_A_CPU, _BUCKETS_ON_AN_ACCELERATOR = 24, 7


class Part(NamedTuple):
    """A tensor, or some rows of a large one."""

    segment: int
    rows: slice | None
    shape: tuple[int, ...]
    position: int  # of its first value, when all segments are laid end to end
    inputs: Inputs

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole[self.rows] if self.rows else whole


class Bucket:
    def __init__(self, parts: list[Part], device: torch.device, like: Segment) -> None:
        self.parts, self.device, self.dtype = parts, device, getattr(torch, like.anchor_dtype)
        self.is_narrow = like.dtype != like.anchor_dtype
        self.sizes = [part.size for part in parts]
        self.starts = np.cumsum([0, *self.sizes])
        self.size = int(self.starts[-1])
        self.stacks = [list(alike) for _, alike in itertools.groupby(parts, lambda part: (part.inputs, part.shape))]

    def of(self, tensor: Callable[[int], torch.Tensor]) -> list[torch.Tensor]:
        """Its parts of the tensors that `tensor` gives by segment."""
        return [part.of(tensor(part.segment)) for part in self.parts]

    def scratch(self) -> torch.Tensor:
        return torch.empty(self.size, dtype=self.dtype, device=self.device)

    def gathered(self, tensor: Callable[[int], torch.Tensor]) -> torch.Tensor:
        """A copy of those parts, end to end and in the anchor's type."""
        torch._foreach_copy_(self.views(flat := self.scratch()), self.of(tensor))
        return flat

    def views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        return [piece.view(part.shape) for piece, part in zip(flat.split(self.sizes), self.parts, strict=True)]

    def stacked(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """For each stack of like parts, a view with a row for each part."""
        pieces = flat.split([len(stack) * stack[0].size for stack in self.stacks])
        return [piece.view(len(stack), -1) for piece, stack in zip(pieces, self.stacks, strict=True)]

    def take(self, entries: Entries) -> Entries:
        """Those `entries` of the whole model that fall in this bucket, by their places in it."""
        found = (entries.within(part.position, part.position + part.size) for part in self.parts)
        return Entries.joined(
            Entries(own.positions + start, own.values) for own, start in zip(found, self.starts, strict=False)
        )


def plan(tensors: Tensors, devices: dict[int, torch.device]) -> list[Bucket]:
    """Buckets for the segments in `devices`."""
    layout, starts = tensors.layout, offsets(tensors.layout)
    kinds: dict[tuple[torch.device, str], list[int]] = {}
    for index, device in devices.items():
        if layout[index].size:
            kinds.setdefault((device, layout[index].dtype), []).append(index)
    buckets = []
    for (device, _), indices in kinds.items():
        wanted = _BUCKETS_ON_AN_ACCELERATOR if is_accelerator(device) else _BUCKETS_ON_A_CPU
        limit = min(_LARGEST, max(_SMALLEST, sum(layout[index].size for index in indices) // wanted + 1))
        parts = [
            part
            for index in indices
            for part in _split(Part(index, None, layout[index].shape, int(starts[index]), tensors.inputs(index)), limit)
        ]
        parts.sort(key=lambda part: (part.inputs.value, part.shape))
        numbers = (np.cumsum([part.size for part in parts]) - 1) // limit
        for _, members in itertools.groupby(zip(numbers, parts, strict=True), lambda pair: pair[0]):
            buckets.append(Bucket([part for _, part in members], device, layout[indices[0]]))
    return buckets


def _split(whole: Part, limit: int) -> list[Part]:
    if whole.size <= limit:
        return [whole]
    count, row = whole.shape[0], whole.size // whole.shape[0]
    rows = math.ceil(count / math.ceil(whole.size / limit))
    rows += -rows % 16 if rows > 16 else 0  # suits `largest`
    return [
        whole._replace(
            rows=slice(first, first + rows),
            shape=(min(rows, count - first), *whole.shape[1:]),
            position=whole.position + first * row,
        )
        for first in range(0, count, rows)
    ]
