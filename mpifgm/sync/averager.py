"""The shared model at the coordinator. It weighs each site's drift, and hands it to the merges."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mpifgm.compression.dense import raw
from mpifgm.compression.segments import Layout, Rule, Segment, State, offsets
from mpifgm.compression.sparse import NO_ENTRIES, largest_size
from mpifgm.compression.update import Rate, SharedStep, Update, joined
from mpifgm.protocols.base import Merger, Note, Stateful
from mpifgm.sync import heterogeneity
from mpifgm.sync.base import Contribution, Round
from mpifgm.sync.config import Allotment, Size, Sync, messages_a_site, size_of
from mpifgm.sync.dense import DenseMerge, codec_for, factors_of
from mpifgm.sync.sparse import SparseMerge
from mpifgm.sync.steering import State as SteeringState
from mpifgm.sync.steering import Steering

BOUND = 3.0  # Honest sites with unlike data stay within this factor of the middle one.
BROKEN = 8.0  # No difference of data has been seen to explain this factor, at the size of a whole model.
_SMALL_FIELDS = 64  # A sparse update's gauges and weights take no more bytes than this.


class Length(NamedTuple):
    value: float
    batches: int

    def over(self, batches: int) -> float:
        """The most that it could be after that many batches."""
        return self.value * max(1.0, batches / max(1, self.batches))


def length_of_a_new_model(layout: Layout) -> float:
    """The usual initialisations give each row of a matrix a length near 1."""
    return math.sqrt(sum(math.prod(s.shape[:1]) for s in layout if s.is_trained and not s.frozen))


class Guard(Stateful):
    """Keeping one site from ruining the shared model by accident.

    A long update is not a wrong one: a site that meets new data has far more to say than those that have converged. So
    an update is only *bounded*, at a few times the longest that the middle site's has ever been, and it still counts. A
    site is left out only while it is *broken*, which is when one round has moved its weights further than a new model
    is long, and far further than the other sites' have ever moved.
    """

    saved = ("longest", "broken")
    longest: Length
    broken: set[int]

    def __init__(self) -> None:
        self.longest, self.broken = Length(0.0, 1), set()

    def trust(self, lengths: Mapping[int, Length], model_length: float) -> dict[int, float]:
        """What each site's weight is multiplied by."""
        moving = {site: length for site, length in lengths.items() if length.value}
        trust = dict.fromkeys(lengths, 1.0)
        if len(moving) < 2:  # A site that trains alone can be compared with nobody, so it stays as it was judged.
            return trust | {site: 0.0 for site in self.broken & moving.keys() if moving[site].value > model_length}
        batches = max(length.batches for length in moving.values())
        in_order = sorted(moving.values(), key=lambda length: length.over(batches))
        # Of two sites, either may be the odd one. So the longer sets the bound, and the shorter what is usual.
        shorter, longer = in_order[(len(in_order) - 1) // 2], in_order[len(in_order) // 2]
        self.longest = max(self.longest, shorter, key=lambda length: length.value)
        for site, length in moving.items():
            usual = max(self.longest.over(length.batches), shorter.over(length.batches))
            is_broken = length.value > max(model_length, BROKEN * usual)
            (self.broken.add if is_broken else self.broken.discard)(site)
            bound = BOUND * max(usual, longer.over(length.batches))
            trust[site] = 0.0 if is_broken else min(1.0, bound / length.value)
        return trust


class Averager(Stateful, Merger):
    """`anchor` is None where the coordinator was never given the weights, as most protocols need only drifts.

    Otherwise it may still lack frozen tensors. `checksums` has the digests of those.
    """

    saved = ("anchor", "checksums", "thawed", "dense", "sparse", "weights", "guard", "steering", "waiting", "loads")
    waiting: tuple[Contribution, ...]
    loads: tuple[Update, ...]

    def __init__(self, layout: Layout, sync: Sync, anchor: State | None) -> None:
        self.layout, self.sync, self.anchor = layout, sync, anchor
        self.checksums: dict[int, bytes] = {}
        self.thawed: set[int] = set()  # These began frozen, and steps have moved them.
        self.guard, self.steering = Guard(), Steering(sync, self._size())
        self.dense, self.sparse = DenseMerge(sync), SparseMerge(sync, self.steering)
        self.notes = self.steering.notes
        self.ranks: dict[int, int] = {}  # A site of several ranks trains on that many times the examples.
        self.weights: dict[int, float] = {}  # These are the weights of the sites that this round has heard.
        self.waiting = ()  # The guard compares a round's contributions once all have come.
        self.loads = ()

    @property
    def sent_segments(self) -> dict[int, Segment]:
        return dict(enumerate(self.layout))

    def add(self, update: Update, site: int = 0, late: bool = False, batches: int = 1) -> None:
        weight = self.ranks[site] / max(self.ranks.values()) if site in self.ranks else 1.0
        contribution = Contribution(update, site, weight, late, batches)
        if update.is_loaded:
            self.loads = (*self.loads, update)
        elif self.sync.guard:
            self.waiting = (*self.waiting, contribution)
        else:
            self._merge(contribution)

    def step(self, contributors: int, final: bool, sites: int = 1) -> SharedStep:
        if self.loads:
            return self._step_to_the_loaded_weights()
        contributors -= self._let_through()
        # Some protocols count sites that have not moved, and those weigh as the others do on average.
        total_weight = max(1, contributors) * float(np.mean([*self.weights.values()] or 1))
        round = Round(self.layout, self.anchor, total_weight, sites, final)
        dense = self.dense.finish(round)
        steps = [dense, self.sparse.finish(round._replace(other_bytes=sites * dense.update.nbytes))]
        self.weights = {}
        own_parts = {site: part for step in steps for site, part in step.own_parts.items()}
        update = joined([step.update for step in steps])
        self._note_thawed(update)
        return SharedStep(update, own_parts)

    def rate(self, sites: int, allowance: float = math.inf) -> Rate:
        return self.steering.rate(sites, allowance) if self.sync.sparse else Rate(length=self.sync.round_length)

    def balance_norm2(self) -> float:
        balance = self.dense.balance
        return sum(float(np.vdot(balance[i], balance[i])) for i in sorted(balance) if self.layout[i].is_trained)

    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.anchor is not None
        watched = [i for i, segment in enumerate(self.layout) if segment.is_trained and not segment.frozen]
        balance = [self.dense.balance.get(i, np.zeros_like(self.anchor[i])) for i in watched]
        return np.concatenate([self.anchor[i] for i in watched], None), np.concatenate(balance, None)

    def take_mean(self, contributors: int) -> Update:
        """The mean of the balance, which is emptied, as precise as the drifts were sent. The anchor stays."""
        means = {i: self.dense.take_mean(i, self.layout[i], contributors) for i in sorted(self.dense.balance)}
        return Update({index: raw(mean.astype("f4") if mean.dtype == "f8" else mean) for index, mean in means.items()})

    def reshape(self, layout: Layout, anchor: State) -> None:
        self.layout, self.anchor = layout, anchor
        self.dense.reshape(layout)

    def start_over(self, layout: Layout) -> None:
        """Another model takes the place of this one, between two rounds."""
        self.layout, self.anchor, self.checksums, self.thawed = layout, None, {}, set()
        self.guard, self.steering.state = Guard(), SteeringState()
        self.dense, self.sparse = DenseMerge(self.sync), SparseMerge(self.sync, self.steering)
        self.steering.set_limits(size=self._size())

    def forget_round(self) -> None:
        self.weights, self.waiting, self.loads = {}, (), ()
        self.dense.balance, self.sparse.heard = {}, ()

    def _step_to_the_loaded_weights(self) -> SharedStep:
        """What the other sites have sent, and what was held back, belongs to the weights that are being replaced."""
        exact, count = DenseMerge(Sync()), len(self.loads)
        for update in self.loads:
            exact.add(Contribution(update, 0, 1.0), self.layout)
        self.forget_round()
        self.dense.velocity, self.dense.residuals, self.sparse.unsent = {}, {}, NO_ENTRIES
        self.sparse.low_rank.residuals = {}
        return exact.finish(Round(self.layout, self.anchor, count, count, final=True))

    def _note_thawed(self, step: Update) -> None:
        frozen = {index for index, segment in enumerate(self.layout) if segment.frozen} - self.thawed
        if frozen:
            self.thawed |= frozen & {*step.tensors, *step.entries().segments(offsets(self.layout))}
        self.steering.set_limits(size=self._size())

    def _size(self) -> Size:
        trained = [s for i, s in enumerate(self.layout) if s.is_trained and (not s.frozen or i in self.thawed)]
        return size_of(trained)._replace(has_statistics=any(s.rule == Rule.STATISTIC for s in self.layout))

    def _merge(self, contribution: Contribution) -> None:
        self.weights[contribution.site] = contribution.weight
        self.sparse.add(contribution, self.layout)
        update = contribution.update
        factors = factors_of(update, self.layout) if update.sparse is not None else {}
        # A late statistic has drifted from an older anchor, so adding it could make a variance negative.
        stale = {index for index in update.tensors if contribution.late and self.layout[index].is_statistic_or_counter}
        others = {i: payload for i, payload in update.tensors.items() if i not in factors and i not in stale}
        self.dense.add(contribution._replace(update=Update(others)), self.layout)

    def _let_through(self) -> int:
        """Returns how many sites the guard has left out."""
        waiting, self.waiting = self.waiting, ()
        lengths: dict[int, Length] = {}
        for each in waiting:  # A site that was late has two.
            length = each.update.length(self.layout)
            lengths[each.site] = max(Length(length, each.batches), lengths.get(each.site, Length(0.0, 0)))
        trust = self.guard.trust(lengths, length_of_a_new_model(self.layout))
        self.notes += [Note("held back", share, site=site) for site, share in trust.items() if share < 1]
        for each in waiting:
            if trust[each.site]:
                self._merge(each._replace(weight=each.weight * trust[each.site]))
        return sum(not share for share in trust.values())


def largest_message(layout: Layout, sync: Sync, sites: int) -> int:
    """A bound on the mean of the bytes of an encoded drift and of a step."""
    moving = [index for index, segment in enumerate(layout) if segment.is_exchanged and not segment.frozen]
    dense = [layout[index] for index in moving if not (sync.sparse and layout[index].is_trained)]
    size = sum(codec_for(segment, sync).largest_size(segment.shape) for segment in dense)
    if not sync.densest:
        return size
    trained = [index for index in moving if layout[index].is_trained]
    allotment = Allotment(layout, trained, sync.densest)
    one = sum(largest_size(layout[i].size, allotment.count(layout[i], layout[i].shape)) for i in trained)
    summary = len(heterogeneity.places_in(layout)) // 4 + _SMALL_FIELDS
    return size + math.ceil(one * max(2, messages_a_site(sync, sites)) / 2) + summary
