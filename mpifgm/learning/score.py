"""A model's loss and accuracy over some examples."""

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
