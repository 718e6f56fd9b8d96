"""The shared model at the coordinator: averaging, outer momentum, and the encoded step."""

import math
import operator
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from mpifgm.compression import sparse
from mpifgm.compression.base import HOST, Form, require
from mpifgm.compression.config import FADING, Sync
from mpifgm.compression.dense import raw
from mpifgm.compression.feedback import Encoder
from mpifgm.compression.packed import SPARSE, Packed, by_segment, entries_of, typed_sparse
from mpifgm.compression.segments import Layout, Segment, State, offsets, padded
from mpifgm.compression.sparse import NO_ENTRIES, Entries, Relayed
from mpifgm.protocols.base import Stateful

_TRUSTED_COSINES = (0.1, 0.9)  # between the mean drift and the velocity: not at all, and in full
_UNSENT_MESSAGES = 32
_FULL_WEIGHT_SITES = 4  # sparse payloads seldom overlap, so more of them than this would add up to too long a step


class Averager(Stateful):
    """`anchor` is None where the coordinator was never given the weights; most protocols need only drifts."""

    saved: ClassVar[tuple[str, ...]] = ("anchor", "balance", "velocity", "residuals", "heard", "unsent", "folded")

    def __init__(self, layout: Layout, sync: Sync, anchor: State | None) -> None:
        self.layout, self.sync, self.anchor = layout, sync, anchor
        self.balance: State = {}
        self.velocity: State = {}
        self.heard: Sequence[tuple[int, Sequence[Any]]] = ()  # this round's sparse payloads, by site
        self.unsent: Sequence[np.ndarray] = NO_ENTRIES  # what was left out of their sums
        self.sizes: dict[int, int] = {}  # each site's ranks, which train on that many times the examples
        self.folded: set[int] = set()
        self._encoder = Encoder(sync)

    @property
    def residuals(self) -> State:
        return self._encoder.residuals

    @residuals.setter
    def residuals(self, residuals: State) -> None:
        self._encoder.residuals = residuals

    def reshape(self, layout: Layout, anchor: State) -> None:
        """The model has grown. Whatever was collected counts as zero in the new places."""
        self.layout, self.anchor = layout, anchor
        for state in (self.balance, self.velocity, self.residuals):
            state.update({index: padded(values, layout[index].shape) for index, values in state.items()})

    def forget_round(self) -> None:
        self.balance, self.heard, self.folded = {}, (), set()

    @property
    def sent_segments(self) -> dict[int, Segment]:
        return dict(enumerate(self.layout))

    def fold(self, drift: Packed, site: int = 0) -> None:
        """A drift that comes late is folded under minus its site, so that a relay takes it to that site too."""
        self.folded.add(abs(site))
        weight = self._weight(site)
        if SPARSE in drift:
            self.heard = (*self.heard, (site, drift[SPARSE]))
        for index, payload in by_segment(drift).items():
            segment = self.layout[index]
            require(len(payload.shape) == len(segment.shape), f"it does not fit {segment.name}")
            require(all(map(operator.le, payload.shape, segment.shape)), f"it is larger than {segment.name}")
            values = padded(payload.values(), segment.shape)  # a model may have grown since
            if weight != 1 and segment.merge == "mean":
                values = values * np.float32(weight)
            if index not in self.balance:
                self.balance[index] = values.astype(segment.anchor_dtype)
            elif segment.merge == "max":
                np.maximum(self.balance[index], values, out=self.balance[index])
            else:
                self.balance[index] += values

    def balance_norm2(self) -> float:
        parts = (self.balance[index] for index in sorted(self.balance) if self.layout[index].monitored)
        return sum(float(np.vdot(part, part)) for part in parts)

    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.anchor is not None
        watched = [i for i, segment in enumerate(self.layout) if segment.monitored and not segment.frozen]
        balance = [self.balance.get(i, np.zeros_like(self.anchor[i])) for i in watched]
        return np.concatenate([self.anchor[i] for i in watched], None), np.concatenate(balance, None)

    def take_mean(self, contributors: int) -> Packed:
        """The mean of the balance, which is emptied, as precise as the drifts were sent. The anchor stays."""
        means = {index: self._pop_mean(index, contributors) for index in sorted(self.balance)}
        return {index: raw(mean.astype("f4") if mean.dtype == "f8" else mean) for index, mean in means.items()}

    def step(self, contributors: int, final: bool) -> Packed:
        step: Packed = self._sparse_step() if self.heard else {}
        trust = self._trust()
        total, self.folded = contributors * float(np.mean([*map(self._weight, self.folded)] or 1)), set()
        for index in sorted(self.balance):
            segment, change = self.layout[index], self._pop_mean(index, total)
            if segment.monitored and not final:
                self._accelerate(index, change, trust)
            step[index] = payload = self._encoder.encode(index, segment, change)
            if self.anchor is not None:
                payload.add_to(self.anchor[index])  # what the sites will add, to the bit
        return step

    def threshold_unit(self) -> float:
        return 1.0

    def _weight(self, site: int) -> float:
        return self.sizes[abs(site)] / max(self.sizes.values()) if abs(site) in self.sizes else 1.0

    def _sparse_step(self) -> Packed:
        """Its cost follows the payloads, and not the model."""
        weights = tuple(self._weight(site) for site, _ in self.heard)
        relayed, self.heard = typed_sparse((Form.RELAYED, self.heard, weights if min(weights) < 1 else ())), ()
        assert isinstance(relayed, Relayed)
        step: Packed = {SPARSE: relayed if self.sync.relay else self._largest_of(relayed)}
        if self.anchor is not None:
            entries, starts = entries_of(step), offsets(self.layout)
            for index, anchor in self.anchor.items():
                entries.within(starts[index], starts[index + 1]).add_to(anchor)
        return step

    def _largest_of(self, relayed: Relayed) -> sparse.Sparse:
        """As many of each segment's values as one site sent. The next largest wait for later rounds."""
        parts, starts = relayed.weighted(), offsets(self.layout)
        counts = np.max([np.diff(np.searchsorted(part.positions, starts)) for part in parts], 0)
        weight = min(1.0, math.sqrt(_FULL_WEIGHT_SITES / len(parts)))
        sent, unsent = [], []
        for start, stop, count in zip(starts[:-1][counts > 0], starts[1:][counts > 0], counts[counts > 0], strict=True):
            mean = Entries.combined([part.within(start, stop) for part in parts], mean=True)
            earlier = Entries(*self.unsent).within(start, stop)
            places, values = Entries.combined([mean.scaled(weight), earlier.scaled(FADING)])
            chosen = HOST.largest(np.abs(values), count)
            sent.append(Entries(start + places[chosen], sparse.signed(values[chosen])))
            values[chosen] -= sent[-1].values
            kept = np.zeros(len(values), bool)
            kept[HOST.largest(np.abs(values), min(len(values), _UNSENT_MESSAGES * count))] = True
            unsent.append(Entries(start + places[kept], values[kept]))
        self.unsent = Entries.joined(unsent)
        return sparse.pack((int(starts[-1]),), Entries.joined(sent))

    def _trust(self) -> float:
        """The share of the momentum to take: all where the sites go on the way that they were going, none where they
        turn away, as they do when the rate is near its limit, steps come late, or there is nothing left to learn."""
        if not self.sync.cautious:
            return 1.0
        pairs = [(self.balance[index], self.velocity[index]) for index in sorted(self.balance.keys() & self.velocity)]
        along, new, old = (sum(float(np.vdot(p[a], p[b])) for p in pairs) for a, b in ((0, 1), (0, 0), (1, 1)))
        return float(np.interp(along / math.sqrt(new * old), _TRUSTED_COSINES, (0, 1))) if new * old else 0.0

    def _pop_mean(self, index: int, contributors: float) -> np.ndarray:
        total = self.balance.pop(index)
        if self.layout[index].merge == "mean":
            total /= contributors
        return total

    def _accelerate(self, index: int, change: np.ndarray, trust: float) -> None:
        """Nesterov's momentum, in place."""
        if self.sync.momentum:
            if index not in self.velocity:
                self.velocity[index] = np.zeros_like(change)
            velocity = self.velocity[index]
            velocity *= self.sync.momentum
            velocity += change
            change += trust * self.sync.momentum * velocity
        change *= self.sync.outer_lr
