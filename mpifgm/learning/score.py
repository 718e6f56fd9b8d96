"""A model's loss and accuracy over some examples."""

from collections.abc import Mapping
from typing import NamedTuple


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
    names = sorted(
        (name for name in logged if "loss" in name.lower()), key=lambda name: ("train" not in name, len(name))
    )
    return logged[names[0]] if names else None
