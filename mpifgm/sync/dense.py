"""Synchronising tensor by tensor: exactly, in a few bits a value, or at a low rank.

A site sends its drift, and the coordinator sends back the mean, with outer momentum if that is asked for. Where the
codec is lossy, both sides use error feedback: what one message drops is added to the next. Statistics and counters
always go this way, and exactly, whichever codec the parameters have.

The default codec borrows the low rank, and takes *factors* out of its own residual. What unlike sites agree on is a
small sum of large pulls. The largest values of each pull lie in other places, so sparse messages would not cancel. The
pulls span only a few directions, though, and factors carry those whole. So does the drift of a run's first batches.
"""

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from mpifgm.compression.base import HOST, Array, Backend, require
from mpifgm.compression.dense import DenseCodec, LowRankCodec, Raw, raw
from mpifgm.compression.segments import Layout, Rule, Segment, State, padded
from mpifgm.compression.update import Payload, Rate, SharedStep, Tiled, Update, add_to
from mpifgm.errors import RunError
from mpifgm.protocols.base import Stateful
from mpifgm.sync.base import Contribution, Round
from mpifgm.sync.config import Sync
from mpifgm.tensors.copies import Bucket, Copies
from mpifgm.tensors.devices import OnTheirWay, backend, to_device

# Momentum is not trusted at all below the first cosine between the mean drift and the velocity, and fully above the
# second.
_TRUSTED_COSINES = (0.1, 0.9)


Codec = DenseCodec | LowRankCodec


def codec_for(segment: Segment, sync: Sync) -> Codec:
    if not segment.is_trained:
        return DenseCodec(64 if segment.rule == Rule.COUNTER else 32)
    return LowRankCodec(sync.low_rank, DenseCodec(sync.bits)) if sync.low_rank else DenseCodec(sync.bits)


def factoring(rank: int) -> Sync:
    """How the default codec sends its factors."""
    return Sync(bits=4, low_rank=rank)


def _codec_at_a_site(copies: Copies, index: int, sync: Sync) -> Codec:
    segment, cut = copies.layout[index], copies.shard.cuts.get(index)
    codec = codec_for(segment, sync)
    return codec.for_a_shard(segment.shape, cut.shape) if cut and isinstance(codec, LowRankCodec) else codec


def _is_exact(segment: Segment, sync: Sync) -> bool:
    """A float64 drift is sent as float32, so it is not."""
    is_plain = codec_for(segment, sync) == DenseCodec(32) and segment.anchor_dtype == "float32"
    return is_plain or segment.rule == Rule.COUNTER


def with_feedback(codec: Codec, values: Array, residuals: dict[int, Array], index: int, on: Backend = HOST) -> Payload:
    """Encodes `values` plus the old residual. What the payload leaves out stays in `values`, as the new residual."""
    if index in residuals:
        earlier = residuals.pop(index)
        values[tuple(map(slice, earlier.shape))] += earlier  # The model may have grown since.
    payload, sent = codec.encode(values, on)
    values -= sent
    residuals[index] = values
    return payload


def check_finite(name: str, total: float) -> None:
    if not math.isfinite(total):
        raise RunError(f"{name} is no longer finite. Lower the learning rate, or check the data.")


class DenseSite:
    """It looks after all that the sparse codec does not. Tensors that go exactly cross the bus a bucket at a time."""

    def __init__(self, copies: Copies, sync: Sync, in_background: bool) -> None:
        self._copies, self._sync, self._in_background = copies, sync, in_background
        self._residuals: dict[int, torch.Tensor] = {}

    def encode(self, batches: int, rate: Rate) -> Callable[[], Update]:
        copies = self._copies
        kept = {i for i, each in enumerate(copies.layout) if rate.keeps_statistics and each.is_statistic_or_counter}
        indices = [index for index in self._indices() if index not in kept]
        exact = [index for index in indices if _is_exact(copies.layout[index], self._sync)]
        buckets = copies.buckets(exact)
        arriving = [OnTheirWay([self._take_bucket(bucket)]) for bucket in buckets]
        lossy: Iterable[tuple[int, torch.Tensor]] = self._take_each(sorted(set(indices) - set(exact)))
        if self._in_background:  # The weights will have moved on by the time that these are packed.
            lossy = list(lossy)

        def pack() -> Update:
            payloads = self._exact_payloads(buckets, [each.arrays()[0] for each in arriving])
            payloads |= {index: self._lossy_payload(index, values) for index, values in lossy if values.any()}
            return Update(copies.shard.as_tiles(payloads))

        return pack

    def decode(self, step: Update, sent: Update) -> tuple[Mapping[int, Payload], Collection[int]]:
        moved = {index: payload for index, payload in step.tensors.items() if self._copies.layout[index].is_exchanged}
        return moved, moved.keys()

    def move_anchor(self, delta: Mapping[int, Payload]) -> None:
        copies = self._copies
        # Buffers are many and small. A parameter's step is large enough to cross the bus alone.
        exact = [index for index in sorted(copies.anchor) if not copies.layout[index].is_trained]
        for bucket in copies.buckets(exact) if delta.keys() & exact else ():
            # Minus zero is the one value whose addition changes no bit.
            flat = np.full(bucket.size, -0.0, copies.layout[bucket.parts[0].segment].anchor_dtype)
            for part, start in zip(bucket.parts, bucket.starts, strict=False):
                if part.segment in delta:
                    values = copies.shard.own_part(part.segment, delta[part.segment].values())
                    flat[start : start + part.size] = values[part.rows or ...].ravel()
            torch._foreach_add_(bucket.of(copies.anchor), bucket.views(to_device(flat, bucket.device)))
        for index in delta.keys() - exact:
            values = copies.shard.own_part(index, delta[index].values())
            copies.anchor[index] += to_device(values, copies.anchor[index].device)

    def move_weights(self) -> None:
        self._copies.rebase(self._indices())

    def forget(self) -> None:
        self._residuals = {}

    def state_dict(self) -> dict[str, Any]:
        return {"residuals": self._residuals}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._residuals = self._copies.on_their_devices(state["residuals"])

    def _indices(self) -> list[int]:
        return [i for i in self._copies.shared() if not (self._sync.sparse and self._copies.layout[i].is_trained)]

    def _take_bucket(self, bucket: Bucket) -> torch.Tensor:
        drift = self._copies.drift_of(bucket)
        torch._foreach_copy_(bucket.of(self._copies.reference), bucket.of(self._copies.tensors))
        return drift

    def _take_each(self, indices: list[int]) -> Iterator[tuple[int, torch.Tensor]]:
        for index in indices:
            drift = self._copies.drift(index)
            self._copies.reference[index].copy_(self._copies.tensors[index])
            yield index, drift

    def _exact_payloads(self, buckets: list[Bucket], flats: list[np.ndarray]) -> dict[int, Payload]:
        pieces: dict[int, dict[int, np.ndarray]] = {}
        for bucket, flat in zip(buckets, flats, strict=True):
            for part, start in zip(bucket.parts, bucket.starts, strict=False):
                pieces.setdefault(part.segment, {})[part.position] = flat[start : start + part.size]
        payloads: dict[int, Payload] = {}
        for index in sorted(pieces):
            segment, own = self._copies.layout[index], [piece for _, piece in sorted(pieces[index].items())]
            values = own[0] if len(own) == 1 else np.concatenate(own)
            if values.any():
                with np.errstate(all="ignore"):
                    check_finite(segment.name, values.sum())
                payloads[index] = raw(values.reshape(segment.shape))
        return payloads

    def _lossy_payload(self, index: int, values: torch.Tensor) -> Payload:
        segment, codec = self._copies.layout[index], _codec_at_a_site(self._copies, index, self._sync)
        check_finite(segment.name, values.sum().item())
        payload = with_feedback(codec, values, self._residuals, index, backend(values.device))
        if self._sync.residual_bits == 16 and segment.is_trained:
            self._residuals[index] = values.bfloat16()
        return payload


class DenseMerge(Stateful):
    """The *balance* is the weighted sum of the drifts that the round has collected so far."""

    saved = ("balance", "velocity", "residuals")

    def __init__(self, sync: Sync) -> None:
        self.sync = sync
        self.balance: State = {}
        self.velocity: State = {}
        self.residuals: State = {}

    def add(self, contribution: Contribution, layout: Layout) -> None:
        for index, payload in contribution.update.tensors.items():
            segment = layout[index]
            require(len(payload.shape) == len(segment.shape), f"it does not fit {segment.name}")
            require(all(map(operator.le, payload.shape, segment.shape)), f"it is larger than {segment.name}")
            values = padded(payload.values(), segment.shape)  # The model may have grown since.
            if contribution.weight != 1 and segment.rule != Rule.COUNTER:
                values = values * np.float32(contribution.weight)
            if index not in self.balance:
                self.balance[index] = values.astype(segment.anchor_dtype)
            elif segment.rule == Rule.COUNTER:
                np.maximum(self.balance[index], values, out=self.balance[index])
            else:
                self.balance[index] += values

    def finish(self, round: Round) -> SharedStep:
        trust, payloads = self._trust(), {}
        for index in [index for index in self.residuals if _is_exact(round.layout[index], self.sync)]:
            # An earlier start had a lossy codec, and this is what it has yet to send.
            self.balance[index] = self.balance.get(index, 0) + round.total_weight * self.residuals.pop(index)
        for index in sorted(self.balance):
            segment = round.layout[index]
            if not segment.is_exchanged:  # It was, under the config of an earlier start.
                del self.balance[index]
                continue
            change = self.take_mean(index, segment, round.total_weight)
            if segment.is_trained and not round.final:
                self._accelerate(index, change, trust)
            if _is_exact(segment, self.sync):
                payload: Payload = raw(change)
            else:
                payload = with_feedback(codec_for(segment, self.sync), change, self.residuals, index)
            if round.anchor and index in round.anchor:
                add_to(round.anchor[index], payload)
            payloads[index] = payload
        return SharedStep(Update(payloads))

    def fade(self, share: float) -> None:
        """Of what it has held back, that share stays. None does once a round has brought nothing."""
        self.residuals = self.residuals if self.balance else {}
        for index in self.residuals.keys() & self.balance:
            self.residuals[index] *= share

    def take_mean(self, index: int, segment: Segment, total_weight: float) -> np.ndarray:
        total = self.balance.pop(index)
        if segment.rule != Rule.COUNTER:
            total /= total_weight
        return total

    def reshape(self, layout: Layout) -> None:
        """The model has grown. Whatever was collected counts as zero in the new places."""
        for state in (self.balance, self.velocity):
            state.update({index: padded(values, layout[index].shape) for index, values in state.items()})

    def _trust(self) -> float:
        """The share of the momentum to take.

        Sites turn away from the velocity when the learning rate is near its limit, when steps come late, and when
        there is nothing left to learn. Momentum does harm then.
        """
        if not self.sync.cautious:
            return 1.0
        along = new = old = 0.0
        for index in sorted(self.balance.keys() & self.velocity):
            drift, velocity = self.balance[index], self.velocity[index]
            along += float(np.vdot(drift, velocity))
            new += float(np.vdot(drift, drift))
            old += float(np.vdot(velocity, velocity))
        return float(np.interp(along / math.sqrt(new * old), _TRUSTED_COSINES, (0, 1))) if new * old else 0.0

    def _accelerate(self, index: int, change: np.ndarray, trust: float) -> None:
        """Adds Nesterov's momentum, in place."""
        if self.sync.momentum:
            if index not in self.velocity:
                self.velocity[index] = np.zeros_like(change)
            velocity = self.velocity[index]
            velocity *= self.sync.momentum
            velocity += change
            change += trust * self.sync.momentum * velocity
        change *= self.sync.outer_lr


def is_factored(segment: Segment, rate: Rate) -> bool:
    """Unlike sites touch different rows of an embedding table, which suits a sparse message. So does a flush."""
    return bool(rate.rank) and segment.is_trained and not (segment.embedding if rate.sites else rate.flush)


def _is_raw(payload: Payload) -> bool:
    return all(_is_raw(tile) for _, tile in payload.tiles) if isinstance(payload, Tiled) else isinstance(payload, Raw)


def factors_of(update: Update, layout: Layout) -> dict[int, Payload]:
    return {i: payload for i, payload in update.tensors.items() if layout[i].is_trained and not _is_raw(payload)}


def take_factors(copies: Copies, rounding: dict[int, torch.Tensor], rate: Rate) -> dict[int, Payload]:
    """Takes low-rank factors out of each residual. It waits for the device."""
    payloads = {}
    for index in copies.trained():
        segment, codec = copies.layout[index], _codec_at_a_site(copies, index, factoring(rate.rank))
        if not (is_factored(segment, rate) and segment.size):
            continue
        reference = copies.tensors.widened(index, copies.reference[index], copy=True)
        if index in rounding:
            reference += rounding[index]
        residual = reference - copies.anchor[index]
        check_finite(segment.name, residual.sum().item())
        if not residual.any():
            continue
        payloads[index], sent = codec.encode(residual, backend(residual.device))
        copies.reference[index].copy_(reference.sub_(sent))
        copies.tensors[index].copy_(reference)
        if index in rounding:
            rounding[index].copy_(reference.sub_(copies.reference[index]))
    return copies.shard.as_tiles(payloads)


class Products:
    """A step's factors, multiplied out. The last is kept, as a large tensor lies in several buckets."""

    def __init__(self, copies: Copies, factors: Mapping[int, Payload]) -> None:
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
