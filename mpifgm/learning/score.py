"""A model's loss and accuracy over some examples, and whether a site did better with the others than alone."""

from collections.abc import Mapping
from typing import NamedTuple

_SHOWN = ("auc", "accuracy", "rmse", "loss")  # The AUC says more than the accuracy where a class is rare.
_JUDGED = ("rmse", "loss")  # A log loss goes by the ranking, as the AUC does, and also by the base rate.
_SAME = 0.0005


class Score(NamedTuple):
    """Sums over examples, so that scores add."""

    examples: int = 0
    loss: float = 0.0
    classified: int = 0
    correct: int = 0

    def plus(self, other: "Score") -> "Score":
        return Score(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))  # type: ignore[arg-type]

    @property
    def mean_loss(self) -> float:
        return self.loss / self.examples if self.examples else float("nan")

    @property
    def accuracy(self) -> float:
        return self.correct / self.classified if self.classified else float("nan")


def latest_loss(score: Score | None, logged: Mapping[str, float]) -> float | None:
    """The training loss, or of the values that a script has logged, the one that is most likely that."""
    if score and score.examples:
        return score.mean_loss
    names = (name for name in logged if "loss" in name.lower())
    return logged.get(min(names, key=lambda name: ("train" not in name, len(name)), default=""))


class Gain(NamedTuple):
    measure: str
    together: float
    alone: float

    @property
    def verdict(self) -> str:
        change = self.alone - self.together
        if abs(change) <= _SAME * max(abs(self.alone), abs(self.together)):
            return "no change"
        return "gained" if change > 0 else "worse than alone"


def leading_measure(results: Mapping[str, float | None]) -> str | None:
    return next((name for name in _SHOWN if results.get(name) is not None), None)


def gain_of(results: Mapping[str, float]) -> Gain | None:
    """The results of the model that was trained alone have names that begin with `alone.`."""
    measure = next((name for name in _JUDGED if name in results and f"alone.{name}" in results), None)
    return Gain(measure, results[measure], results[f"alone.{measure}"]) if measure else None
