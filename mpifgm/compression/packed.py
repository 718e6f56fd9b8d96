"""A whole drift or step: a payload for each segment, and at most one sparse payload for all that share it."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from mpifgm.compression.base import BadPayload, Form, Payload, add_whole, require
from mpifgm.compression.dense import Deflated, Quantised, Raw
from mpifgm.compression.low_rank import Factored
from mpifgm.compression.sparse import NO_ENTRIES, Block, Entries, Relayed, Selection, Sparse, everything

SPARSE = -1  # the key of the sparse payload, whose positions count through the whole layout

Packed = dict[int, Any]  # by position in the layout: payloads, or the plain tuples that they arrive as

_FLAT_FORMS = {Form.RAW: Raw, Form.QUANTISED: Quantised, Form.DEFLATED: Deflated}


class Capture(NamedTuple):
    """A drift, taken for sending. A GPU's is finished on another thread, and the wire holds it back until then."""

    norm2: float | Future[float]
    packed: Packed | Future[Packed]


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
        case (int(form), *_) if form in _FLAT_FORMS and len(fields) == len(_FLAT_FORMS[Form(form)]._fields):  # type: ignore[attr-defined]
            return _FLAT_FORMS[Form(form)](*fields)
    raise BadPayload("a payload is of no known form")


def typed_sparse(fields: Sequence[Any]) -> Sparse | Relayed:
    if fields[0] == Form.RELAYED:
        return Relayed(Form.RELAYED, tuple((site, part and _sparse(part)) for site, part in fields[1]), fields[2])
    return _sparse(fields)


def _sparse(fields: Sequence[Any]) -> Sparse:
    form, shape, blocks = fields
    return Sparse(form, shape, tuple(Block(*block) for block in blocks))


def by_segment(packed: Packed) -> dict[int, Payload]:
    return {index: typed(fields) for index, fields in packed.items() if index != SPARSE}


def entries_of(packed: Packed, own: Entries = NO_ENTRIES, kept: Selection = everything) -> Entries:
    """The sparse part. `own` is what this site sent, which a relay leaves out."""
    if SPARSE not in packed:
        return NO_ENTRIES
    payload = typed_sparse(packed[SPARSE])
    return payload.entries(own, kept) if isinstance(payload, Relayed) else payload.entries(kept)


def for_site(packed: Packed, site: int) -> Packed:
    """`packed` itself, unless it relays the site's own payload."""
    payload = packed.get(SPARSE)
    return packed | {SPARSE: payload.for_site(site)} if isinstance(payload, Relayed) else packed


def with_own_part(step: Packed, sent: Packed) -> Packed:
    """Undoes `for_site`."""
    relayed = typed_sparse(step[SPARSE]) if SPARSE in step else None
    if not isinstance(relayed, Relayed):
        return step
    return step | {SPARSE: relayed._replace(parts=tuple((site, part or sent[SPARSE]) for site, part in relayed.parts))}


def size_of(packed: Packed) -> int:
    """Bytes on the wire, or slightly more."""
    return sum((typed_sparse if index == SPARSE else typed)(fields).nbytes for index, fields in packed.items())
