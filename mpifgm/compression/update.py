"""What travels in a round: a site's drift on the way up, and on the way down the step and the codec's next rate.

A drift from a site that is not trusted is `checked` before any of it is used.
"""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple

import numpy as np

from mpifgm.compression.base import BadPayload, Form, require
from mpifgm.compression.dense import Deflated, Factored, Quantised, Raw, inflate
from mpifgm.compression.segments import Layout, Rule, Segment, offsets
from mpifgm.compression.sparse import NO_ENTRIES, Entries, Relayed, Sparse

_LARGEST_VALUE = 1e18  # Beyond it, squares and sums would not be finite.
_NUMBER_KINDS = {Rule.TRAINED: "f", Rule.STATISTIC: "f", Rule.COUNTER: "i", Rule.SUM: "if"}


class Tiled(NamedTuple):
    """A tensor whose shards were encoded apart. Each tile has its start along `side`."""

    form: Literal[Form.TILED]
    shape: tuple[int, ...]
    side: int
    tiles: tuple[tuple[int, Raw | Quantised | Factored], ...]

    @property
    def nbytes(self) -> int:
        return 24 + sum(8 + tile.nbytes for _, tile in self.tiles)

    def values(self) -> np.ndarray:
        require(0 <= self.side < len(self.shape), "it is cut along a side that it lacks")
        whole, end = np.zeros(self.shape, np.float32), 0
        for start, tile in self.tiles:
            require(start >= end and len(tile.shape) == whole.ndim, "its tiles overlap")
            end = start + tile.shape[self.side]
            place = (slice(None),) * self.side + (slice(start, end),)
            require(whole[place].shape == tuple(tile.shape), "a tile does not fit")
            values = tile.values()
            whole = whole.astype(np.result_type(whole, values), copy=False)
            whole[place] = values
        return whole


class Signs(NamedTuple):
    """A sample of a drift, as `sync/heterogeneity.py` takes it."""

    size: int
    data: bytes


class Gauges(NamedTuple):
    """What a site tells beside a compressed drift."""

    adaptive: int  # Its optimisers normalise the step of this many values, as Adam and Muon do.
    signs: Signs | None = None
    slow: int = 0  # Its matrices have this many values, each counted by how far it is below the full speed.


class SecondMoments(NamedTuple):
    """An optimiser's second moment: for each tensor, the means of its rows and its columns, as coded logarithms."""

    sites: int
    size: int
    data: bytes


Payload = Raw | Quantised | Deflated | Factored | Tiled


def add_to(target: np.ndarray, payload: Payload) -> None:
    """Refuses a target of another shape before it allocates anything."""
    require(tuple(payload.shape) == target.shape, f"it has shape {payload.shape}, not {target.shape}")
    target += payload.values()


class Update(NamedTuple):
    """A change of the model. The sparse codec sends the trained tensors in `sparse`, and all else goes in `tensors`."""

    tensors: Mapping[int, Payload] = {}  # These are dense or of low rank. A key is a position in the layout.
    sparse: Sparse | Relayed | None = None  # Its positions count through the whole layout.
    gauges: Gauges | None = None  # Only a site sends these, for the steering.
    moments: SecondMoments | None = None  # Sites that keep close send their own, and are sent the mean.
    is_loaded: bool = False  # It leads from the anchor to weights that the site's script has loaded.
    gradient_means: Quantised | None = None  # They go while sites keep close. See `sync/batch_norm.py`.

    @property
    def is_empty(self) -> bool:
        return not self.tensors and self.sparse is None

    @property
    def nbytes(self) -> int:
        """The bytes on the wire, or slightly more."""
        sparse = 0 if self.sparse is None else self.sparse.nbytes
        coded = (self.gauges and self.gauges.signs, self.moments, self.gradient_means)
        extras = (11 if self.gauges else 0) + sum(12 + len(each.data) for each in coded if each)
        return sparse + extras + sum(payload.nbytes for payload in self.tensors.values())

    def length(self, layout: Layout) -> float:
        """A site's update's length over the trained tensors."""
        trained = (payload.values() for index, payload in self.tensors.items() if layout[index].is_trained)
        norm2 = sum(float(np.square(values, dtype=float).sum()) for values in trained)
        return math.sqrt(norm2 + (self.sparse.norm2() if isinstance(self.sparse, Sparse) else 0.0))

    def entries(self) -> Entries:
        return NO_ENTRIES if self.sparse is None else self.sparse.entries()

    def with_own_part(self, sent: "Update") -> "Update":
        """Puts back what `SharedStep.for_site` left out."""
        if not (isinstance(self.sparse, Relayed) and isinstance(sent.sparse, Sparse)):
            return self
        parts = tuple(part or sent.sparse for part in self.sparse.parts)
        return self._replace(sparse=self.sparse._replace(parts=parts))


def joined(updates: Sequence[Update]) -> Update:
    """One update from several that speak of different tensors."""
    tensors = {index: payload for update in updates for index, payload in update.tensors.items()}
    fields = zip(*(update[1:] for update in updates), strict=True)
    rest: list[Any] = [next((value for value in values if value is not None), None) for values in fields]
    return Update(dict(sorted(tensors.items())), *rest)


class SharedStep(NamedTuple):
    """What a round has come to. `own_parts` says which part of a relay each site has already."""

    update: Update
    own_parts: Mapping[int, int] = {}

    def for_site(self, site: int) -> Update:
        if site not in self.own_parts:
            return self.update
        assert isinstance(self.update.sparse, Relayed)
        return self.update._replace(sparse=self.update.sparse.without(self.own_parts[site]))


class Rate(NamedTuple):
    """What the codec asks of the next round. A zero leaves that to the protocol, or as it was."""

    bit_rate: float = 0.0
    length: int = 0
    flush: float = 0.0  # A flush, such as the run's last message, has this many more bits for each parameter.
    own_weight: float = 1.0  # A site counts this much of its own message at once, before the step has come.
    whitens: bool = True
    waits: bool = False  # A site does not train on while its drift is under way.
    shares_moments: bool = False
    rank: int = 0  # Matrices are sent as factors of this rank.
    sites: int = 0  # This many sites keep close, and BatchNorm sees them all.
    lag: int = 0  # A site that does not wait trains on for this many batches at most.
    fading: float = 1.0  # A residual keeps this share over each batch.
    whitened_share: float = 1.0  # No more of a drift is whitened than this.
    inertia: float = 0.0  # About this share of a drift comes again in the next.
    keeps_statistics: bool = False  # Statistics and counters stay at the sites until a later round.


AS_IT_WAS = Rate()


class Capture(NamedTuple):
    """A drift, taken for sending. A GPU's is finished on another thread, and the wire holds it back until then."""

    norm2: float | Future[float]
    update: Update | Future[Update]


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
        counts = slow, signs.size if signs else 0
        require(adaptive >= 0 and all(0 <= count <= values for count in counts), "its gauges do not fit")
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
