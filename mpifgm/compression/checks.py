"""Checking a drift from a site that is not trusted, before any of it is used."""

from collections.abc import Mapping

import numpy as np

from mpifgm.compression.base import BadPayload, require
from mpifgm.compression.packed import SPARSE, Packed, typed
from mpifgm.compression.segments import Segment, offsets
from mpifgm.compression.sparse import Sparse

_LARGEST_VALUE = 1e18  # beyond it, squares and sums would not be finite


def check_drift(packed: Packed, segments: Mapping[int, Segment]) -> None:
    """Shapes are compared before anything is unpacked, so nothing expands beyond the model."""
    try:
        with np.errstate(all="ignore"):
            for index, fields in packed.items():
                values = _sparse(fields, segments) if index == SPARSE else _dense(fields, segments[index])
                require(not values.size or np.abs(values).max() < _LARGEST_VALUE, "a value is not finite")
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise BadPayload(f"a payload is damaged: {type(error).__name__}") from error


def _dense(fields: tuple[object, ...], segment: Segment) -> np.ndarray:
    payload = typed(fields)
    require(_same_shape(payload.shape, segment.shape), f"it does not fit {segment.name}")
    values = payload.values()
    require(
        values.dtype.kind in {"max": "i", "sum": "if", "mean": "f"}[segment.merge], "its numbers are of another kind"
    )
    return values.astype(np.float64) if values.dtype.kind == "i" or values.itemsize < 4 else values


def _sparse(fields: tuple[object, ...], segments: Mapping[int, Segment]) -> np.ndarray:
    layout = list(segments.values())
    payload, starts = typed(fields), offsets(layout)
    if not isinstance(payload, Sparse) or not _same_shape(payload.shape, (starts[-1],)):
        raise BadPayload("a sparse payload does not fit the model")
    entries = payload.entries()
    require(all(layout[index].compressible for index in entries.segments(starts)), "it touches a buffer")
    return entries.values


def _same_shape(shape: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    return all(type(side) is int for side in shape) and tuple(shape) == expected
