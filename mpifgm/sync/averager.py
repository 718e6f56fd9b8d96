"""The shared model at the coordinator. It weighs each site's drift, and hands it to the merges."""

from typing import ClassVar

import numpy as np

from mpifgm.compression.dense import raw
from mpifgm.compression.segments import Layout, Segment, State, trained_size
from mpifgm.compression.sparse import largest_size
from mpifgm.compression.update import SharedStep, Update, joined
from mpifgm.protocols.base import Rate, Stateful
from mpifgm.sync.base import Contribution, Merge, Round
from mpifgm.sync.config import Sync
from mpifgm.sync.dense import DenseMerge, codec_for
from mpifgm.sync.rate import rate_for
from mpifgm.sync.sparse import SparseMerge


class Averager(Stateful):
    """`anchor` is None where the coordinator was never given the weights, as most protocols need only drifts."""

    saved: ClassVar[tuple[str, ...]] = ("anchor", "dense", "sparse", "weights")

    def __init__(self, layout: Layout, sync: Sync, anchor: State | None) -> None:
        self.layout, self.sync, self.anchor = layout, sync, anchor
        self.dense, self.sparse = DenseMerge(sync), SparseMerge(sync)
        self._merges: tuple[Merge, ...] = self.dense, self.sparse
        self.ranks: dict[int, int] = {}  # A site of several ranks trains on that many times the examples.
        self.weights: dict[int, float] = {}  # These are the weights of the sites that this round has heard.

    @property
    def sent_segments(self) -> dict[int, Segment]:
        return dict(enumerate(self.layout))

    def add(self, update: Update, site: int = 0, late: bool = False) -> None:
        self.weights[site] = self.ranks[site] / max(self.ranks.values()) if site in self.ranks else 1.0
        for merge in self._merges:
            merge.add(Contribution(update, site, self.weights[site], late), self.layout)

    def step(self, contributors: int, final: bool, sites: int = 1) -> SharedStep:
        # Some protocols count sites that have not moved, and those weigh as the others do on average.
        total_weight = contributors * float(np.mean([*self.weights.values()] or 1))
        steps = [merge.finish(Round(self.layout, self.anchor, total_weight, sites, final)) for merge in self._merges]
        self.weights = {}
        own_parts = {site: part for step in steps for site, part in step.own_parts.items()}
        return SharedStep(joined([step.update for step in steps]), own_parts)

    def rate(self, sites: int) -> Rate:
        return rate_for(self.sync, sites, trained_size(self.layout))

    def threshold_unit(self) -> float:
        return 1.0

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

    def forget_round(self) -> None:
        self.weights = {}
        for merge in self._merges:
            merge.forget_round()


def largest_message(layout: Layout, sync: Sync, sites: int) -> int:
    """A bound on the mean of the bytes of an encoded drift and of a step."""
    moving = [segment for segment in layout if segment.is_exchanged and not segment.frozen]
    dense = [segment for segment in moving if not (sync.sparse and segment.is_trained)]
    size = sum(codec_for(segment, sync).largest_size(segment.shape) for segment in dense)
    if sync.density:
        one = sum(largest_size(segment.shape, sync.density) for segment in moving if segment.is_trained)
        size += one * max(2, sites) // 2 if sync.relays(sites) else one
    return size
