"""Concept drift: which classes, features and labels a stream has at each point."""

from dataclasses import dataclass

import numpy as np
import torch

from mpifgm.data.base import Batch
from mpifgm.data.config import DataConfig
from mpifgm.data.transforms import with_hog

_EARLY_CLASSES = 0.6  # digits 0 to 5


@dataclass(frozen=True)
class Concept:
    classes: range | None = None  # all of them
    hog: bool = False
    relabelling: tuple[int, ...] = ()

    def rows(self, labels: np.ndarray) -> np.ndarray:
        return np.arange(len(labels)) if self.classes is None else np.flatnonzero(np.isin(labels, self.classes))

    def present(self, x: torch.Tensor, y: torch.Tensor) -> Batch:
        return with_hog(x) if self.hog else x, torch.tensor(self.relabelling)[y] if self.relabelling else y


def concept_at(position: float, config: DataConfig, classes: int, seed: int) -> Concept:
    """The concept once all sites together have seen `position` batches."""
    if config.drift == "none" or config.drift_at is None:
        return Concept()
    changes = int(position / config.drift_at + 1e-9)
    if config.drift == "relabel":
        dealt = np.random.default_rng([seed, changes]).permutation(classes)
        return Concept(relabelling=tuple(dealt.tolist()) if changes else ())
    early = max(1, round(classes * _EARLY_CLASSES))
    if not changes:
        return Concept(None if config.drift == "virtual" else range(early))
    later = range(early, classes) if config.drift == "sudden" else None
    return Concept(later, hog=config.drift in ("virtual", "hybrid"))
