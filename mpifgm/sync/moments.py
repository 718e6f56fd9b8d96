"""Letting the sites' optimisers agree on the size of a step.

Adam divides each gradient by the root of that site's own second moment. Where sites have unlike data, each divides by
something else, and the mean of their steps no longer goes down the mean loss. So sites that keep close share the
mean of the second moment over each row and each column of a tensor. A site then multiplies its drift by the root of
its own moment over the shared one, value by value, which gives about the drift that the shared moment would have given.
The optimiser itself is only read.
"""

import math
import re
import zlib
from collections.abc import Collection, Sequence

import numpy as np
import torch

from mpifgm.compression.dense import inflate
from mpifgm.compression.segments import Layout
from mpifgm.compression.update import SecondMoments
from mpifgm.tensors.copies import Bucket, Copies, Part
from mpifgm.tensors.devices import to_device
from mpifgm.tensors.module import local, optimised_by

_STATE_KEYS = ("exp_avg_sq", "square_avg", "sum")  # These are Adam's, RMSprop's and Adagrad's names for it.
_NORMALISING = re.compile("adam|adafactor|muon|lion|dion|scion", re.IGNORECASE)
_TINY = 2.0**-100
_STEPS_AN_OCTAVE = 2


def coded(values: np.ndarray, sites: int = 1) -> SecondMoments:
    codes = np.rint(_STEPS_AN_OCTAVE * np.log2(np.nan_to_num(values) / _TINY + 1)).clip(0, 255).astype(np.uint8)
    return SecondMoments(sites, len(codes), zlib.compress(np.diff(codes, prepend=np.uint8(0)).data, 9, -15))


def decoded(moments: SecondMoments, size: int) -> np.ndarray:
    """The model may have grown since, or be about to."""
    codes = np.frombuffer(inflate(moments.data, moments.size, -15), np.uint8).cumsum(dtype=np.uint8)[:size]
    return _TINY * np.exp2(np.pad(codes, (0, size - len(codes))) / _STEPS_AN_OCTAVE)


def starts_in(layout: Layout) -> np.ndarray:
    return np.cumsum([0, *(sum(_sides(segment.shape)) if segment.is_trained else 0 for segment in layout)])


def summed(parts: Sequence[SecondMoments], weights: Sequence[float], sites: int) -> SecondMoments:
    size = max(part.size for part in parts)
    values = sum(weight * decoded(part, size) for part, weight in zip(parts, weights, strict=True))
    return coded(np.asarray(values), sites)


def _sides(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:1]), math.prod(shape[1:])


class SiteMoments:
    def __init__(self, copies: Copies) -> None:
        self._copies = copies
        self.agreed: tuple[SecondMoments, SecondMoments] | None = None  # Its own, and the shared ones of that round.
        self._prepared: dict[tuple[int, ...], list[torch.Tensor]] = {}

    def agree(self, own: SecondMoments, shared: SecondMoments) -> None:
        self.agreed, self._prepared = (own, shared), {}

    def found(self) -> dict[int, torch.Tensor]:
        """The second moment of each tensor that has one."""
        tensors, cuts, found = self._copies.tensors, self._copies.shard.cuts, {}
        for index in self._copies.trained():
            held = tensors.held(index)
            states = (getattr(optimizer, "state", {}).get(held, {}) for optimizer in tensors.optimizers)
            moment = next((state[key] for state in states for key in _STATE_KEYS if key in state), None)
            if isinstance(moment, torch.Tensor) and moment.is_floating_point() and not moment.is_sparse:
                is_like = (local(moment).shape, moment.device) == (tensors[index].shape, tensors[index].device)
                if is_like and not (index in cuts and cuts[index].side):
                    found[index] = local(moment)
        return found

    def count_normalised(self, found: Collection[int]) -> int:
        """The values whose step is as long whatever the gradient's size. Some such optimisers keep no second moment."""
        tensors = self._copies.tensors
        theirs = optimised_by(*(each for each in tensors.optimizers if _NORMALISING.search(type(each).__name__)))
        return sum(tensors[i].numel() for i in self._copies.trained() if i in found or id(tensors.held(i)) in theirs)

    def rescale(self, bucket: Bucket, drift: torch.Tensor, found: dict[int, torch.Tensor]) -> torch.Tensor:
        """Changes `drift` in place. Returns the bucket's own means, for `packed`."""
        flat = bucket.scratch().zero_()
        pairs = zip(bucket.views(flat), bucket.parts, strict=True)
        if own := [(view, part) for view, part in pairs if part.segment in found]:
            torch._foreach_copy_([view for view, _ in own], [part.of(found[part.segment]) for _, part in own])
        flat += _TINY
        means, shared = [], iter(self._shared_in(bucket) if self.agreed else ())
        for stack, moments, drifts in zip(bucket.stacks, bucket.stacked(flat), bucket.stacked(drift), strict=True):
            shape = len(stack), *_sides(stack[0].shape)
            rows, columns = (moments.view(shape).mean(side, keepdim=True) for side in (2, 1))
            means += [rows.flatten(), columns.flatten()]
            if self.agreed:
                ratios = moments.view(shape).div_(rows.mean(1, keepdim=True))
                ratios.div_(next(shared).view(rows.shape)).div_(next(shared).view(columns.shape))
                # No site's moment can be more than all of the sum.
                drifts.view(shape).mul_(ratios.clamp_(max=self.agreed[1].sites).sqrt_())
        return torch.cat(means)

    def packed(self, buckets: list[Bucket], means: list[np.ndarray]) -> SecondMoments:
        starts = starts_in(self._copies.shard.whole_layout)
        values = np.zeros(starts[-1])
        for bucket, flat in zip(buckets, means, strict=True):
            at = 0
            for stack in bucket.stacks:
                count, (height, width) = len(stack), _sides(stack[0].shape)
                rows, columns = np.split(flat[at : (at := at + count * (height + width))], [count * height])
                for part, row, column in zip(stack, rows.reshape(count, -1), columns.reshape(count, -1), strict=True):
                    if place := self._place_of(part, starts):
                        values[place[0]] = row
                        values[place[1]] += column * place[2]
        return coded(values)

    def _shared_in(self, bucket: Bucket) -> list[torch.Tensor]:
        """For each stack, what the rows and then the columns are divided by, once their own level is taken out."""
        if (key := tuple(part.position for part in bucket.parts)) not in self._prepared:
            assert self.agreed
            starts = starts_in(self._copies.shard.whole_layout)
            own, shared = (decoded(moments, starts[-1]) for moments in self.agreed)
            pieces = []
            for stack in bucket.stacks:
                rows, columns = (np.ones((len(stack), side)) for side in _sides(stack[0].shape))
                for number, part in enumerate(stack):
                    if place := self._place_of(part, starts):
                        rows[number] = shared[place[0]] / own[place[0]].mean()
                        columns[number] = shared[place[1]] / shared[place[1]].mean()
                pieces += [rows.ravel(), columns.ravel()]
            flat = to_device(np.concatenate(pieces).clip(1e-36, 1e36).astype(np.float32), bucket.device)
            self._prepared[key] = list(flat.split([len(piece) for piece in pieces]))
        return self._prepared[key]

    def _place_of(self, part: Part, starts: np.ndarray) -> tuple[slice, slice, float] | None:
        """Where its rows and its columns are, and its share of its tensor's rows."""
        cut = self._copies.shard.cuts.get(part.segment)
        if cut and cut.side:
            return None
        height = _sides(cut.shape if cut else self._copies.layout[part.segment].shape)[0]
        start, own_height = starts[part.segment], _sides(part.shape)[0]
        first = start + (cut.start if cut else 0) + (part.rows.start if part.rows else 0)
        return slice(first, first + own_height), slice(start + height, starts[part.segment + 1]), own_height / height
