"""The values that a loop logs, held until they have left the device and the loop is between batches."""

from collections import deque
from collections.abc import Callable, Mapping

import numpy as np
import torch

from mpifgm.api.loop import Number
from mpifgm.errors import Refusal
from mpifgm.records.files import LONGEST_METRIC_NAME
from mpifgm.runtime.node import say
from mpifgm.tensors.devices import OnTheirWay
from mpifgm.tensors.module import local

_COMPARED, _RISE = 5, 1.5  # The medians of this many first and last values may differ by this factor.


def check(values: Mapping[str, Number]) -> None:
    for name, value in values.items():
        if not isinstance(name, str) or not 0 < len(name.encode()) <= LONGEST_METRIC_NAME:
            raise Refusal(f"site.log: {name!r} is no name for a metric. Use text of 1 to {LONGEST_METRIC_NAME} bytes.")
        if not (value.numel() == 1 if isinstance(value, torch.Tensor) else _is_one_number(value)):
            raise Refusal(f"site.log: {name!r} is not one number. Log a number, or a tensor with one value.")


def _is_one_number(value: object) -> bool:
    return hasattr(value, "__float__") and not getattr(value, "ndim", 0)


class Metrics:
    def __init__(self, write: Callable[[str, float, int], None]) -> None:
        self._write = write
        self._held: deque[tuple[int, list[str], OnTheirWay]] = deque()
        self._losses: dict[str, tuple[list[float], deque[float]]] = {}

    def add(self, values: Mapping[str, Number], batch: int) -> None:
        copies = [
            local(value).to(torch.float32, copy=True) if isinstance(value, torch.Tensor) else _scalar(value)
            for value in values.values()
        ]
        self._held.append((batch, list(values), OnTheirWay(copies)))

    def write(self, everything: bool = False) -> None:
        while self._held and (everything or self._held[0][2].have_arrived()):
            batch, names, values = self._held.popleft()
            for name, array in zip(names, values.arrays(), strict=True):
                self._write(name, array.item(), batch)
                if "loss" in name.lower():
                    first, last = self._losses.setdefault(name, ([], deque(maxlen=_COMPARED)))
                    (first if len(first) < _COMPARED else last).append(array.item())

    def say_doubts(self, site: int) -> None:
        """The losses that the script has logged may speak against the model."""
        for name, (first, last) in self._losses.items():
            start, end = np.median(first), np.median(last or first[-1:])
            if not np.isfinite(end) or (len(last) == _COMPARED and end > _RISE * start > 0):
                change = f"the logged {name} went from {start:.4g} to {end:.4g}"
                say(f"warning: at site {site}, {change}. Check the final model before you use it")


def _scalar(value: float) -> torch.Tensor:
    return torch.tensor(float(value), dtype=torch.float64, device="cpu")
