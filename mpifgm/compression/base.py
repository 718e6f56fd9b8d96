"""What every codec is built from.

A *payload* is a named tuple of plain values, so that it travels and is stored as it stands. Its `nbytes` are those on
the wire, or slightly more, and a codec's `largest_size` bounds them. Its `values` have the same bits on every host,
because all ranks add a shared step to their anchors.
"""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from mpifgm.errors import ProtocolError

Array = Any  # of numpy or of torch, as its `Backend` says
_LONG_ROW, _SAMPLED, _MARGIN = 1 << 15, 512, 1.2  # A sample has this many chosen values, which errs by a twentieth.


class Form(IntEnum):
    """A payload's first field. Checkpoints hold these numbers."""

    RAW = 0
    QUANTISED = 1
    FACTORED = 2
    DEFLATED = 3
    SPARSE = 4
    TILED = 6
    SUMMED = 7


class BadPayload(ProtocolError):
    """A payload does not hold what it says, or does not fit its target."""


def _largest(magnitudes: np.ndarray, count: int) -> np.ndarray:
    """The places in each row come in rising order. numpy finds a threshold several times sooner than a top-k."""
    size = magnitudes.shape[-1]
    if not count:
        return np.empty((*magnitudes.shape[:-1], 0), np.int64)
    # As integers, magnitudes keep their order, and one that is not a number is the largest.
    rows = np.ascontiguousarray(magnitudes).reshape(-1, size).view(f"i{magnitudes.itemsize}")
    if size >= _LONG_ROW and count >= _SAMPLED and 4 * count <= size:
        return np.array([_largest_in(row, count) for row in rows]).reshape(*magnitudes.shape[:-1], count)
    return _largest_of_each(rows, count).reshape(*magnitudes.shape[:-1], count)


def _largest_of_each(rows: np.ndarray, count: int) -> np.ndarray:
    size = rows.shape[1]
    least = np.partition(rows, size - count)[:, size - count, None].copy()
    is_chosen = rows >= least
    if np.count_nonzero(is_chosen) > len(rows) * count:
        for row, threshold, chosen in zip(rows, least, is_chosen, strict=True):
            if surplus := np.count_nonzero(chosen) - count:
                chosen[np.flatnonzero(row == threshold)[-surplus:]] = False
    return np.flatnonzero(is_chosen).reshape(-1, count) - size * np.arange(len(rows))[:, None]


def _largest_in(row: np.ndarray, count: int) -> np.ndarray:
    """A sample gives a threshold that a few too many pass, and only those are compared."""
    sample = row[:: count // _SAMPLED | 1]
    rank = len(sample) - math.ceil(_MARGIN * count * len(sample) / len(row))
    candidates = np.flatnonzero(row >= np.partition(sample, rank)[rank])
    if len(candidates) < count:
        candidates = np.arange(len(row))
    return candidates[_largest_of_each(row[candidates][None], count)[0]]


class Backend(NamedTuple):
    """An array library, and the ways between its arrays and numpy's."""

    xp: Any = np
    to_host: Callable[[Array], np.ndarray] = np.asarray
    from_host: Callable[[np.ndarray], Array] = np.asarray
    largest: Callable[[Array, int], Array] = _largest  # the positions of that many, in any order


HOST = Backend()


class Encoded(NamedTuple):
    payload: Any
    sent: Array  # what the payload stands for, on the device that encoded it


def require(condition: object, fault: str) -> None:
    if not condition:
        raise BadPayload(f"a payload is damaged: {fault}")
