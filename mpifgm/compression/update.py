"""What travels in a round: a site's drift on the way up, or the shared step on the way down."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from mpifgm.compression.base import BadPayload, Form, Payload, add_whole, require
from mpifgm.compression.dense import Deflated, Quantised, Raw
from mpifgm.compression.low_rank import Factored
from mpifgm.compression.segments import Layout
from mpifgm.compression.sparse import NO_ENTRIES, Block, Entries, Relayed, Selection, Sparse, everything

_FLAT_FORMS: dict[int, Any] = {Form.RAW: Raw, Form.QUANTISED: Quantised, Form.DEFLATED: Deflated}


class Gauges(NamedTuple):
    """What a site tells beside a sparse payload."""

    drift2: float  # This is the squared length of what was added to its residual,
    held2: float  # and this of what the residual still holds.
    adaptive: float  # Its optimisers keep a second moment for this many values.


class Update(NamedTuple):
    """The payloads may still be the plain tuples that they arrived as, so read them through the methods."""

    tensors: Mapping[int, Any] = {}  # A tensor's key is its position in the layout.
    sparse: Sequence[Any] | None = None  # Its positions count through the whole layout.
    gauges: Sequence[float] | None = None  # These are the fields of a `Gauges`.
    moments: Sequence[Any] | None = None  # These are the fields of a `Moments`.

    @property
    def is_empty(self) -> bool:
        return not self.tensors and self.sparse is None

    @property
    def nbytes(self) -> int:
        """The bytes on the wire, or slightly more."""
        sparse = 0 if self.sparse is None else typed_sparse(self.sparse).nbytes
        extras = (28 if self.gauges else 0) + (12 + len(self.moments[-1]) if self.moments else 0)
        return sparse + extras + sum(payload.nbytes for payload in self.payloads().values())

    def length(self, layout: Layout) -> float:
        """A site's update's length over the trained tensors."""
        trained = (payload.values() for index, payload in self.payloads().items() if layout[index].is_trained)
        norm2 = sum(float(np.square(values, dtype=float).sum()) for values in trained)
        return math.sqrt(norm2 + (_sparse(self.sparse).norm2() if self.sparse else 0.0))

    def payloads(self) -> dict[int, Payload]:
        return {index: typed(fields) for index, fields in self.tensors.items()}

    def entries(self, own: Entries = NO_ENTRIES, kept: Selection = everything) -> Entries:
        """The sparse part. `own` is what this site sent, which a relay leaves out."""
        if self.sparse is None:
            return NO_ENTRIES
        payload = typed_sparse(self.sparse)
        return payload.entries(own, kept) if isinstance(payload, Relayed) else payload.entries(kept)

    def with_own_part(self, sent: "Update") -> "Update":
        """Puts back what `SharedStep.for_site` left out."""
        relayed = None if self.sparse is None else typed_sparse(self.sparse)
        if not isinstance(relayed, Relayed):
            return self
        parts = tuple(part or _sparse(sent.sparse or ()) for part in relayed.parts)
        return self._replace(sparse=relayed._replace(parts=parts))


def joined(updates: Sequence[Update]) -> Update:
    """One update from several that speak of different tensors."""
    tensors = {index: payload for update in updates for index, payload in update.tensors.items()}
    fields = zip(*(update[1:] for update in updates), strict=True)
    rest = [next((value for value in values if value is not None), None) for values in fields]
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


class Capture(NamedTuple):
    """A drift, taken for sending. A GPU's is finished on another thread, and the wire holds it back until then."""

    norm2: float | Future[float]
    update: Update | Future[Update]


class Tiled(NamedTuple):
    """A tensor whose shards were encoded apart. Each tile has its start along `side`."""

    form: int
    shape: tuple[int, ...]
    side: int
    tiles: tuple[tuple[int, Payload], ...]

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

    def add_to(self, target: np.ndarray, weight: float = 1.0) -> None:
        add_whole(self, target, weight)


def typed(fields: Sequence[Any]) -> Payload:
    match fields:
        case (Form.TILED, shape, side, tiles):
            return Tiled(Form.TILED, shape, side, tuple((start, _untiled(tile)) for start, tile in tiles))
    return _untiled(fields)


def _untiled(fields: Sequence[Any]) -> Payload:
    match fields:
        case (Form.FACTORED, shape, left, right):
            return Factored(Form.FACTORED, shape, _flat(left), _flat(right))
        case (Form.SPARSE, *_):
            return _sparse(fields)
    return _flat(fields)


def _flat(fields: Sequence[Any]) -> Payload:
    match fields:
        case (int(form), *_) if form in _FLAT_FORMS and len(fields) == len(_FLAT_FORMS[form]._fields):
            return _FLAT_FORMS[form](*fields)
    raise BadPayload("a payload is of no known form")


def typed_sparse(fields: Sequence[Any]) -> Sparse | Relayed:
    if fields[0] in (Form.RELAYED, Form.SUMMED):
        return Relayed(fields[0], tuple(part and _sparse(part) for part in fields[1]), fields[2])
    return _sparse(fields)


def _sparse(fields: Sequence[Any]) -> Sparse:
    if isinstance(fields, Sparse):
        return fields
    form, shape, blocks = fields
    return Sparse(form, shape, tuple(Block(*block) for block in blocks))
