"""Checking a drift from a site that is not trusted, before any of it is used."""

from collections.abc import Mapping

import numpy as np

from mpifgm.compression.base import BadPayload, require
from mpifgm.compression.dense import inflate
from mpifgm.compression.segments import Rule, Segment, offsets
from mpifgm.compression.sparse import Relayed, Sparse
from mpifgm.compression.update import Payload, Update

_LARGEST_VALUE = 1e18  # Beyond it, squares and sums would not be finite.
_NUMBER_KINDS = {Rule.TRAINED: "f", Rule.STATISTIC: "f", Rule.COUNTER: "i", Rule.SUM: "if"}


def checked(update: Update, segments: Mapping[int, Segment]) -> Update:
    """The same update, with what was decoded kept for the merge.

    Shapes are compared before anything is unpacked, so nothing expands beyond the model.
    """
    try:
        with np.errstate(all="ignore"):
            for index, payload in update.tensors.items():
                _check_tensor(payload, segments[index])
            _check_extras(update, segments)
            return update if update.sparse is None else update._replace(sparse=_checked_sparse(update.sparse, segments))
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise BadPayload(f"a payload is damaged: {type(error).__name__}") from error


def _check_extras(update: Update, segments: Mapping[int, Segment]) -> None:
    if update.gauges is not None:
        adaptive, signs, slow = update.gauges
        values = sum(segment.size for segment in segments.values())
        require(min(adaptive, slow) >= 0 and 0 <= (signs.size if signs else 0) <= values, "its gauges do not fit")
        if signs:
            inflate(signs.data, signs.size, -15)
    if update.moments is not None:
        _, size, data = update.moments
        require(0 <= size <= sum(segment.size + 1 for segment in segments.values()), "its moments do not fit")
        inflate(data, size, -15)
    if (means := update.gradient_means) is not None:
        most = sum(segment.size for segment in segments.values() if segment.rule == Rule.STATISTIC)
        require(len(means.shape) == 1 and 0 < means.shape[0] <= most, "its gradient means do not fit")
        _check_finite(means.values())


def _check_tensor(payload: Payload, segment: Segment) -> None:
    require(payload.shape == segment.shape, f"it does not fit {segment.name}")
    values = payload.values()
    require(values.dtype.kind in _NUMBER_KINDS.get(segment.rule, ""), "its numbers are of another kind")
    _check_finite(values.astype(np.float64) if values.dtype.kind == "i" or values.itemsize < 4 else values)


def _checked_sparse(payload: Sparse | Relayed, segments: Mapping[int, Segment]) -> Sparse:
    layout = list(segments.values())
    starts = offsets(layout)
    if not isinstance(payload, Sparse) or payload.shape != (starts[-1],):
        raise BadPayload("a sparse payload does not fit the model")
    payload = payload.decoded()
    entries = payload.entries()
    require(all(layout[index].is_trained for index in entries.segments(starts)), "it touches a buffer")
    require(payload.norm2() < _LARGEST_VALUE**2, "a value is not finite")
    return payload


def _check_finite(values: np.ndarray) -> None:
    require(not values.size or np.abs(values).max() < _LARGEST_VALUE, "a value is not finite")
