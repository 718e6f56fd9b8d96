"""Synchronising by the largest values only.

A site adds each drift to a *residual*, which fades a little in every round, and sends the signs of the residual's
largest values. The residual takes no memory of its own. The site trains from the anchor plus `LOOKAHEAD` times the
residual, so that it does not learn again what it has yet to send, and the reference minus the anchor gives the
residual back.

The step is the sum of the sites' messages, scaled as `outer_step.py` says. With few sites the coordinator *relays*
the messages, and each site works the step out for itself. With more it sends the largest values of the step, and keeps
the rest.
"""

import math
from collections.abc import Callable, Collection
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from mpifgm import serial
from mpifgm.compression import sparse, workers
from mpifgm.compression.base import HOST, Form
from mpifgm.compression.segments import Layout, offsets
from mpifgm.compression.sparse import NO_ENTRIES, Entries, Relayed, Sparse
from mpifgm.compression.update import Gauges, SecondMoments, SharedStep, Update
from mpifgm.errors import NOT_FINITE, RunError
from mpifgm.protocols.base import Rate, Stateful
from mpifgm.sync import outer_step
from mpifgm.sync.base import Contribution, Round
from mpifgm.sync.config import SPARSE_ROUND, Sync
from mpifgm.sync.heterogeneity import Departures
from mpifgm.sync.moments import SiteMoments, summed
from mpifgm.sync.rate import DOWN_MESSAGES, Allotment
from mpifgm.sync.steering import FLUSH_BITS, Observation, Steering
from mpifgm.sync.whitening import whiten
from mpifgm.tensors.buckets import Bucket, Part
from mpifgm.tensors.copies import Copies
from mpifgm.tensors.devices import OnTheirWay, backend, largest, to_device
from mpifgm.tensors.module import Inputs

FADING = 0.95  # The residual keeps this share over SPARSE_ROUND batches.
LOOKAHEAD = 0.7
_MOST_MISSED = 16  # After this many steps, an absent site's residual is stale and is dropped.
_UNSENT_MESSAGES = 32  # The coordinator keeps this many messages' worth of what it has not sent.


class SparseDelta(NamedTuple):
    """The weights have this site's own entries already, so they move by `others`."""

    entries: Entries
    others: Entries
    moments: tuple[SecondMoments, SecondMoments] | None
    is_whole: bool  # The step has exact values of trained tensors, which take the place of all that was held back.


class SparseSite:
    def __init__(self, copies: Copies, sync: Sync) -> None:
        self._copies, self._sync = copies, sync
        self._missed: list[Entries] = []
        self._is_stale = False
        # A 16-bit reference would round the residual away, so what it loses is kept here.
        self._rounding: dict[int, torch.Tensor] = {}
        self._moments = SiteMoments(copies)
        self._own_weight = 1.0  # The weights have this much of the last message already.

    def encode(self, batches: int, rate: Rate) -> Callable[[], Update]:
        if not (batches or rate.flush):
            return Update
        buckets, counts = self._buckets(), self._counts(batches, rate)
        found = self._moments.found()
        self._own_weight = rate.own_weight
        # These are made first. Among the buckets' scratch space, they would keep a host's heap from using that again.
        outputs = [_room_for(bucket, counts) for bucket in buckets]
        means, lengths = [], list[torch.Tensor]()
        for bucket, output in zip(buckets, outputs, strict=True):
            drift = self._copies.drift_of(bucket)
            if found and (rate.shares_moments or self._moments.agreed):
                means.append(self._moments.rescale(bucket, drift, found))
            if rate.whitens:
                _whiten(bucket, drift)
            lengths += self._choose(bucket, drift, counts, FADING ** (batches / SPARSE_ROUND), output)
            del drift
        adaptive = sum(moment.numel() for moment in found.values())
        arriving = OnTheirWay([tensor for output in outputs for tensor in output])
        gauged = OnTheirWay([torch.stack([length.to(lengths[0]) for length in lengths])] if lengths else [])
        summarised = OnTheirWay(means if rate.shares_moments else [])

        def pack() -> Update:
            payload = self._pack(buckets, counts, arriving.arrays())
            if not payload.blocks:
                return Update()
            drift2, before2 = np.square(gauged.arrays()[0].reshape(-1, 2), dtype=np.float64).sum(0).tolist()
            if not math.isfinite(drift2 + before2):
                raise RunError(NOT_FINITE)
            summary = self._moments.packed(buckets, own) if (own := summarised.arrays()) else None
            return Update({}, payload, Gauges(drift2, max(0.0, before2 - payload.norm2()), adaptive), summary)

        return pack

    def decode(self, step: Update, sent: Update) -> tuple[SparseDelta, Collection[int]]:
        inward = self._copies.shard.inward
        own = sent.entries(kept=inward)
        entries = step.entries(own, inward)
        positions, values = Entries.combined([entries, own.scaled(-self._own_weight)])
        others = Entries(positions[values != 0], values[values != 0])
        moments = (sent.moments, step.moments) if sent.moments and step.moments else None
        layout = self._copies.layout
        is_whole = any(layout[index].is_trained for index in step.tensors)
        return SparseDelta(entries, others, moments, is_whole), entries.segments(offsets(layout))

    def move_anchor(self, delta: SparseDelta) -> None:
        for bucket in self._buckets():
            if (change := _spread(bucket, delta.entries)) is not None:
                torch._foreach_add_(bucket.of(self._copies.anchor.__getitem__), bucket.views(change))
        self._is_stale |= delta.is_whole or len(self._missed) >= _MOST_MISSED
        self._missed = [] if self._is_stale else [*self._missed, delta.others]
        if delta.moments:
            self._moments.agree(*delta.moments)

    def move_weights(self) -> None:
        copies, missed, self._missed = self._copies, self._missed, []
        if self._is_stale:
            self._is_stale = False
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
        agreed = serial.dumps(self._moments.agreed)
        return {"rounding": self._rounding, "own_weight": self._own_weight, "moments": agreed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rounding = self._copies.on_their_devices(state["rounding"])
        self._own_weight = state["own_weight"]
        if agreed := serial.loads(state["moments"]):
            self._moments.agree(*serial.as_type(tuple[SecondMoments, SecondMoments], agreed))

    def _buckets(self) -> list[Bucket]:
        return self._copies.buckets(self._copies.trained())

    def _counts(self, batches: int, rate: Rate) -> "_Counts":
        """The density follows the batches since the last message, so that a run's bytes do not depend on its timing."""
        sync, whole, trained = self._sync, self._copies.shard.whole_layout, self._copies.trained()
        is_graded = rate.is_graded or rate.flush > FLUSH_BITS  # Signs alone could not use so many bits.
        density = sparse.density_for(rate.bit_rate * batches + rate.flush, is_graded, sync.densest)
        allotment = Allotment(whole, trained, density)
        return _Counts(allotment, whole, is_graded)

    def _choose(
        self, bucket: Bucket, residual: torch.Tensor, counts: "_Counts", fading: float, output: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Adds the old residual to the drift, and takes the largest values out. Returns the lengths of the two."""
        copies = self._copies
        weights, reference, anchor = (
            bucket.of(c.__getitem__) for c in (copies.tensors, copies.reference, copies.anchor)
        )
        parts, drift_length = bucket.views(residual), torch.linalg.vector_norm(residual)
        if bucket.is_narrow:
            reference = bucket.views(exact := self._exact_reference(bucket))
        torch._foreach_sub_(reference, anchor)
        torch._foreach_add_(parts, reference, alpha=fading / LOOKAHEAD)
        lengths, chosen = [drift_length, torch.linalg.vector_norm(residual)], []
        # Each tensor has its own share, or those that move least would never be sent.
        for stack, rows in zip(bucket.stacks, bucket.stacked(residual), strict=True):
            places = largest(rows.abs(), counts.of(stack))
            rounded = sparse.graded if counts.is_graded else sparse.signed
            sent = rounded(rows.gather(1, places), backend(bucket.device)).to(rows.dtype)
            # What is sent counts from now, so a step that comes late brings little more than the other sites' part.
            rows.scatter_add_(1, places, sent * (self._own_weight / LOOKAHEAD - 1))
            chosen.append((places.flatten(), sent.flatten()))
        torch._foreach_copy_(reference, anchor)
        torch._foreach_add_(reference, parts, alpha=LOOKAHEAD)
        torch._foreach_copy_(weights, reference)
        if bucket.is_narrow:
            self._set_reference(bucket, exact)
        for field, room in zip(zip(*chosen, strict=True), output, strict=True):
            torch.cat(field, out=room)
        return lengths

    def _pack(self, buckets: list[Bucket], counts: "_Counts", arrays: list[np.ndarray]) -> Sparse:
        stacks, shard = [stack for bucket in buckets for stack in bucket.stacks], self._copies.shard
        places, values = Entries.joined(map(Entries, arrays[::2], arrays[1::2]))
        if not np.isfinite(values).all():
            raise RunError(NOT_FINITE)
        starts = [part.position for stack in stacks for part in stack]
        places += np.repeat(starts, np.repeat([counts.of(stack) for stack in stacks], [len(stack) for stack in stacks]))
        order = np.argsort(places)
        size = int(offsets(shard.whole_layout)[-1])
        return sparse.pack((size,), shard.outward(Entries(places[order], values[order])), counts.is_graded)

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


class _Counts(NamedTuple):
    allotment: Allotment
    layout: Layout
    is_graded: bool

    def of(self, stack: list[Part]) -> int:
        """This many values are sent of each of its parts."""
        return self.allotment.count(
            max((self.layout[part.segment] for part in stack), key=lambda s: s.size), stack[0].shape
        )


def _whiten(bucket: Bucket, drift: torch.Tensor) -> None:
    for (part, *_), rows in zip(bucket.stacks, bucket.stacked(drift), strict=True):
        if part.inputs is not Inputs.NONE:
            matrices = rows.unflatten(1, (part.shape[0], -1))
            whiten(matrices if part.inputs is Inputs.COLUMNS else matrices.mT)


def _room_for(bucket: Bucket, counts: _Counts) -> list[torch.Tensor]:
    count = sum(len(stack) * counts.of(stack) for stack in bucket.stacks)
    return [torch.empty(count, dtype=dtype, device=bucket.device) for dtype in (torch.int32, bucket.dtype)]


def _spread(bucket: Bucket, entries: Entries) -> torch.Tensor | None:
    """The bucket's share of `entries` as a dense vector, if it has any."""
    places, values = bucket.take(entries)
    if not len(places):
        return None
    change = bucket.scratch().fill_(-0.0)  # Minus zero is the one value whose addition changes no bit.
    both = to_device(np.stack([places.astype(np.int32), values.view(np.int32)]), bucket.device)
    change[both[0]] = both[1].view(torch.float32).to(bucket.dtype)
    return change


def _mean_moments(heard: list[Contribution]) -> SecondMoments | None:
    telling = [each for each in heard if each.update.moments and each.batches]
    if not telling:
        return None
    weights = np.array([each.weight * each.batches for each in telling])
    summaries = [each.update.moments for each in telling if each.update.moments]
    return summed(summaries, (weights / weights.sum()).tolist(), len(telling))


class SparseMerge(Stateful):
    """Its cost follows the payloads, and not the model."""

    saved: ClassVar[tuple[str, ...]] = ("heard", "unsent", "departures")
    heard: tuple[Contribution, ...]
    unsent: Entries

    def __init__(self, sync: Sync, steering: Steering) -> None:
        self._sync, self._steering = sync, steering
        self.heard, self.unsent, self.departures = (), NO_ENTRIES, Departures()

    def add(self, contribution: Contribution, layout: Layout) -> None:
        if contribution.update.sparse is not None:
            self.heard = (*self.heard, contribution._replace(update=contribution.update._replace(tensors={})))

    def finish(self, round: Round) -> SharedStep:
        heard, self.heard = list(self.heard), ()
        if not heard:
            return SharedStep(Update())
        sent = [each.update.sparse.decoded() for each in heard if isinstance(each.update.sparse, Sparse)]
        relayed, seen = self._summed(sent, heard, round)
        starts = offsets(round.layout)
        is_relayed = self._sync.relays(round.sites) and not self._steering.is_graded
        payload = relayed if is_relayed else self._largest_of(relayed, starts)
        if round.anchor is not None:
            entries = payload.entries()
            for index in round.anchor.keys() & entries.segments(starts):
                entries.within(starts[index], starts[index + 1]).add_to(round.anchor[index])
        step = SharedStep(Update(sparse=payload, moments=_mean_moments(heard)))
        if isinstance(payload, Relayed):  # A late site has forgotten what it sent, so it is sent that too.
            own_parts = {each.site: number for number, each in enumerate(heard) if not each.late}
            step = SharedStep(step.update._replace(sparse=payload.coded()), own_parts)
        if not round.final:
            own = sum(sent[number].nbytes for number in step.own_parts.values())
            size = sum(each.update.nbytes for each in heard) + round.sites * step.update.nbytes - own
            summary = len(step.update.moments.data) if step.update.moments else 0
            self._steering.observe(seen._replace(payload_bytes=size + round.other_bytes, moment_bytes=summary))
        return step

    def _summed(self, sent: list[Sparse], heard: list[Contribution], round: Round) -> tuple[Relayed, Observation]:
        weights = np.array([each.weight for each in heard]) / max(each.weight for each in heard)
        parts, norms2 = [part.entries() for part in sent], weights**2 * [part.norm2() for part in sent]
        batches = np.array([each.batches for each in heard])
        gauges = Gauges(*(weights @ [each.update.gauges or (0.0, 0.0, 0.0) for each in heard]))
        overlap = outer_step.overlap(parts, weights.tolist())
        head_agreement = outer_step.overlap_at_the_head(parts, weights.tolist(), round.layout).agreement
        if round.final and self._steering.flushes:  # The messages have most of the residuals, whose mean is wanted.
            factor = 1 / weights.sum()
        else:
            # A site that has trained less in this round counts as that much of a site.
            sites = max(1.0, weights @ batches / max(1, batches.max()))
            adaptive = min(1.0, gauges.adaptive / weights.sum() / self._steering.parameters)
            gain, room = self._steering.gain(head_agreement), self._steering.room(adaptive)
            factor = outer_step.factor(norms2, overlap.products, sites, adaptive, gain, room)
        seen = Observation(
            sites=round.sites,
            batches=int(batches.max()),
            all_batches=int(batches.sum()),
            drift2=gauges.drift2,
            held2=gauges.held2,
            agreement=overlap.agreement,
            head_agreement=head_agreement,
            growth=float(factor),
            persistence=self._persistence(parts, heard),
        )
        return Relayed(Form.SUMMED, tuple(sent), tuple((factor * weights).tolist())), seen

    def _persistence(self, parts: list[Entries], heard: list[Contribution]) -> float | None:
        if not self._steering.is_on_trial:
            self.departures = Departures()
            return None
        # A site that has trained more batches in the round has a longer message, which is no departure.
        pairs = zip(parts, heard, strict=True)
        return self.departures.persistence({each.site: part.scaled(1 / max(1, each.batches)) for part, each in pairs})

    def forget_round(self) -> None:
        self.heard = ()

    def _largest_of(self, relayed: Relayed, starts: np.ndarray) -> Sparse:
        """A few times as many of each tensor's values as one site sent. The next largest wait for later rounds."""
        parts = relayed.decoded_parts()
        counts = np.max([np.diff(np.searchsorted(part.positions, starts)) for part in parts], 0)
        is_graded = self._steering.is_graded

        def split(index: int) -> tuple[Entries, Entries]:
            start, stop, count = starts[index], starts[index + 1], counts[index]
            own = [part.within(start, stop) for part in parts]
            new = Entries.combined(map(Entries.scaled, own, relayed.weights))
            places, values = Entries.combined([new, self.unsent.within(start, stop).scaled(FADING)])
            most = stop - start if is_graded else max(count, (stop - start) // 2)
            count = min(len(values), DOWN_MESSAGES * count, most)
            chosen = HOST.largest(np.abs(values), count)
            sent = np.zeros(len(values), np.float32)
            sent[chosen] = (sparse.graded if is_graded else sparse.signed)(values[chosen])
            values -= sent
            kept = np.zeros(len(values), bool)
            kept[HOST.largest(np.abs(values), min(len(values), _UNSENT_MESSAGES * counts[index]))] = True
            return Entries(start + places[sent != 0], sent[sent != 0]), Entries(start + places[kept], values[kept])

        sent, unsent = zip(*workers.map(split, np.flatnonzero(counts).tolist()), strict=True)
        self.unsent = Entries.joined(unsent)
        return sparse.pack((int(starts[-1]),), Entries.joined(sent), is_graded)
