"""A whole drift or step: a payload for each segment, and at most one sparse payload for all that share it."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from mpifgm.compression.base import BadPayload, Form, Payload
from mpifgm.compression.dense import Deflated, Quantised, Raw
from mpifgm.compression.low_rank import Factored
from mpifgm.compression.sparse import NO_ENTRIES, Block, Entries, Relayed, Sparse

SPARSE = -1  # the key of the sparse payload, whose positions count through the whole layout

Packed = dict[int, Any]  # by position in the layout: payloads, or the plain tuples that they arrive as

_FLAT_FORMS = {Form.RAW: Raw, Form.QUANTISED: Quantised, Form.DEFLATED: Deflated}


class Capture(NamedTuple):
    """A drift, taken for sending. A GPU's is finished on another thread, and the wire holds it back until then."""

    norm2: float | Future[float]
    packed: Packed | Future[Packed]


def typed(fields: Sequence[Any]) -> Payload:
    match fields:
        case (Form.FACTORED, shape, left, right):
            return Factored(Form.FACTORED, shape, typed(left), typed(right))
        case (Form.SPARSE, *_):
            return _sparse(fields)
        case (int(form), *_) if form in _FLAT_FORMS and len(fields) == len(_FLAT_FORMS[Form(form)]._fields):  # type: ignore[attr-defined]
            return _FLAT_FORMS[Form(form)](*fields)
    raise BadPayload("a payload is of no known form")


def typed_sparse(fields: Sequence[Any]) -> Sparse | Relayed:
    if fields[0] == Form.RELAYED:
        return Relayed(Form.RELAYED, tuple((site, part and _sparse(part)) for site, part in fields[1]))
    return _sparse(fields)


def _sparse(fields: Sequence[Any]) -> Sparse:
    form, shape, blocks = fields
    return Sparse(form, shape, tuple(Block(*block) for block in blocks))


def by_segment(packed: Packed) -> dict[int, Payload]:
    return {index: typed(fields) for index, fields in packed.items() if index != SPARSE}


def entries_of(packed: Packed, own: Entries = NO_ENTRIES) -> Entries:
    """The sparse part. `own` is what this site sent, which a relay leaves out."""
    if SPARSE not in packed:
        return NO_ENTRIES
    payload = typed_sparse(packed[SPARSE])
    return payload.entries(own) if isinstance(payload, Relayed) else payload.entries()


def for_site(packed: Packed, site: int) -> Packed:
    """`packed` itself, unless it relays the site's own payload."""
    payload = packed.get(SPARSE)
    return packed | {SPARSE: payload.for_site(site)} if isinstance(payload, Relayed) else packed


def size_of(packed: Packed) -> int:
    """Bytes on the wire, or slightly more."""
    return sum((typed_sparse if index == SPARSE else typed)(fields).nbytes for index, fields in packed.items())
