"""The sparse codec, which is the default: a site's side first, and then the coordinator's.

A site adds each drift to a *residual*, which fades unless the sites keep moving one way, and sends the signs of the
residual's largest values. The site trains from the anchor plus the residual, so that it does not learn again what it
has yet to send. The residual then takes no memory of its own, as it is the reference minus the anchor. A value waits in
it for some rounds, so the site *looks ahead*: it chooses as if the drifts that its momentum promises had come.

The step is the mean of the sites' messages, lengthened by `step_length`. With few sites the coordinator *relays* the
messages, and each site works the step out for itself. With more it sends the largest values of the step, and keeps the
rest.

Where the round has a rank, factors are taken out of the same residual instead. See `dense.py`.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from mpifgm import serial
from mpifgm.compression import sparse, workers
from mpifgm.compression.base import HOST, Form
from mpifgm.compression.segments import Layout, Rule, offsets
from mpifgm.compression.sparse import NO_ENTRIES, Entries, Relayed, Sparse
from mpifgm.compression.update import Gauges, Payload, Rate, SecondMoments, SharedStep, Update
from mpifgm.errors import NOT_FINITE, RunError
from mpifgm.protocols.base import Stateful
from mpifgm.sync import dense, heterogeneity
from mpifgm.sync.base import Contribution, Round
from mpifgm.sync.batch_norm import mean_of_gradient_means
from mpifgm.sync.config import DOWN_MESSAGES, SPARSE_ROUND, Allotment, Sync
from mpifgm.sync.moments import SiteMoments, summed
from mpifgm.sync.steering import RoundStats, Steering
from mpifgm.sync.whitening import speeds_of, whiten_in_part
from mpifgm.tensors.copies import Bucket, BySegment, Copies, Part
from mpifgm.tensors.devices import OnTheirWay, backend, is_accelerator, largest, to_device
from mpifgm.tensors.module import Inputs

_MOST_MISSED = 16  # After this many steps, an absent site's residual is stale and is dropped.
_PIECE = 1 << 21  # Entries take many times their coded size, so a dense message is handled in pieces of this many.
_UNSENT_MESSAGES = 32  # The coordinator keeps this many messages' worth of what it has not sent.
_GAIN = 0.08  # It is divided by the root of the density. A higher one acts as a higher learning rate.
_MOST_GAIN = 2.0  # Beyond this, the sparsest messages would overshoot.

Factors = Mapping[int, Payload]


class Pieces:
    """A step, unpacked for one stretch of the model after another.

    Each piece has the terms whose sum moves the anchor, and those that move the weights. The second lack the share of
    this site's own message that the weights took when it was sent. A large step is unpacked anew for each of the two.
    """

    def __init__(self, step: Update, sent: Update, copies: Copies, own_weight: float) -> None:
        own, parts, weights = sent.sparse, [step.sparse], [1.0]
        if isinstance(step.sparse, Relayed):
            parts, weights = [part or own for part in step.sparse.parts], list(step.sparse.weights)
        if not any(part is own for part in parts):
            parts, weights = [*parts, own], [*weights, 0.0]
        terms = ((part, weight) for part, weight in zip(parts, weights, strict=True) if isinstance(part, Sparse))
        self._terms = [(part, weight, weight - own_weight * (part is own)) for part, weight in terms]
        self._shard = copies.shard
        length, size = sum(part.length for part, _, _ in self._terms), int(offsets(copies.layout)[-1])
        # Unpacked, this many take about as much memory as the model.
        is_small = length <= max(_PIECE, size // 4)
        self._ends = np.linspace(0, size, 2 if is_small else 2 + length // _PIECE)[1:].astype(np.int64).tolist()
        self._unpacked = list(self._unpack()) if is_small else None

    def __iter__(self) -> Iterator[tuple[list[Entries], list[Entries]]]:
        return self._unpack() if self._unpacked is None else iter(self._unpacked)

    def _unpack(self) -> Iterator[tuple[list[Entries], list[Entries]]]:
        streams = [part.in_pieces(self._ends, self._shard.inward) for part, _, _ in self._terms]
        for _ in self._ends:
            terms = list(zip(map(next, streams), self._terms, strict=True))
            for_anchor = [entries.scaled(weight) for entries, (_, weight, _) in terms if weight]
            yield for_anchor, [entries.scaled(weight) for entries, (_, _, weight) in terms if weight]


class SparseDelta(NamedTuple):
    pieces: Pieces
    factors: Factors
    moments: tuple[SecondMoments, SecondMoments] | None
    is_whole: bool  # The step has exact values of trained tensors, which take the place of all that was held back.


class SparseSite:
    def __init__(self, copies: Copies, sync: Sync) -> None:
        self._copies, self._sync = copies, sync
        self._missed: list[SparseDelta] = []
        self._sampled: dict[Bucket, tuple[np.ndarray, torch.Tensor]] = {}
        self._is_stale = False
        # A 16-bit reference would round the residual away, so what it loses is kept here.
        self._rounding: dict[int, torch.Tensor] = {}
        self._moments = SiteMoments(copies)
        self._own_weight = 1.0  # The weights have this much of the last message already.

    def encode(self, batches: int, rate: Rate) -> Callable[[], Update]:
        if not (batches or rate.flush):
            return Update
        found = self._moments.found()
        adaptive = self._moments.count_normalised(found)
        buckets, counts = self._buckets(), self._counts(batches, rate, adaptive)
        self._own_weight = rate.own_weight
        # These are made first. Among the buckets' scratch space, they would keep a host's heap from using that again.
        outputs = [_room_for(bucket, counts) for bucket in buckets]
        self._sampled = {bucket: self._sampled.get(bucket) or self._places_in(bucket) for bucket in buckets}
        sampled, means, samples, sums, speeds = self._sampled, [], [], [], []
        for bucket, output in zip(buckets, outputs, strict=True):
            drift = self._copies.drift_of(bucket)
            samples.append(drift[sampled[bucket][1]])
            sums.append(drift.sum()[None])
            if found and rate.sites:
                means.append(self._moments.rescale(bucket, drift, found))
            if rate.whitens:
                speeds += self._whiten(bucket, drift, max(1, batches), rate.whitened_share)
            self._choose(bucket, drift, counts, rate.fading**batches, output)
            del drift
        factors = dense.take_factors(self._copies, self._rounding, rate) if rate.rank else {}
        arriving = OnTheirWay([tensor for output in outputs for tensor in output])
        seen, totals = OnTheirWay(samples), OnTheirWay(sums)
        whitened = OnTheirWay(speeds)
        summarised = OnTheirWay(means if rate.shares_moments else [])

        def pack() -> Update:
            if not np.isfinite(totals.arrays()).all():
                raise RunError(NOT_FINITE)
            payload = self._pack(buckets, counts, arriving.arrays())
            if not (payload.blocks or factors):
                return Update()
            signs = np.zeros(len(heterogeneity.places_in(self._copies.shard.whole_layout)), np.int8)
            numbers = np.concatenate([numbers for numbers, _ in sampled.values()])
            signs[numbers] = heterogeneity.large_signs(np.concatenate(seen.arrays()))
            summary = self._moments.packed(buckets, own) if (own := summarised.arrays()) else None
            sizes = [part.size for bucket in buckets for part in bucket.parts if part.inputs is not Inputs.NONE]
            slow = (1 - np.concatenate(whitened.arrays(), dtype=float)) @ sizes if speeds else 0.0
            gauges = Gauges(adaptive, heterogeneity.coded(signs), round(slow))
            return Update(factors, payload, gauges, summary)

        return pack

    def decode(self, step: Update, sent: Update) -> tuple[SparseDelta, Collection[int]]:
        pieces = Pieces(step, sent, self._copies, self._own_weight)
        moments = (sent.moments, step.moments) if sent.moments and step.moments else None
        layout = self._copies.layout
        factors = dense.factors_of(step, layout)
        is_whole = any(layout[index].is_trained for index in step.tensors.keys() - factors)
        moved = set(self._copies.trained())
        if len(moved) < sum(segment.is_trained for segment in layout):  # Another site may have thawed the rest.
            moved = {index for terms, _ in pieces for term in terms for index in term.segments(offsets(layout))}
        return SparseDelta(pieces, factors, moments, is_whole), moved

    def move_anchor(self, delta: SparseDelta) -> None:
        buckets = self._buckets()
        for terms, _ in delta.pieces:
            if not all(is_accelerator(bucket.device) for bucket in buckets):
                terms = [Entries.combined(terms)]  # Every anchor must be rounded once, as `_summed` would have it.
            for bucket in buckets:
                _add(bucket, terms, self._copies.anchor)
        self._is_stale |= delta.is_whole or len(self._missed) >= _MOST_MISSED
        self._missed = [] if self._is_stale else [*self._missed, delta]
        if delta.moments:
            self._moments.agree(*delta.moments)

    def move_weights(self) -> None:
        copies, missed, self._missed = self._copies, self._missed, []
        if self._is_stale:
            self._is_stale = False
            copies.rebase(copies.trained())
            self.forget()
            return
        for delta in missed:
            for number, (_, others) in enumerate(delta.pieces):
                self._move_weights_by(others, {} if number else delta.factors)

    def _move_weights_by(self, others: list[Entries], factors: Factors) -> None:
        copies, products = self._copies, dense.Products(self._copies, factors)
        for bucket in self._buckets():
            if not (bucket.is_narrow or factors):
                _add(bucket, others, copies.tensors, copies.reference)
                continue
            change = products.added_to(_summed(bucket, others), bucket)
            if change is None:
                continue
            weights, reference = bucket.of(copies.tensors), bucket.of(copies.reference)
            if bucket.is_narrow:
                drift = copies.drift_of(bucket)
                self._set_reference(bucket, change.add_(self._exact_reference(bucket)))
                torch._foreach_copy_(weights, bucket.views(drift.add_(bucket.gathered(copies.reference))))
            else:
                torch._foreach_add_(weights + reference, 2 * bucket.views(change))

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

    def _counts(self, batches: int, rate: Rate, adaptive: int) -> "_Counts":
        """The density follows the batches since the last message, so that a run's bytes do not depend on its timing."""
        sync, whole, trained = self._sync, self._copies.shard.whole_layout, self._copies.trained()
        has_exponents = rate.flush > sparse.bits_for(sparse.DENSEST)  # Signs alone could not use so many bits.
        density = sparse.density_for(rate.bit_rate * batches + rate.flush, has_exponents, sync.densest)
        indices = [index for index in trained if not dense.is_factored(whole[index], rate)]
        # Where the optimiser does not bound a step, as under SGD, looking ahead could make the run diverge.
        bounded = min(1.0, adaptive / max(1, sum(self._copies.layout[index].size for index in trained)))
        return _Counts(Allotment(whole, indices, density), whole, has_exponents, set(indices), rate.inertia * bounded)

    def _places_in(self, bucket: Bucket) -> tuple[np.ndarray, torch.Tensor]:
        """Which of the sample's places lie in this bucket, and where."""
        places = heterogeneity.places_in(self._copies.shard.whole_layout)
        own, numbers = bucket.take(self._copies.shard.inward(Entries(places, np.arange(len(places)))))
        return numbers.astype(np.int64), to_device(own, bucket.device)

    def _whiten(self, bucket: Bucket, drift: torch.Tensor, batches: int, most: float) -> list[torch.Tensor]:
        """Returns the speeds of the bucket's matrices as one tensor, if it has any."""
        speeds = []
        for stack, rows in zip(bucket.stacks, bucket.stacked(drift), strict=True):
            if (inputs := stack[0].inputs) is not Inputs.NONE:
                weights = [part.of(self._copies.reference[part.segment]) for part in stack]
                lengths = torch.stack(torch._foreach_norm(weights, dtype=bucket.dtype))
                matrices = rows.unflatten(1, (stack[0].shape[0], -1))
                speeds.append(speeds_of(matrices, lengths, batches))
                whiten_in_part(matrices if inputs is Inputs.COLUMNS else matrices.mT, speeds[-1].clamp(max=most))
        return [torch.cat(speeds)] if speeds else []

    def _choose(
        self, bucket: Bucket, residual: torch.Tensor, counts: "_Counts", fading: float, output: list[torch.Tensor]
    ) -> None:
        """`residual` comes as the drift. The faded old residual is added to it, and the largest values are taken out.

        The reference and the weights then become the anchor plus what is left. Until then the reference is scratch.
        """
        copies = self._copies
        weights, reference, anchor = bucket.of(copies.tensors), bucket.of(copies.reference), bucket.of(copies.anchor)
        parts, drifts = bucket.views(residual), bucket.stacked(residual.clone())
        if bucket.is_narrow:
            reference = bucket.views(exact := self._exact_reference(bucket))
        torch._foreach_sub_(reference, anchor)
        torch._foreach_add_(parts, reference, alpha=fading)
        chosen = []
        # Each tensor has its own share, or those that move least would never be sent.
        for stack, rows, drift in zip(bucket.stacks, bucket.stacked(residual), drifts, strict=True):
            if not counts.of(stack):
                continue
            ahead = torch.add(rows, drift, alpha=counts.lookahead(stack), out=drift)
            places = largest(ahead.abs(), counts.of(stack))
            rounded = sparse.log_quantised if counts.has_exponents else sparse.signed
            sent = rounded(ahead.gather(1, places), backend(bucket.device)).to(rows.dtype)
            # What is sent counts from now, so a step that comes late brings little more than the other sites' part.
            rows.scatter_add_(1, places, sent * (self._own_weight - 1))
            chosen.append((places.flatten(), sent.flatten()))
        torch._foreach_copy_(reference, anchor)
        torch._foreach_add_(reference, parts)
        torch._foreach_copy_(weights, reference)
        if bucket.is_narrow:
            self._set_reference(bucket, exact)
        for field, room in zip(zip(*chosen, strict=True), output, strict=False):
            torch.cat(field, out=room)

    def _pack(self, buckets: list[Bucket], counts: "_Counts", arrays: list[np.ndarray]) -> Sparse:
        shard, found = self._copies.shard, list[tuple[int, np.ndarray, np.ndarray]]()
        for bucket, places, values in zip(buckets, arrays[::2], arrays[1::2], strict=True):
            if not np.isfinite(values).all():
                raise RunError(NOT_FINITE)
            ends = np.cumsum([counts.of(stack) for stack in bucket.stacks for _ in stack])[:-1]
            starts = [part.position for part in bucket.parts]
            found += zip(starts, np.split(places, ends), np.split(values, ends), strict=True)
        found.sort(key=lambda part: part[0])
        numbers = np.cumsum([len(places) for _, places, _ in found]) // _PIECE

        def in_order(number: int) -> Entries:
            piece = itertools.compress(found, numbers == number)
            positions, values = Entries.joined(Entries(own + np.int64(start), sent) for start, own, sent in piece)
            order = np.argsort(positions, kind="stable")  # It is quick on runs that are in order, as a CPU's are.
            return shard.outward(Entries(positions[order], values[order]).without_zeros())

        shape, blocks, last = (int(offsets(shard.whole_layout)[-1]),), list[sparse.Block](), -1
        for entries in workers.map(in_order, np.unique(numbers).tolist()):
            blocks += sparse.pack(shape, entries, counts.has_exponents, last).blocks
            last = int(entries.positions.max(initial=last))
        return Sparse(Form.SPARSE, shape, tuple(blocks))

    def _exact_reference(self, bucket: Bucket) -> torch.Tensor:
        for index in {part.segment for part in bucket.parts} - self._rounding.keys():
            self._rounding[index] = torch.zeros_like(self._copies.reference[index], dtype=torch.bfloat16)
        return bucket.gathered(self._copies.reference).add_(bucket.gathered(self._rounding))

    def _set_reference(self, bucket: Bucket, exact: torch.Tensor) -> None:
        """The 16-bit reference takes what it can hold of `exact`, and `_rounding` the rest. `exact` is overwritten."""
        reference, parts = bucket.of(self._copies.reference), bucket.views(exact)
        torch._foreach_copy_(reference, parts)
        torch._foreach_sub_(parts, reference)
        torch._foreach_copy_(bucket.of(self._rounding), parts)


class _Counts(NamedTuple):
    allotment: Allotment
    layout: Layout
    has_exponents: bool
    indices: set[int]
    inertia: float

    def of(self, stack: list[Part]) -> int:
        """This many values are sent of each of its parts."""
        if not any(part.segment in self.indices for part in stack):
            return 0
        largest = max((self.layout[part.segment] for part in stack), key=lambda segment: segment.size)
        return self.allotment.count(largest, stack[0].shape)

    def lookahead(self, stack: list[Part]) -> float:
        """The drifts that will probably come before a value is sent, in units of the last. Dense parts wait less."""
        again = self.inertia * (1 - math.sqrt(self.of(stack) / stack[0].size))
        return again / (1 - again)


def _room_for(bucket: Bucket, counts: _Counts) -> list[torch.Tensor]:
    count = sum(len(stack) * counts.of(stack) for stack in bucket.stacks)
    return [torch.empty(count, dtype=dtype, device=bucket.device) for dtype in (torch.int32, bucket.dtype)]


def _add(bucket: Bucket, terms: list[Entries], *targets: BySegment) -> None:
    """An accelerator is charged by the call, and a CPU by the values that it touches."""
    if not is_accelerator(bucket.device):
        for part, entries in itertools.product(bucket.parts, terms):
            places, values = map(torch.from_numpy, entries.within(part.position, part.position + part.size))
            for target in targets if len(places) else ():
                part.of(target[part.segment]).put_(places, values.to(bucket.dtype), accumulate=True)
    elif (change := _summed(bucket, terms)) is not None:
        tensors = [tensor for target in targets for tensor in bucket.of(target)]
        torch._foreach_add_(tensors, len(targets) * bucket.views(change))


def _summed(bucket: Bucket, terms: list[Entries]) -> torch.Tensor | None:
    """The bucket's share of their sum as a dense vector, if it has any. It has the bits of `Entries.combined`."""
    terms = [own for own in map(bucket.take, terms) if len(own.positions)]
    if not terms:
        return None
    places, values = zip(*terms, strict=True)
    counts = list(map(len, places))
    at = to_device(np.concatenate(places, dtype=np.int32), bucket.device).split(counts)
    added = to_device(np.concatenate(values), bucket.device).double().split(counts)
    # Minus zero is the one value whose addition changes no bit.
    change = torch.full([bucket.size], -0.0, dtype=torch.float64, device=bucket.device)
    for term in zip(at, added, strict=True):  # One at a time, as a GPU would add them in any order.
        change.index_add_(0, *term)
    return change.float().to(bucket.dtype)


def _mean_moments(heard: list[Contribution]) -> SecondMoments | None:
    telling = [each for each in heard if each.update.moments and each.batches]
    if not telling:
        return None
    weights = np.array([each.weight * each.batches for each in telling])
    summaries = [each.update.moments for each in telling if each.update.moments]
    return summed(summaries, (weights / weights.sum()).tolist(), len(telling))


def _signs(heard: list[Contribution], layout: Layout) -> dict[int, np.ndarray]:
    statistics = [(index, segment) for index, segment in enumerate(layout) if segment.rule == Rule.STATISTIC]
    signs = {}
    for each in heard:
        if each.batches and each.update.gauges and each.update.gauges.signs:
            sent = each.update.tensors
            drifts = [sent[i].values() if i in sent else np.zeros(segment.size) for i, segment in statistics]
            signs[each.site] = heterogeneity.rows_of(each.update.gauges.signs, np.concatenate([[], *drifts], None))
    return signs


class SparseMerge(Stateful):
    """While sites are alike, its cost follows the payloads, and not the model."""

    saved = ("heard", "unsent", "low_rank")
    heard: tuple[Contribution, ...]
    unsent: Entries

    def __init__(self, sync: Sync, steering: Steering) -> None:
        self._sync, self._steering = sync, steering
        self.heard, self.unsent, self.low_rank = (), NO_ENTRIES, dense.DenseMerge(dense.factoring(1))

    def add(self, contribution: Contribution, layout: Layout) -> None:
        if contribution.update.sparse is not None:
            self.heard = (*self.heard, contribution)

    def finish(self, round: Round) -> SharedStep:
        heard, self.heard = list(self.heard), ()
        if not heard:
            return SharedStep(Update())
        signs, batches = _signs(heard, round.layout), [each.batches for each in heard]
        fading = self._steering.plan.rate.fading ** max(batches)
        weights = self._weights(heard, self._steering.state.news.after(signs).agreement, round.final)
        sent = [each.update.sparse.decoded() for each in heard if isinstance(each.update.sparse, Sparse)]
        relayed, starts = Relayed(Form.SUMMED, tuple(sent), tuple(weights)), offsets(round.layout)
        is_empty = not any(part.blocks for part in sent)
        is_relayed = self._sync.relays(round.sites) or is_empty
        payload = relayed if is_relayed else self._largest_of(relayed, starts, fading)
        if round.anchor is not None:
            entries = payload.entries()
            for index in round.anchor.keys() & entries.segments(starts):
                entries.within(starts[index], starts[index + 1]).add_to(round.anchor[index])
        factors, own_parts = self._factors(heard, weights, round, fading), {}
        update = Update(factors, moments=_mean_moments(heard), gradient_means=mean_of_gradient_means(heard))
        if not is_empty:
            update = update._replace(sparse=relayed.coded() if is_relayed else payload)
            # A late site has forgotten what it sent, so it is sent that too.
            own_parts = {each.site: number for number, each in enumerate(heard) if is_relayed and not each.late}
        own = sum(sent[number].nbytes for number in own_parts.values())
        size = sum(each.update.nbytes for each in heard) + round.sites * update.nbytes - own + round.other_bytes
        slow = float(np.mean([each.update.gauges.slow for each in heard if each.batches and each.update.gauges] or 0))
        self._steering.observe(RoundStats(round.sites, max(batches), sum(batches), size, signs, slow))
        return SharedStep(update, own_parts)

    def _factors(self, heard: list[Contribution], weights: list[float], round: Round, fading: float) -> Factors:
        """They are merged as the low-rank codec's are, but by these weights and at the round's rank."""
        self.low_rank.sync = dense.factoring(max(1, self._steering.plan.rate.rank))
        for each, weight in zip(heard, weights, strict=True):
            factors = Update(dense.factors_of(each.update, round.layout))
            self.low_rank.add(Contribution(factors, each.site, weight), round.layout)
        self.low_rank.fade(fading)
        return self.low_rank.finish(round._replace(total_weight=1.0)).update.tensors

    def _weights(self, heard: list[Contribution], agreement: float | None, is_final: bool) -> list[float]:
        weights = np.array([each.weight for each in heard]) / max(each.weight for each in heard)
        rate, batches = self._steering.plan.rate, np.array([each.batches for each in heard])
        # A site that has trained less in this round counts as that much of a site, unless it sends its residual too.
        sites = weights.sum() if is_final and rate.flush else max(1.0, weights @ batches / max(1, batches.max()))
        moments = np.average([each.update.gauges.adaptive if each.update.gauges else 0 for each in heard], 0, weights)
        adaptive = min(1.0, float(moments) / self._steering.limits.size.parameters)
        # A longer round has a denser message, but no less of the residual fades in it.
        bits = rate.bit_rate * min(rate.length, SPARSE_ROUND)
        density = sparse.DENSEST if rate.rank else sparse.density_for(bits or 1.0, densest=self._sync.densest)
        density = math.inf if is_final else density  # Nothing fades after the last round.
        return (weights * step_length(agreement, sites, adaptive, density) / sites).tolist()

    def _largest_of(self, relayed: Relayed, starts: np.ndarray, fading: float) -> Sparse:
        """A few times as many of each tensor's values as one site sent. The next largest wait for later rounds."""
        parts = [part.entries() for part in relayed.parts if part]
        counts = np.max([np.diff(np.searchsorted(part.positions, starts)) for part in parts], 0)

        def split(index: int) -> tuple[Entries, Entries]:
            start, stop, count = starts[index], starts[index + 1], counts[index]
            own = [part.within(start, stop) for part in parts]
            new = Entries.combined(map(Entries.scaled, own, relayed.weights))
            places, values = Entries.combined([new, self.unsent.within(start, stop).scaled(fading)])
            count = min(len(values), DOWN_MESSAGES * count, max(count, (stop - start) // 2))
            chosen = HOST.largest(np.abs(values), count)
            sent = np.zeros(len(values), np.float32)
            sent[chosen] = sparse.signed(values[chosen])
            values -= sent
            kept = np.zeros(len(values), bool)
            kept[HOST.largest(np.abs(values), min(len(values), _UNSENT_MESSAGES * counts[index]))] = True
            return Entries(start + places, sent).without_zeros(), Entries(start + places[kept], values[kept])

        sent, unsent = zip(*workers.map(split, np.flatnonzero(counts).tolist()), strict=True)
        self.unsent = Entries.joined(unsent)
        return sparse.pack((int(starts[-1]),), Entries.joined(sent))


def step_length(agreement: float | None, sites: float, adaptive: float, density: float) -> float:
    """What the mean of the messages is multiplied by. `adaptive` is the share of the model whose step is normalised.

    Sites that disagree have a short mean, though each has made real progress. So the mean is *stretched* towards the
    sites' own length, but no more than a batch that many times larger would lengthen the optimiser's step: by the root
    of the number of sites under Adam or Muon, and not at all under SGD. A *gain* then makes up for what fades from a
    residual before it is sent, which is more where messages are sparser.
    """
    if agreement is None:
        return 1.0
    stretch = math.sqrt(sites / (1 + (sites - 1) * max(0.0, agreement)))
    gain = min(_MOST_GAIN, 1 + _GAIN / math.sqrt(density))
    return min(stretch, sites ** (adaptive / 2)) * (1 + (gain - 1) * min(1.0, sites - 1))
