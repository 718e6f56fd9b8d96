"""A model's state as named segments, each with its own rules."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np


class Segment(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str  # as the model holds it
    merge: Literal["mean", "sum", "max"] = "mean"
    monitored: bool = True  # counts towards the drift, and gets outer momentum
    compressible: bool = True
    frozen: bool = False  # when the run starts
    embedding: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def anchor_dtype(self) -> str:
        """Anchors and sums are never narrower than float32."""
        if self.merge == "max":
            return "int64"
        return "float64" if self.dtype == "float64" else "float32"


Layout = Sequence[Segment]
State = dict[int, np.ndarray]  # by position in the layout; a segment that is absent is zero or unchanged


def trained_size(layout: Layout) -> int:
    return sum(segment.size for segment in layout if segment.monitored and not segment.frozen)


def offsets(layout: Layout) -> np.ndarray:
    """Where each segment starts when all are laid end to end, and last where they end."""
    return np.cumsum([0, *(segment.size for segment in layout)])


def digest(arrays: Iterable[np.ndarray]) -> bytes:
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(np.ascontiguousarray(array).data)
    return hasher.digest()[:16]


def digest_of(state: State) -> bytes:
    return digest(state[index] for index in sorted(state))


def padded(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """`array` grown to `shape` with zeros."""
    if array.shape == tuple(shape):
        return array
    return np.pad(array, [(0, new - old) for old, new in zip(array.shape, shape, strict=True)])


def first_difference(ours: Layout, theirs: Layout) -> tuple[str, str] | None:
    """The first tensor in which two layouts differ, as each side has it."""
    for index in range(max(len(ours), len(theirs))):
        sides = [
            f"{side[index].name} {side[index].dtype}{list(side[index].shape)}" if index < len(side) else "nothing"
            for side in (ours, theirs)
        ]
        if sides[0] != sides[1]:
            return sides[0], sides[1]
    return None
