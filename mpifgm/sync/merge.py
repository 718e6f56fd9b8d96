"""The coordinator's side of the default synchronisation.

The step is the mean of the sites' messages, scaled as `outer_step.py` says. With few sites the coordinator *relays* the
sparse messages, and each site works the step out for itself. With more it sends the largest values of the step, and
keeps the rest.
"""

import math
from typing import ClassVar

import numpy as np

from mpifgm.compression import sparse, workers
from mpifgm.compression.base import HOST, Form
from mpifgm.compression.segments import Layout, Rule, offsets
from mpifgm.compression.sparse import NO_ENTRIES, Entries, Relayed, Sparse
from mpifgm.compression.update import SecondMoments, SharedStep, Update
from mpifgm.protocols.base import Stateful
from mpifgm.sync import heterogeneity, outer_step
from mpifgm.sync.base import Contribution, Round
from mpifgm.sync.config import SPARSE_ROUND, Sync
from mpifgm.sync.moments import summed
from mpifgm.sync.rate import DOWN_MESSAGES
from mpifgm.sync.steering import RoundStats, Steering
from mpifgm.sync.thin import ThinMerge

_UNSENT_MESSAGES = 32  # The coordinator keeps this many messages' worth of what it has not sent.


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

    saved: ClassVar[tuple[str, ...]] = ("heard", "unsent", "thin")
    heard: tuple[Contribution, ...]
    unsent: Entries

    def __init__(self, sync: Sync, steering: Steering) -> None:
        self._sync, self._steering = sync, steering
        self.heard, self.unsent, self.thin = (), NO_ENTRIES, ThinMerge()

    def add(self, contribution: Contribution, layout: Layout) -> None:
        if contribution.update.sparse is not None:
            self.heard = (*self.heard, contribution)

    def finish(self, round: Round) -> SharedStep:
        heard, self.heard = list(self.heard), ()
        if not heard:
            return SharedStep(Update())
        signs, batches = _signs(heard, round.layout), [each.batches for each in heard]
        agreement, rate = self._steering.state.news.after(signs).agreement, self._steering.plan.rate
        fading = rate.fading ** max(batches)
        weights = self._weights(heard, agreement, round.final)
        sent = [each.update.sparse.decoded() for each in heard if isinstance(each.update.sparse, Sparse)]
        relayed, starts = Relayed(Form.SUMMED, tuple(sent), tuple(weights)), offsets(round.layout)
        is_empty = not any(part.blocks for part in sent)
        is_relayed = self._sync.relays(round.sites) or is_empty
        payload = relayed if is_relayed else self._largest_of(relayed, starts, fading)
        if round.anchor is not None:
            entries = payload.entries()
            for index in round.anchor.keys() & entries.segments(starts):
                entries.within(starts[index], starts[index + 1]).add_to(round.anchor[index])
        updates = [each.update for each in heard]
        factors = self.thin.step(updates, weights, round, max(1, rate.rank), fading)
        step = SharedStep(Update(factors, payload, moments=_mean_moments(heard)))
        if is_empty:
            step = SharedStep(step.update._replace(sparse=None))
        elif isinstance(payload, Relayed):  # A late site has forgotten what it sent, so it is sent that too.
            own_parts = {each.site: number for number, each in enumerate(heard) if not each.late}
            step = SharedStep(step.update._replace(sparse=payload.coded()), own_parts)
        own = sum(sent[number].nbytes for number in step.own_parts.values())
        size = sum(update.nbytes for update in updates) + round.sites * step.update.nbytes - own + round.other_bytes
        self._steering.observe(RoundStats(round.sites, max(batches), sum(batches), size, signs))
        return step

    def forget_round(self) -> None:
        self.heard = ()

    def _weights(self, heard: list[Contribution], agreement: float | None, is_final: bool) -> list[float]:
        weights = np.array([each.weight for each in heard]) / max(each.weight for each in heard)
        rate, batches = self._steering.plan.rate, np.array([each.batches for each in heard])
        # A site that has trained less in this round counts as that much of a site, unless it sends its residual too.
        sites = weights.sum() if is_final and rate.flush else max(1.0, weights @ batches / max(1, batches.max()))
        moments = np.average([each.update.gauges.adaptive if each.update.gauges else 0 for each in heard], 0, weights)
        adaptive = min(1.0, float(moments) / self._steering.limits.size.parameters)
        # A longer round has a denser message, but no less of the residual fades in it.
        bits = rate.bit_rate * min(rate.length, SPARSE_ROUND)
        # Nothing fades after the last round.
        density = math.inf if is_final else sparse.density_for(bits or 1.0, densest=self._sync.densest)
        return (weights * outer_step.factor(agreement, sites, adaptive, density) / sites).tolist()

    def _largest_of(self, relayed: Relayed, starts: np.ndarray, fading: float) -> Sparse:
        """A few times as many of each tensor's values as one site sent. The next largest wait for later rounds."""
        parts = relayed.decoded_parts()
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
            return Entries(start + places[sent != 0], sent[sent != 0]), Entries(start + places[kept], values[kept])

        sent, unsent = zip(*workers.map(split, np.flatnonzero(counts).tolist()), strict=True)
        self.unsent = Entries.joined(unsent)
        return sparse.pack((int(starts[-1]),), Entries.joined(sent))
