"""A site's copy of a torch model: its weights, the anchor, and the reference that drift is measured from."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from mpifgm.compression import codec
from mpifgm.compression.codec import Packed
from mpifgm.compression.config import Sync
from mpifgm.compression.feedback import Encoder
from mpifgm.compression.segments import Segment, State, digest, padded
from mpifgm.errors import RunError
from mpifgm.learning.tensors import Tensors, backend, to_device, to_host

_SLICE = 1 << 18  # values subtracted at once, so that a drift test never holds a copy of the model


class TensorReplica:
    """A frozen segment has no anchor or reference until it first moves, here or at another site."""

    def __init__(self, module: nn.Module) -> None:
        self.tensors = Tensors(module)
        if not any(segment.monitored for segment in self.layout):
            raise RunError("The model has no parameters to train.")
        self.device = self.tensors[0].device
        self.encoder = Encoder(Sync(), backend(self.device))
        self.anchor: dict[int, torch.Tensor] = {}
        self.reference: dict[int, torch.Tensor] = {}
        self._aside: dict[int, torch.Tensor] | None = None
        self._left: dict[int, torch.Tensor] = {}  # the module's weights when they were set aside
        for index, segment in enumerate(self.layout):
            if not segment.frozen:
                self._track(index)

    @property
    def layout(self) -> list[Segment]:
        return self.tensors.layout

    def configure(self, sync: Sync) -> None:
        self.encoder.sync = sync

    def notice_thawed(self) -> None:
        for index in range(len(self.layout)):
            if index not in self.anchor and self.tensors.held(index).requires_grad:
                self._track(index)

    # Measuring the drift.

    def drift_norm2(self) -> float:
        lengths = [
            _distance(*pair).to(self.device)
            for index in self._monitored()
            for pair in zip(_slices(self._weights(index)), _slices(self.reference[index]), strict=True)
        ]
        norm2 = torch.stack(lengths).double().square().sum().item() if lengths else 0.0
        if not math.isfinite(norm2):
            raise RunError("its weights are no longer finite. Lower the learning rate, or check the data.")
        return norm2

    def projection(self, direction: Packed) -> float:
        along = length2 = 0.0
        for index in self._monitored():
            if index in direction:
                part = self._tensor(index, direction[index])
                along += torch.vdot(self._drift(index).flatten().float(), part.flatten().float()).item()
                length2 += part.square().sum().item()
        return along / math.sqrt(length2) if length2 else 0.0

    def sketch(self, rows: int, width: int, seed: int) -> np.ndarray:
        sums = torch.zeros(rows, 2 * width, device=self.device)
        for index in self._monitored():
            for number, part in enumerate(self._drift(index).flatten().float().split(_SLICE)):
                for row, buckets in enumerate(_buckets(rows, width, len(part), (seed, index, number))):
                    sums[row].index_add_(0, buckets.to(self.device, torch.int64), part.to(self.device))
        return to_host(sums[:, :width] - sums[:, width:])

    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        watched = [index for index in self._monitored() if not self.layout[index].frozen]
        anchor = np.concatenate([to_host(self.anchor[index]) for index in watched], None)
        return anchor, np.concatenate([to_host(self._drift(index)) for index in watched], None)

    # Exchanging it.

    def capture(self) -> Packed:
        packed = {}
        for index, drift in self._moved():
            packed[index] = self.encoder.encode(index, self.layout[index], drift)
            self.reference[index].copy_(self._weights(index))
        return packed

    def peek(self) -> Packed:
        return {
            index: codec.raw(to_host(drift if drift.dtype != torch.float64 else drift.float()))
            for index, drift in self._moved()
        }

    def apply(self, step: Packed) -> None:
        for index in sorted(step.keys() | self.anchor.keys()):
            if index not in self.anchor:
                self._track(index)
            if index in step:
                self.anchor[index] += self._tensor(index, step[index])
            segment = self.layout[index]
            # Running statistics are not carried over: anchor + drift could be a negative variance.
            carried = segment.monitored or segment.merge == "max"
            self._weights(index).copy_(self._drift(index).add_(self.anchor[index]) if carried else self.anchor[index])
            self.reference[index].copy_(self.anchor[index])

    def place(self, drift: Packed) -> None:
        for index in sorted(drift.keys() | self.anchor.keys()):
            if index not in self.anchor:
                self._track(index)
            offset = self._tensor(index, drift[index]) if index in drift else 0
            self._weights(index).copy_(self.anchor[index] + offset)

    def export(self, weight: float = 1.0) -> State:
        state = {}
        for index, segment in enumerate(self.layout):
            if not segment.frozen:
                values = self.tensors.widened(index, self._weights(index), copy=True)
                if segment.monitored and weight != 1:
                    values += (weight - 1) * self._drift(index)
                state[index] = to_host(self._finite(index, values))
        return state

    def adopt(self, state: State) -> None:
        for index, array in state.items():
            values = to_device(array, self.tensors[index].device)
            if self._aside is not None and index in self._aside:
                self._aside[index].copy_(values)
            else:
                self.tensors.write(index, values)
            if index in self.anchor:
                self.anchor[index] = self.tensors.widened(index, values, copy=True)
                self.reference[index] = self._weights(index).clone()

    # The anchor, for the runtime.

    def anchor_arrays(self) -> Iterator[np.ndarray]:
        for index in range(len(self.layout)):
            yield to_host(
                self.anchor[index] if index in self.anchor else self.tensors.widened(index, self.tensors[index])
            )

    def digest(self) -> bytes:
        return digest(self.anchor_arrays())

    def set_aside(self) -> None:
        """Work on a private copy of the weights. What the module's owner changes meanwhile is kept too."""
        if self._aside is None:
            self._aside, self._left = self._copy(), self._copy()

    def show_anchor(self) -> None:
        self.put_back()
        self._aside = self._copy()
        for index, anchor in self.anchor.items():
            self.tensors[index].copy_(anchor)

    def put_back(self) -> None:
        for index, weights in (self._aside or {}).items():
            live = self.tensors[index]
            if index in self._left and not torch.equal(live, self._left[index]):
                widen = functools.partial(self.tensors.widened, index)
                weights = widen(weights) + (widen(live) - widen(self._left[index]))
            live.copy_(weights)
        self._aside, self._left = None, {}

    def _copy(self) -> dict[int, torch.Tensor]:
        return {index: self.tensors[index].clone() for index in self.anchor}

    def regrow(self) -> None:
        """The module has grown: its new entries are shared as they stand."""
        self.tensors.layout = self.tensors.describe()
        for state in (self.anchor, self.reference):
            for index, old in state.items():
                state[index] = self.tensors[index].to(old.dtype, copy=True)
                state[index][tuple(map(slice, old.shape))] = old
        for index, residual in self.encoder.residuals.items():
            self.encoder.residuals[index] = to_device(padded(to_host(residual), self.layout[index].shape), self.device)

    def state_dict(self) -> dict[str, Any]:
        weights = {index: self._weights(index) for index in range(len(self.layout))}
        return {
            "weights": weights,
            "anchor": self.anchor,
            "reference": self.reference,
            "residuals": self.encoder.residuals,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for index, weights in state["weights"].items():
            self.tensors.write(index, weights)
        self.anchor, self.reference, self.encoder.residuals = (
            {index: tensor.to(self.tensors[index].device) for index, tensor in state[name].items()}
            for name in ("anchor", "reference", "residuals")
        )

    def _track(self, index: int) -> None:
        self.reference[index] = self.tensors[index].clone()
        self.anchor[index] = self.tensors.widened(index, self.tensors[index], copy=True)
        if self._aside is not None:
            self._aside[index] = self.tensors[index].clone()

    def _weights(self, index: int) -> torch.Tensor:
        return self._aside[index] if self._aside and index in self._aside else self.tensors[index]

    def _monitored(self) -> list[int]:
        return [index for index in sorted(self.anchor) if self.layout[index].monitored]

    def _drift(self, index: int) -> torch.Tensor:
        drift = self.tensors.widened(index, self._weights(index), copy=True)
        return drift.sub_(self.reference[index].to(drift.dtype))

    def _moved(self) -> Iterator[tuple[int, torch.Tensor]]:
        for index in sorted(self.anchor):
            if not torch.equal(self._weights(index), self.reference[index]):
                yield index, self._finite(index, self._drift(index))

    def _finite(self, index: int, values: torch.Tensor) -> torch.Tensor:
        if not math.isfinite(values.sum().item()):
            raise RunError(
                f"{self.layout[index].name} is no longer finite. Lower the learning rate, or check the data."
            )
        return values

    def _tensor(self, index: int, piece: codec.Piece) -> torch.Tensor:
        return to_device(codec.decode(piece), self.anchor[index].device)


def _distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.dist(a, b) if a.element_size() >= 4 else torch.dist(a.float(), b.float())


def _slices(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if tensor.numel() <= _SLICE:
        return (tensor,)
    return tensor.split(max(1, _SLICE * len(tensor) // tensor.numel()))


@functools.lru_cache(maxsize=64)
def _buckets(rows: int, width: int, count: int, key: tuple[int, ...]) -> torch.Tensor:
    """Each value's bucket in each row of a sketch; the upper half stands for a minus sign."""
    return torch.from_numpy(np.random.default_rng(key).integers(2 * width, size=(rows, count), dtype=np.int16))
