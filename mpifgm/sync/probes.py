"""The ways in which some protocols look at a site's drift, beyond its length. Each waits for the device."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch

from mpifgm.compression.dense import raw
from mpifgm.compression.segments import State, offsets
from mpifgm.compression.update import Update
from mpifgm.sync import drift
from mpifgm.sync.dense import check_finite
from mpifgm.tensors.copies import Copies
from mpifgm.tensors.devices import to_device, to_host


class DriftProbes:
    """A site that is away has no drift to show."""

    def __init__(self, copies: Copies, is_present: Callable[[], bool]) -> None:
        self._copies, self._is_present = copies, is_present

    def projection(self, direction: Update) -> float:
        along = length2 = 0.0
        dense, entries, starts = direction.tensors, direction.entries(), offsets(self._copies.layout)
        with self._copies.workplace():
            for index, moved in self._drifts(self._copies.trained()):
                if index in dense:
                    part = to_device(dense[index].values(), moved.device)
                else:
                    places, values = entries.within(starts[index], starts[index + 1])
                    part, moved = to_device(values, moved.device), moved.flatten()[to_device(places, moved.device)]
                along += torch.vdot(moved.flatten().float(), part.flatten().float()).item()
                length2 += part.square().sum().item()
        return along / math.sqrt(length2) if length2 else 0.0

    def sketch(self, rows: int, width: int, seed: int) -> np.ndarray:
        with self._copies.workplace():
            return drift.sketch(self._drifts(self._copies.trained()), rows, width, seed, self._copies.device)

    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        copies = self._copies
        watched = [index for index in copies.trained() if not copies.layout[index].frozen]
        with copies.workplace():
            anchor = np.concatenate([to_host(copies.anchor[index]) for index in watched], None)
            moved = [to_host(values) for _, values in self._drifts(watched)]
        return anchor, np.concatenate(moved, None) if moved else np.zeros_like(anchor)

    def exact_drift(self) -> Update:
        payloads = {}
        with self._copies.workplace():
            for index, values in self._drifts(self._copies.shared()):
                if values.any():
                    payloads[index] = raw(
                        self._on_host(index, values.float() if values.is_floating_point() else values)
                    )
        return Update(payloads)

    def weights(self, drift_weight: float) -> State:
        """The reference plus that many times the drift."""
        copies, state = self._copies, {}
        own = set(copies.shared()) if self._is_present() else set()
        with copies.workplace():
            for index, segment in enumerate(copies.layout):
                if segment.is_exchanged and not segment.frozen:
                    source = copies.tensors[index] if index in own else copies.anchor[index]
                    values = copies.tensors.widened(index, source, copy=True)
                    if segment.is_trained and drift_weight != 1 and index in own:
                        values += (drift_weight - 1) * copies.drift(index)
                    state[index] = self._on_host(index, values)
        return state

    def _drifts(self, indices: list[int]) -> Iterator[tuple[int, torch.Tensor]]:
        return ((index, self._copies.drift(index)) for index in indices if self._is_present())

    def _on_host(self, index: int, values: torch.Tensor) -> np.ndarray:
        check_finite(self._copies.layout[index].name, values.sum().item())
        return to_host(values)
