"""Whether a site did better with the others than alone."""

from collections.abc import Mapping
from typing import NamedTuple

# The first of these that a site has is compared. The AUC says more than the accuracy where a class is rare.
_MEASURES = {"auc": 1, "accuracy": 1, "rmse": -1, "loss": -1}
_SAME = 0.0005


class Gain(NamedTuple):
    measure: str
    together: float
    alone: float

    @property
    def verdict(self) -> str:
        change = (self.together - self.alone) * _MEASURES[self.measure]
        if abs(change) <= _SAME * max(abs(self.alone), abs(self.together)):
            return "no change"
        return "gained" if change > 0 else "worse than alone"


def leading_measure(results: Mapping[str, float | None]) -> str | None:
    return next((name for name in _MEASURES if results.get(name) is not None), None)


def gain_of(results: Mapping[str, float]) -> Gain | None:
    """The results of the model that was trained alone have names that begin with `alone.`."""
    measure = next((name for name in _MEASURES if name in results and f"alone.{name}" in results), None)
    return Gain(measure, results[measure], results[f"alone.{measure}"]) if measure else None
