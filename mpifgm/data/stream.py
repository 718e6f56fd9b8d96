"""A site's batches and the held-out ones, with their augmentation, and with what concept drift makes of them."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from mpifgm.data.base import Batch, Examples, Schema
from mpifgm.data.config import DataConfig
from mpifgm.errors import Refusal

_EARLY_CLASSES = 0.6  # digits 0 to 5
_EVALUATION_BATCH = 250
_ORDER, _AUGMENTATION = range(2)
# Strengths, in coordinates from -1 to 1.
SHEAR, ZOOM, SHIFT, PERSPECTIVE, ELASTIC = 0.25, 0.12, 0.1, 0.15, 0.08
FIELD = 4
HOG_CELLS, HOG_ORIENTATIONS = 4, 9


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


class Concepts:
    """A set of examples, seen through the concept of any point in the run."""

    def __init__(self, examples: Examples, config: DataConfig, schema: Schema, seed: int) -> None:
        self.source, self.config, self.schema, self.seed = examples, config, schema, seed
        self._rows: dict[range | None, np.ndarray] = {None: np.arange(len(examples), dtype=np.uint32)}
        wants_images = config.augment or config.augmented_test or config.drift in ("virtual", "hybrid")
        if wants_images and len(schema.shape) != 3:
            raise Refusal(
                "data.augment, data.augmented_test and the virtual and hybrid drifts need images, "
                f"but these examples have shape {tuple(schema.shape)}. Turn them off."
            )
        if config.drift != "none" and len(schema.classes) < 2:
            raise Refusal('data.drift needs at least two classes. Set it to "none".')

    def at(self, position: float) -> tuple[Concept, np.ndarray]:
        concept = concept_at(position, self.config, len(self.schema.classes), self.seed)
        if concept.classes not in self._rows:
            parts = in_parts(self._rows[None])
            labels = np.concatenate([self.source.take(rows)[1].numpy() for rows in parts])
            self._rows[concept.classes] = concept.rows(labels)
        return concept, self._rows[concept.classes]


class ShardStream:
    """Shuffled passes over a shard. A batch depends only on its number, so a resume needs nothing else."""

    def __init__(self, concepts: Concepts, site: int, share: float, member: int = 0, ranks: int = 1) -> None:
        self.concepts, self.site, self.share, self._member, self._ranks = concepts, site, share, member, ranks
        self.examples = len(concepts.source)
        self._shuffled: tuple[tuple[int, int], np.ndarray] = ((-1, 0), np.empty(0))
        for position in (0, concepts.config.drift_at or 0):
            if not len(concepts.at(position)[1]):
                raise Refusal(
                    f"Site {site} has no training examples{' after the drift' if position else ''}. "
                    "Use fewer sites, more data or another data.partition."
                )

    def batch(self, number: int) -> Batch:
        concept, rows = self.concepts.at(number / self.share)
        number = number * self._ranks + self._member
        size = min(self.concepts.config.batch_size, len(rows))
        sweep, start = divmod(number * size, len(rows))
        chosen = self._order(sweep, len(rows))[start : start + size]
        if len(chosen) < size:
            chosen = np.concatenate([chosen, self._order(sweep + 1, len(rows))[: size - len(chosen)]])
        x, y = self.concepts.source.take(rows[chosen])
        if self.concepts.config.augment:
            x = augment(x, self._random(_AUGMENTATION, number))
        return concept.present(x, y)

    def _order(self, sweep: int, count: int) -> np.ndarray:
        if self._shuffled[0] != (sweep, count):
            self._shuffled = (sweep, count), shuffled(count, self._random(_ORDER, sweep))
        return self._shuffled[1]

    def _random(self, purpose: int, number: int) -> np.random.Generator:
        return np.random.default_rng([self.concepts.seed, self.site, purpose, number])


def held_out_batches(concepts: Concepts, position: float) -> Iterator[Batch]:
    concept, rows = concepts.at(position)
    wanted = concepts.config.augmented_test
    random = np.random.default_rng(0)
    # The scores of a long text over a large vocabulary fill memory, so it goes in batches as in training.
    size = concepts.config.batch_size if concepts.schema.vocabulary else _EVALUATION_BATCH
    for part in in_parts(np.resize(rows, wanted) if wanted and len(rows) else rows, size):
        x, y = concepts.source.take(part)
        yield concept.present(augment(x, random) if wanted else x, y)


def in_parts(rows: np.ndarray, size: int = _EVALUATION_BATCH) -> Iterator[np.ndarray]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


def shuffled(count: int, random: np.random.Generator) -> np.ndarray:
    """What `random.permutation` gives, in half the memory. A large corpus has millions of rows."""
    order = np.arange(count, dtype=np.int32 if count < 2**31 else np.int64)
    random.shuffle(order)
    return order


def augment(images: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
    """Shear, crop, perspective skew and elastic distortion, each on half of the images, resampled once."""
    count, _, height, width = images.shape
    sheared, cropped, skewed, distorted = random.random((4, count, 1)) < 0.5
    matrix = np.tile(np.eye(3), (count, 1, 1))
    matrix[:, [0, 1], [1, 0]] = sheared * random.uniform(-SHEAR, SHEAR, (count, 2))
    matrix[:, :2] *= 1 - (cropped * random.uniform(0, ZOOM, (count, 1)))[..., None]
    matrix[:, :2, 2] = cropped * random.uniform(-SHIFT, SHIFT, (count, 2))
    matrix[:, 2, :2] = skewed * random.uniform(-PERSPECTIVE, PERSPECTIVE, (count, 2))
    field = distorted[..., None] * random.uniform(-ELASTIC, ELASTIC, (count, 2, FIELD**2))

    points, interpolation = _grid(height, width)
    moved = torch.from_numpy(matrix).float() @ points
    grid = moved[:, :2] / moved[:, 2:] + torch.from_numpy(field).float() @ interpolation
    grid = grid.transpose(1, 2).reshape(count, height, width, 2)
    return functional.grid_sample(images, grid, align_corners=True)


@functools.cache
def _grid(height: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Homogeneous pixel coordinates, and the matrix that spreads a coarse field over the pixels."""
    y, x = torch.meshgrid(torch.linspace(-1, 1, height), torch.linspace(-1, 1, width), indexing="ij")
    basis = torch.eye(FIELD**2).view(-1, 1, FIELD, FIELD)
    spread = functional.interpolate(basis, (height, width), mode="bicubic", align_corners=True)
    return torch.stack([x, y, torch.ones_like(x)]).flatten(1), spread.flatten(1)


def with_hog(images: torch.Tensor) -> torch.Tensor:
    """The flattened pixels, followed by a unit-length histogram of gradient directions for each cell."""
    count, _, height, width = images.shape
    grey = functional.pad(images.mean(1), (1, 1, 1, 1))
    dx, dy = grey[:, 1:-1, 2:] - grey[:, 1:-1, :-2], grey[:, 2:, 1:-1] - grey[:, :-2, 1:-1]
    direction = (torch.atan2(dy, dx) * (HOG_ORIENTATIONS / math.pi) + HOG_ORIENTATIONS).long()
    rows, columns = (torch.arange(side) * HOG_CELLS // side for side in (height, width))
    bins = (rows[:, None] * HOG_CELLS + columns) * HOG_ORIENTATIONS + direction % HOG_ORIENTATIONS
    histograms = torch.zeros(count, HOG_CELLS**2 * HOG_ORIENTATIONS)
    histograms.scatter_add_(1, bins.flatten(1), torch.hypot(dx, dy).flatten(1))
    cells = functional.normalize(histograms.view(count, -1, HOG_ORIENTATIONS), dim=2, eps=1e-3)
    return torch.cat([images.flatten(1), cells.flatten(1)], 1)
