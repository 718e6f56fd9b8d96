"""Both sides of a round in which the sites send each matrix as two factors of low rank.

What unlike sites agree on is a small sum of large pulls. The largest values of each pull lie in other places, so sparse
messages would not cancel. The pulls span only a few directions, though, and low-rank factors carry those whole. So does
the drift of a run's first batches, of which a small sparse message would carry little.
"""

import functools
from typing import ClassVar

import numpy as np
import torch

from mpifgm.compression.dense import DenseCodec, Raw
from mpifgm.compression.low_rank import LowRankCodec
from mpifgm.compression.segments import Layout, Segment, State, padded
from mpifgm.compression.update import Payload, Rate, Tiled, Update, add_to
from mpifgm.protocols.base import Stateful
from mpifgm.sync.base import Round
from mpifgm.sync.dense import check_finite, with_feedback
from mpifgm.tensors.buckets import Bucket
from mpifgm.tensors.copies import Copies
from mpifgm.tensors.devices import backend, to_device


def _codec(rank: int) -> LowRankCodec:
    return LowRankCodec(rank, DenseCodec(4))


def is_factored(segment: Segment, rate: Rate) -> bool:
    """Unlike sites touch different rows of an embedding table, which suits a sparse message. So does a flush."""
    return bool(rate.rank) and segment.is_trained and not (segment.embedding if rate.sites else rate.flush)


def is_exact(payload: Payload) -> bool:
    return all(is_exact(tile) for _, tile in payload.tiles) if isinstance(payload, Tiled) else isinstance(payload, Raw)


def part_of(update: Update, layout: Layout) -> dict[int, Payload]:
    return {i: payload for i, payload in update.tensors.items() if layout[i].is_trained and not is_exact(payload)}


def take_factors(copies: Copies, rounding: dict[int, torch.Tensor], rate: Rate) -> dict[int, Payload]:
    """Takes low-rank factors out of each residual. It waits for the device."""
    payloads = {}
    for index in copies.trained():
        segment, codec = copies.layout[index], _codec(rate.rank)
        if not (is_factored(segment, rate) and segment.size):
            continue
        reference = copies.tensors.widened(index, copies.reference[index], copy=True)
        if index in rounding:
            reference += rounding[index]
        residual = reference - copies.anchor[index]
        check_finite(segment.name, residual.sum().item())
        if not residual.any():
            continue
        if cut := copies.shard.cuts.get(index):
            codec = codec.for_a_shard(segment.shape, cut.shape)
        payloads[index], sent = codec.encode(residual, backend(residual.device))
        copies.reference[index].copy_(reference.sub_(sent))
        copies.tensors[index].copy_(reference)
        if index in rounding:
            rounding[index].copy_(reference.sub_(copies.reference[index]))
    return copies.shard.as_tiles(payloads)


class Products:
    """A step's factors, multiplied out. The last is kept, as a large tensor lies in several buckets."""

    def __init__(self, copies: Copies, factors: dict[int, Payload]) -> None:
        self._factors = factors
        self._of = functools.lru_cache(1)(lambda index: copies.shard.own_part(index, factors[index].values()))

    def added_to(self, change: torch.Tensor | None, bucket: Bucket) -> torch.Tensor | None:
        if not self._factors:
            return change
        change = bucket.scratch().zero_() if change is None else change
        for part, view in zip(bucket.parts, bucket.views(change), strict=True):
            if part.segment in self._factors:
                view += to_device(self._of(part.segment)[part.rows or ...], bucket.device)
        return change


class LowRankMerge(Stateful):
    saved: ClassVar[tuple[str, ...]] = ("unsent",)

    def __init__(self) -> None:
        self.unsent: State = {}

    def step(
        self, updates: list[Update], weights: list[float], round: Round, rank: int, fading: float
    ) -> dict[int, Payload]:
        """Moves the anchor by the weighted sum, at that rank."""
        parts, payloads = [part_of(update, round.layout) for update in updates], {}
        if not any(parts):
            self.unsent = {}
        for index in sorted(set().union(*parts)):
            shape, pairs = round.layout[index].shape, zip(parts, weights, strict=True)
            total = sum(weight * padded(part[index].values(), shape) for part, weight in pairs if index in part)
            if index in self.unsent:
                self.unsent[index] *= fading
            payloads[index] = with_feedback(_codec(rank), np.asarray(total, np.float32), self.unsent, index)
            if round.anchor and index in round.anchor:
                add_to(round.anchor[index], payloads[index])
        return payloads
