"""Where a column's numbers lie, in a way that a few extreme cells cannot change.

A column's *reach* goes from its mean to its fifth value from either end. Its *bounds* lie half as far out again, and a
model's inputs are clipped to them. A value is *wild* if it is several times as far out, as a total is.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

_FEW = 5
MARGIN = 1.5
_WILD = 3.0  # This is a multiple of the distance to the bound.
_STEPS = 4  # Bounds are rounded outwards to this many steps a deviation, so that they give no cell away.

Bounds = tuple[float, float]


@dataclass
class Moments:
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # of the deviations from the mean

    @classmethod
    def of(cls, parts: list[tuple[int, float, float]]) -> Self:
        moments = cls()
        for part in parts:
            moments.absorb(*part)
        return moments

    def absorb(self, count: int, mean: float, squares: float) -> None:
        if total := self.count + count:
            gap = mean - self.mean
            self.squares += squares + gap**2 * self.count * count / total
            self.mean, self.count = self.mean + gap * count / total, total

    def add(self, values: np.ndarray) -> None:
        if len(values):
            self.absorb(len(values), float(values.mean()), float(values.var() * len(values)))

    @property
    def scale(self) -> float:
        deviation = math.sqrt(self.squares / max(1, self.count))
        return deviation if deviation > 1e-12 * abs(self.mean) else 1.0


class Spread:
    def __init__(self) -> None:
        self._inner, self._ends = Moments(), np.empty(0)  # The ends are kept out of the moments until all is seen.

    def add(self, values: np.ndarray) -> int:
        """Returns how many were numbers."""
        values = values[~np.isnan(values)] if np.isnan(values.sum()) else values
        self._ends = every = np.concatenate([self._ends, values])
        if len(every) > 2 * _FEW:
            every.partition((_FEW - 1, len(every) - _FEW))
            self._inner.add(every[_FEW:-_FEW])
            self._ends = np.concatenate([every[:_FEW], every[-_FEW:]])
        return len(values)

    def summary(self, least_rows: int, margin: float = MARGIN) -> dict[str, tuple[float, ...] | None]:
        """The mean of a few values would give them away."""
        ends, moments = np.sort(self._ends), Moments(**vars(self._inner))
        if moments.count + len(ends) < max(1, least_rows):
            return {"moments": (0, 0.0, 0.0), "bounds": None}
        skipped = min(_FEW - 1, (moments.count + len(ends)) // 12)
        moments.add(usual := ends[skipped : len(ends) - skipped])
        mean, step = moments.mean, moments.scale / _STEPS
        low, high = (math.ceil(margin * abs(end - mean) / step - 1e-6) * step for end in (usual[0], usual[-1]))
        outer, bounds = np.delete(ends, slice(skipped, len(ends) - skipped)), (mean - low, mean + high)
        moments.add(outer[~are_wild(outer, mean, bounds)])
        return {"moments": tuple(vars(moments).values()), "bounds": bounds}


def are_wild(values: np.ndarray, mean: float, bounds: Bounds) -> np.ndarray:
    return np.abs(values - mean) > _WILD * max(mean - bounds[0], bounds[1] - mean) + 1e-9 * abs(mean)


def widest(parts: list[Bounds | None]) -> Bounds:
    lows, highs = zip(*[part for part in parts if part] or [(0.0, 0.0)], strict=True)
    return min(lows), max(highs)
