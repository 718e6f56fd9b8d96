"""The shared model at the coordinator: averaging, outer momentum, and the encoded step."""

from typing import ClassVar

import numpy as np

from mpifgm.compression.codec import Packed, decode, raw
from mpifgm.compression.config import Sync
from mpifgm.compression.feedback import Encoder
from mpifgm.compression.segments import Layout, State, padded
from mpifgm.protocols.base import Stateful


class Averager(Stateful):
    """`anchor` is None where the coordinator was never given the weights; most protocols need only drifts."""

    saved: ClassVar[tuple[str, ...]] = ("anchor", "balance", "velocity", "residuals")

    def __init__(self, layout: Layout, sync: Sync, anchor: State | None) -> None:
        self.layout, self.sync, self.anchor = layout, sync, anchor
        self.balance: State = {}
        self.velocity: State = {}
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

    def fold(self, drift: Packed) -> None:
        for index, piece in drift.items():
            segment = self.layout[index]
            values = padded(decode(piece), segment.shape)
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
        step = {}
        for index in sorted(self.balance):
            segment, change = self.layout[index], self._pop_mean(index, contributors)
            if segment.monitored and not final:
                self._accelerate(index, change)
            step[index] = self._encoder.encode(index, segment, change)
            if self.anchor is not None:
                self.anchor[index] += decode(step[index])  # what the sites will add, to the bit
        return step

    def threshold_unit(self) -> float:
        return 1.0

    def _pop_mean(self, index: int, contributors: int) -> np.ndarray:
        total = self.balance.pop(index)
        if self.layout[index].merge == "mean":
            total /= contributors
        return total

    def _accelerate(self, index: int, change: np.ndarray) -> None:
        """Nesterov's momentum, in place."""
        if self.sync.momentum:
            if index not in self.velocity:
                self.velocity[index] = np.zeros_like(change)
            velocity = self.velocity[index]
            velocity *= self.sync.momentum
            velocity += change
            change += self.sync.momentum * velocity
        change *= self.sync.outer_lr
