"""A model's state as named segments, each with its own rules."""

import hashlib
import math
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from mpifgm.errors import Refusal

_STATISTIC = re.compile(r"(^|_)(running|moving|ema)(_|$)|(^|_)(mean|var|variance|std|avg)$|^cluster_size$")
_BATCH_COUNTER = "num_batches_tracked"


class Rule:
    """How a tensor's values at the sites become one. Every path that merges asks this."""

    TRAINED = "trained"  # It is monitored, compressed and averaged.
    STATISTIC = "statistic"  # It is averaged exactly.
    COUNTER = "counter"  # It advances by the largest change at any site.
    SUM = "sum"  # The sites' changes are added up.
    STATE = "state"  # It stays at each site, and the final model has one site's values.
    LOCAL = "local"  # It stays at each site for good.


class Segment(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str  # This is the type that the model holds it in.
    rule: str = Rule.TRAINED
    frozen: bool = False  # It does not move when the run starts, though it may later.
    embedding: bool = False
    aliases: tuple[str, ...] = ()  # A tied tensor has these names too.

    @property
    def is_trained(self) -> bool:
        return self.rule == Rule.TRAINED

    @property
    def is_exchanged(self) -> bool:
        return self.rule not in (Rule.STATE, Rule.LOCAL)

    @property
    def is_statistic_or_counter(self) -> bool:
        return self.rule in (Rule.STATISTIC, Rule.COUNTER)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def anchor_dtype(self) -> str:
        """Anchors and sums are never narrower than float32."""
        if not self.dtype.startswith(("float", "bfloat")):
            return "int64"
        return "float64" if self.dtype == "float64" else "float32"


Layout = Sequence[Segment]
State = dict[int, np.ndarray]  # by position in the layout; a segment that is absent is zero or unchanged


class Rules(NamedTuple):
    """The config's patterns, which give each tensor its rule.

    A buffer's type does not say how it may be merged. The mean of two pruning masks is no mask, and the sum of two
    queue pointers points nowhere. So a buffer is averaged only if it is known to be a statistic, or is named.
    """

    local: Sequence[str] = ()
    statistics: Sequence[str] = ()

    def of(self, name: str, is_real: bool, is_buffer: bool) -> str:
        if self.is_local(name):
            return Rule.LOCAL
        if not is_buffer:
            return Rule.TRAINED if is_real else Rule.STATE
        own_name, is_named = name.rpartition(".")[2], _matches(name, self.statistics)
        if is_real:
            return Rule.STATISTIC if is_named or _STATISTIC.search(own_name) else Rule.STATE
        return Rule.COUNTER if is_named or own_name == _BATCH_COUNTER else Rule.STATE

    def is_local(self, name: str) -> bool:
        return _matches(name, self.local)

    def check(self, layout: Layout) -> None:
        """A pattern with a slip in it would share what was meant to stay."""
        names = [segment.name for segment in layout]
        for key, patterns in self._asdict().items():
            for pattern in patterns:
                if pattern != "*" and not any(_matches(name, [pattern]) for name in names):
                    raise Refusal(
                        f"{key} has the pattern {pattern!r}, which matches no tensor. The model's have names such as "
                        f"{names[0]!r} and {names[-1]!r}."
                    )


def _matches(name: str, patterns: Sequence[str]) -> bool:
    """A module's name stands for all of its tensors."""
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)


def trained_size(layout: Layout) -> int:
    return sum(segment.size for segment in layout if segment.is_trained and not segment.frozen)


def anchor_bytes(layout: Iterable[Segment]) -> int:
    return sum(segment.size * np.dtype(segment.anchor_dtype).itemsize for segment in layout)


def ddp_bytes(parameters: int, sites: int, batches: float) -> float:
    """In each step, which is a batch at every site, a ring all-reduce sends 2(k − 1) models of 16 bits."""
    return 2 * (sites - 1) * 2 * parameters * batches / sites


def offsets(layout: Layout) -> np.ndarray:
    """Where each segment starts when all are laid end to end, and last where they end."""
    return np.cumsum([0, *(segment.size for segment in layout)])


def digest(arrays: Iterable[np.ndarray]) -> bytes:
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(np.ascontiguousarray(array).data)
    return hasher.digest()[:16]


def common_segments(layout: Layout) -> list[int]:
    """Those that all sites hold alike."""
    return [index for index, segment in enumerate(layout) if segment.rule != Rule.LOCAL]


def local_segments(layout: Layout) -> set[int]:
    return {index for index, segment in enumerate(layout) if segment.rule == Rule.LOCAL}


def checksum(*arrays: np.ndarray) -> bytes:
    """A digest that is short enough to send for each tensor."""
    return digest(arrays)[:8]


def digest_of(state: State, layout: Layout) -> bytes:
    return digest(state[index] for index in common_segments(layout))


def padded(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """`array` grown to `shape` with zeros."""
    if array.shape == tuple(shape):
        return array
    return np.pad(array, [(0, new - old) for old, new in zip(array.shape, shape, strict=True)])


def first_difference(ours: Layout, theirs: Layout, rules_too: bool = False) -> tuple[str, str] | None:
    """The first tensor in which two layouts differ, as each side has it."""
    for index in range(max(len(ours), len(theirs))):
        sides = [
            f"{side[index].name} {side[index].dtype}{list(side[index].shape)}" if index < len(side) else "nothing"
            for side in (ours, theirs)
        ]
        if sides[0] != sides[1]:
            return sides[0], sides[1]
        if rules_too and ours[index].rule != theirs[index].rule:
            return f"{sides[0]} as {ours[index].rule}", f"it as {theirs[index].rule}"
    return None
