"""Synchronising by the largest values only.

A site adds each drift to a *residual*, which fades a little in every round, and sends the signs of the residual's
largest values. The residual takes no memory of its own. The site trains from the anchor plus `LOOKAHEAD` times the
residual, so that it does not learn again what it has yet to send, and the reference minus the anchor gives the
residual back.

The coordinator moves each value by the mean of the sites that sent it. With few sites it *relays* their messages,
and each site works that mean out for itself. With more it sends the largest values of the mean, and keeps the rest.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from mpifgm.compression import sparse
from mpifgm.compression.base import HOST, Form
from mpifgm.compression.segments import Layout, offsets
from mpifgm.compression.sparse import NO_ENTRIES, Entries, Relayed, Sparse, values_sent
from mpifgm.compression.update import SharedStep, Update, typed_sparse
from mpifgm.errors import NOT_FINITE, RunError
from mpifgm.protocols.base import Stateful
from mpifgm.sync.base import Contribution, Round, weights_of
from mpifgm.sync.config import SPARSE_ROUND, Sync
from mpifgm.sync.rate import density_after
from mpifgm.sync.whitening import whiten
from mpifgm.tensors.buckets import Bucket
from mpifgm.tensors.copies import Copies
from mpifgm.tensors.devices import OnTheirWay, backend, largest, to_device
from mpifgm.tensors.module import Inputs

FADING = 0.95  # The residual keeps this share over SPARSE_ROUND batches.
LOOKAHEAD = 0.7
WHITENED_GAIN = 1.5
_MOST_MISSED = 16  # After this many steps, an absent site's residual is stale and is dropped.
_UNSENT_MESSAGES = 32  # The coordinator keeps this many messages' worth of what it has not sent.
_FULL_WEIGHT_SITES = 4  # Payloads seldom overlap, so more of them than this would add up to too long a step.


class SparseDelta(NamedTuple):
    """The weights have this site's own entries already, so they move by `others`."""

    entries: Entries
    others: Entries


class SparseSite:
    def __init__(self, copies: Copies, sync: Sync) -> None:
        self._copies, self._sync = copies, sync
        self._missed: list[Entries] = []
        # A 16-bit reference would round the residual away, so what it loses is kept here.
        self._rounding: dict[int, torch.Tensor] = {}

    def encode(self, batches: int, bit_rate: float) -> Callable[[], Update]:
        if not batches:
            return Update
        buckets, whole = self._buckets(), self._copies.shard.whole_layout
        size = sum(whole[index].size for index in self._copies.trained())
        density = self._sync.density or density_after(bit_rate, batches, size)
        # These are made first. Among the buckets' scratch space, they would keep a host's heap from using that again.
        outputs = [_room_for(bucket, density) for bucket in buckets]
        for bucket, output in zip(buckets, outputs, strict=True):
            self._choose(bucket, density, FADING ** (batches / SPARSE_ROUND), output)
        arriving = OnTheirWay([tensor for output in outputs for tensor in output])
        return lambda: self._pack(buckets, density, arriving.arrays())

    def decode(self, step: Update, sent: Update) -> tuple[SparseDelta, Collection[int]]:
        inward = self._copies.shard.inward
        own = sent.entries(kept=inward)
        entries = step.entries(own, inward)
        positions, values = Entries.combined([entries, own.scaled(-1)])
        others = Entries(positions[values != 0], values[values != 0])
        return SparseDelta(entries, others), entries.segments(offsets(self._copies.layout))

    def move_anchor(self, delta: SparseDelta) -> None:
        for bucket in self._buckets():
            if (change := _spread(bucket, delta.entries)) is not None:
                torch._foreach_add_(bucket.of(self._copies.anchor.__getitem__), bucket.views(change))
        self._missed = [*self._missed[:_MOST_MISSED], delta.others]

    def move_weights(self) -> None:
        copies, missed, self._missed = self._copies, self._missed, []
        if len(missed) > _MOST_MISSED:
            copies.rebase(copies.trained())
            self.forget()
            return
        others = Entries.combined(missed)
        for bucket in self._buckets():
            if (change := _spread(bucket, others)) is None:
                continue
            weights, reference = bucket.of(copies.tensors.__getitem__), bucket.of(copies.reference.__getitem__)
            if bucket.is_narrow:
                drift = copies.drift_of(bucket)
                self._set_reference(bucket, change.add_(self._exact_reference(bucket)))
                torch._foreach_copy_(weights, bucket.views(drift.add_(bucket.gathered(copies.reference.__getitem__))))
            else:
                torch._foreach_add_(weights, bucket.views(change))
                torch._foreach_add_(reference, bucket.views(change))

    def forget(self) -> None:
        self._rounding = {}

    def state_dict(self) -> dict[str, Any]:
        return {"rounding": self._rounding}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rounding = self._copies.on_their_devices(state["rounding"])

    def _buckets(self) -> list[Bucket]:
        return self._copies.buckets(self._copies.trained())

    def _choose(self, bucket: Bucket, density: float, fading: float, output: list[torch.Tensor]) -> None:
        """Adds the drift to the residual, and takes the largest values out of that."""
        copies = self._copies
        weights, reference, anchor = (
            bucket.of(c.__getitem__) for c in (copies.tensors, copies.reference, copies.anchor)
        )
        residual = bucket.gathered(copies.tensors.__getitem__)
        parts, stacks = bucket.views(residual), list(zip(bucket.stacks, bucket.stacked(residual), strict=True))
        torch._foreach_sub_(parts, reference)
        for (part, *_), rows in stacks:
            if part.inputs is not Inputs.NONE:
                matrices = rows.unflatten(1, (part.shape[0], -1))
                whiten(matrices if part.inputs is Inputs.COLUMNS else matrices.mT, WHITENED_GAIN)
        if bucket.is_narrow:
            reference = bucket.views(exact := self._exact_reference(bucket))
        torch._foreach_sub_(reference, anchor)
        torch._foreach_add_(parts, reference, alpha=fading / LOOKAHEAD)
        chosen = []
        for (part, *_), rows in stacks:  # Each tensor has its own share, or those that move least would never be sent.
            places = largest(rows.abs(), values_sent(part.shape, density))
            sent = sparse.signed(rows.gather(1, places), backend(bucket.device))
            # What is sent counts in full from now, so a step that comes late brings only the other sites' part.
            rows.scatter_add_(1, places, sent * (1 / LOOKAHEAD - 1))
            chosen.append((places.flatten(), sent.flatten()))
        torch._foreach_copy_(reference, anchor)
        torch._foreach_add_(reference, parts, alpha=LOOKAHEAD)
        torch._foreach_copy_(weights, reference)
        if bucket.is_narrow:
            self._set_reference(bucket, exact)
        for field, room in zip(zip(*chosen, strict=True), output, strict=True):
            torch.cat(field, out=room)

    def _pack(self, buckets: list[Bucket], density: float, arrays: list[np.ndarray]) -> Update:
        parts, shard = [part for bucket in buckets for part in bucket.parts], self._copies.shard
        places, values = Entries.joined(map(Entries, arrays[::2], arrays[1::2]))
        if not np.isfinite(values).all():
            raise RunError(NOT_FINITE)
        places += np.repeat([part.position for part in parts], [values_sent(part.shape, density) for part in parts])
        order = np.argsort(places)
        payload = sparse.pack(
            (int(offsets(shard.whole_layout)[-1]),), shard.outward(Entries(places[order], values[order]))
        )
        return Update(sparse=payload) if payload.blocks else Update()

    def _exact_reference(self, bucket: Bucket) -> torch.Tensor:
        for index in {part.segment for part in bucket.parts} - self._rounding.keys():
            self._rounding[index] = torch.zeros_like(self._copies.reference[index], dtype=torch.bfloat16)
        return bucket.gathered(self._copies.reference.__getitem__).add_(bucket.gathered(self._rounding.__getitem__))

    def _set_reference(self, bucket: Bucket, exact: torch.Tensor) -> None:
        """Uses `exact` up."""
        reference, parts = bucket.of(self._copies.reference.__getitem__), bucket.views(exact)
        torch._foreach_copy_(reference, parts)
        torch._foreach_sub_(parts, reference)
        torch._foreach_copy_(bucket.of(self._rounding.__getitem__), parts)


def _room_for(bucket: Bucket, density: float) -> list[torch.Tensor]:
    count = sum(values_sent(part.shape, density) for part in bucket.parts)
    return [torch.empty(count, dtype=dtype, device=bucket.device) for dtype in (torch.int64, bucket.dtype)]


def _spread(bucket: Bucket, entries: Entries) -> torch.Tensor | None:
    """The bucket's share of `entries` as a dense vector, if it has any."""
    places, values = bucket.take(entries)
    if not len(places):
        return None
    change = bucket.scratch().fill_(-0.0)  # Minus zero is the one value whose addition changes no bit.
    both = to_device(np.stack([places.astype(np.int32), values.view(np.int32)]), bucket.device)
    change[both[0]] = both[1].view(torch.float32).to(bucket.dtype)
    return change


class SparseMerge(Stateful):
    """Its cost follows the payloads, and not the model."""

    saved: ClassVar[tuple[str, ...]] = ("heard", "unsent")

    def __init__(self, sync: Sync) -> None:
        self._sync = sync
        self.heard: Sequence[Sequence[Any]] = ()  # These are contributions, which a checkpoint gives back as tuples.
        self.unsent: Sequence[np.ndarray] = NO_ENTRIES

    def add(self, contribution: Contribution, layout: Layout) -> None:
        if contribution.update.sparse is not None:
            self.heard = (*self.heard, contribution._replace(update=Update(sparse=contribution.update.sparse)))

    def finish(self, round: Round) -> SharedStep:
        heard, self.heard = [Contribution(Update(*update), *rest) for update, *rest in self.heard], ()
        if not heard:
            return SharedStep(Update())
        relayed = typed_sparse((Form.RELAYED, [each.update.sparse for each in heard], weights_of(heard)))
        assert isinstance(relayed, Relayed)
        starts = offsets(round.layout)
        payload = relayed if self._sync.relays(round.sites) else self._largest_of(relayed, starts)
        if round.anchor is not None:
            entries = payload.entries()
            for index in entries.segments(starts):
                entries.within(starts[index], starts[index + 1]).add_to(round.anchor[index])
        if isinstance(payload, Sparse):
            return SharedStep(Update(sparse=payload))
        # A late site has forgotten what it sent, so it is sent that too.
        own_parts = {each.site: number for number, each in enumerate(heard) if not each.late}
        return SharedStep(Update(sparse=relayed.coded()), own_parts)

    def forget_round(self) -> None:
        self.heard = ()

    def _largest_of(self, relayed: Relayed, starts: np.ndarray) -> Sparse:
        """As many of each tensor's values as one site sent. The next largest wait for later rounds."""
        parts = relayed.decoded_parts()
        counts = np.max([np.diff(np.searchsorted(part.positions, starts)) for part in parts], 0)
        scale = min(1.0, math.sqrt(_FULL_WEIGHT_SITES / len(parts)))
        sent, unsent = [], []
        for start, stop, count in zip(starts[:-1][counts > 0], starts[1:][counts > 0], counts[counts > 0], strict=True):
            mean = Entries.averaged([part.within(start, stop) for part in parts], relayed.weights)
            earlier = Entries(*self.unsent).within(start, stop)
            places, values = Entries.combined([mean.scaled(scale), earlier.scaled(FADING)])
            chosen = HOST.largest(np.abs(values), count)
            sent.append(Entries(start + places[chosen], sparse.signed(values[chosen])))
            values[chosen] -= sent[-1].values
            kept = np.zeros(len(values), bool)
            kept[HOST.largest(np.abs(values), min(len(values), _UNSENT_MESSAGES * count))] = True
            unsent.append(Entries(start + places[kept], values[kept]))
        self.unsent = Entries.joined(unsent)
        return sparse.pack((int(starts[-1]),), Entries.joined(sent))
