"""Checkpoints of formats 1 to 5, as format 6 has them.

Formats 4 and 5 have other names for some parts. Format 4 lacks the last fields of a round's rate and of the
steering's state, which take their defaults, and BatchNorm's gradient means, which start at zero.
Up to format 3, a sparse step could be *relayed* so that each value was the mean of the sites that had sent it.
Formats 1 and 2 kept a drift or a step as one dict, with the sparse payload under the key −1, and marked a late drift
by a negative site number. Format 1 differs from format 2 only by lacking some keys.

Format 2 coded its sparse payloads with the asymmetric numeral systems of the library constriction. That is not built
for every platform, so its decoder is restated here. It is slow, but a checkpoint holds only a few payloads.
"""

import bisect
import math
from typing import Any

import numpy as np

from mpifgm import serial
from mpifgm.compression import sparse
from mpifgm.compression.base import Form
from mpifgm.compression.dense import widen
from mpifgm.compression.segments import Rule
from mpifgm.compression.sparse import NO_ENTRIES, Entries, Relayed, Sparse
from mpifgm.compression.update import Update

FORMAT = 6
_OLD_SPARSE_KEY, _RELAYED = -1, 5
_KEPT_RATE_FIELDS = 5
_ENDS_WITH_AN_UPDATE = ("Drift", "Step", "Violation", "Balanced", "Push")

Stored = dict[str, Any]
_PRECISION, _WORD = 24, 32
_TOTAL = 1 << _PRECISION
_LOW_BITS = 20  # A longer gap was written as two symbols.


def upgraded(state: Stored) -> Stored:
    if state["format"] < 3:
        _from_format_2(state)
    if state["format"] < 4:
        _from_format_3(state)
    if state["format"] < 5 and "merger" in state:
        state["evaluated"], state["turns"] = state["recorder"]["evaluated"], state["conductor"]
        _rename(state["merger"], "marks", "checksums")
        _rename(state["merger"].get("sparse", {}), "thin", "low_rank")
    if state["format"] < 5 and "batch_norm" in (state.get("replica") or ()):
        sites, layers = state["replica"]["batch_norm"]
        layers = [[*rows, 0 * rows[0], rows.new_zeros(3, rows.shape[-1])] for rows in layers]
        state["replica"]["batch_norm"] = sites, layers
    if state["format"] < 6 and "merger" in state:
        _rename(state["merger"].get("sparse", {}).get("low_rank", {}), "unsent", "residuals")
    return state


def _rename(state: Stored, old: str, new: str) -> None:
    if old in state:
        state[new] = state.pop(old)


def _from_format_3(state: Stored) -> None:
    state.get("merger", {}).pop("guard", None)  # Today's guard finds its bearings again in one round.
    if steering := state.get("merger", {}).get("steering"):
        state["merger"]["steering"] = {"state": (steering["batches"], float(steering["bits_sent"]))}
    if "rate" in state.get("machine", {}):
        state["machine"]["rate"] = state["machine"]["rate"][:_KEPT_RATE_FIELDS]
    for key in {"merger", "machine", "mail"} & state.keys():
        state[key] = _regauged(state[key])
    if replica := state.get("replica"):
        replica |= {"whole": (False, False), "batch_norm": (0, [])}
        for key in {"sent", "site_sent"} & replica.keys():
            replica[key] = serial.dumps(_regauged(serial.loads(replica[key])))
    if "mail" in state:
        state["mail"] = [(sender, *_message_of_3(name, fields, replica)) for sender, name, fields in state["mail"]]


def _regauged(value: Any) -> Any:
    """Wherever an update lies, its three gauges become the one that is still read."""
    match value:
        case (dict() as tensors, payload, (float(), float(), float() | int() as adaptive), moments):
            return tensors, payload, (round(adaptive),), moments
        case dict():
            return {key: _regauged(part) for key, part in value.items()}
    return type(value)(map(_regauged, value)) if type(value) in (tuple, list) else value


def _message_of_3(name: str, fields: tuple[Any, ...], replica: Stored | None) -> tuple[str, tuple[Any, ...]]:
    match name, fields:
        case "Validate", (batches, *best):
            return "Assess", (batches, True, *best)
        case "Validated", (batches, examples, loss):
            return "Assessed", (batches, (examples, loss), True)
        case "Begin", ((threshold, patience, rate),):
            return name, ((threshold, patience, rate[:_KEPT_RATE_FIELDS] if rate else None),)
        case "Step", (round, (threshold, patience, rate), (tensors, payload, *rest)):
            if replica and payload and payload[0] == _RELAYED:
                payload = _summed(payload, serial.loads(replica.get("site_sent") or replica["sent"])[1])
            terms = threshold, patience, rate[:_KEPT_RATE_FIELDS] if rate else None
            return name, (round, terms, (tensors, payload, *rest))
    return name, fields


def _summed(relayed: tuple[Any, ...], own: tuple[Any, ...]) -> Relayed:
    """The same step to the bit, as the other ranks have taken it already. A payload keeps 8 of a value's 24 bits."""
    parts = [serial.as_type(Sparse, part or own).entries() for part in relayed[1]]
    weights = relayed[2] or [1.0] * len(parts)
    every = Entries.joined(map(Entries.scaled, parts, weights))
    places, slots = np.unique(every.positions, return_inverse=True)
    senders = np.bincount(slots, np.repeat(weights, [len(part.values) for part in parts]))
    rest, pieces = (np.bincount(slots, every.values) / np.maximum(senders, 1)).astype(np.float32), []
    while rest.any():
        piece = (rest.view(np.int32) & -0x10000).view(np.float32)
        pieces.append(sparse.pack((int(places[-1]) + 1,), Entries(places, piece)))
        rest = rest - piece
    return Relayed(Form.SUMMED, tuple(pieces), (1.0,) * len(pieces))


def _from_format_2(state: Stored) -> None:
    if "mail" in state:  # A site's further ranks have none.
        state["mail"] = [(sender, name, _message(name, fields)) for sender, name, fields in state["mail"]]
        _upgrade_machine(state["machine"])
    if "merger" in state:
        _upgrade_coordinator(state)
    elif "mail" in state:
        state.setdefault("ranks", 1)
        state.setdefault("names", ())
    if state.get("replica"):
        _upgrade_replica(state["replica"])


def _upgrade_coordinator(state: Stored) -> None:
    state["layout"] = tuple(_segment(*fields) for fields in state["layout"])
    validator = state.get("validator", {"asked_at": 0, "best": (math.inf, 0, None)})
    loss, batches, best = validator["best"]  # Only the mean over the sites was kept, so it stands for each of them.
    sums = dict.fromkeys(state["members"], (1, loss)) if best else {}
    state["validator"] = {"asked_at": validator["asked_at"], "pending": {}, "best": (sums, batches, best)}
    old = state["merger"]
    if "sums" in old:  # An ELM's solver is as it was.
        return
    heard = [(Update(sparse=_sparse(payload)), abs(site), 1.0, site < 0) for site, payload in old.get("heard", ())]
    state["merger"] = {
        "anchor": old["anchor"],
        "dense": {name: old[name] for name in ("balance", "velocity", "residuals")},
        "sparse": {"heard": tuple(heard), "unsent": old.get("unsent", NO_ENTRIES)},
        "weights": dict.fromkeys(old.get("folded", ()), 1.0),
    }


def _upgrade_machine(machine: Stored) -> None:
    if "arrived" in machine:
        machine["arrived"] = {site: _update(old) for site, old in machine["arrived"].items()}
    if "late" in machine:
        machine["late"] = tuple((site, _update(old)) for site, old in machine["late"])
    if "waiting" in machine:
        machine["waiting"] = {site: (*offer[:2], _update(offer[2])) for site, offer in machine["waiting"].items()}
    if "direction" in machine:
        machine["direction"] = _update(machine["direction"])


def _upgrade_replica(replica: Stored) -> None:
    if "gram" in replica:  # An ELM's sums are as they were.
        return
    is_sparse = "own" in replica and not replica["residuals"]
    if "sent" in replica:
        replica["site_sent"] = serial.dumps(_update(serial.loads(bytearray(replica["sent"].numpy()))))
    own = Entries(*(field.numpy() for field in replica["own"])) if "own" in replica else NO_ENTRIES
    payload = sparse.pack((int(own.positions[-1]) + 1,), own) if len(own.values) else None
    replica["sent"] = serial.dumps(Update(sparse=payload))
    if is_sparse:
        replica |= {"rounding": {}, "own_weight": 1.0, "moments": serial.dumps(None)}


def _message(name: str, fields: tuple[Any, ...]) -> tuple[Any, ...]:
    """An empty rate leaves a site's as it is."""
    if name in _ENDS_WITH_AN_UPDATE:
        fields = (*fields[:-1], _update(fields[-1]))
    if name == "Step":
        return fields[0], (*fields[1:3], ()), fields[3]
    if name == "Begin":
        return ((*fields, ()),)
    if name == "Added":
        return tuple(_segment(*old) for old in fields[0]), fields[1]
    return fields


def _update(old: dict[int, Any]) -> Update:
    tensors = {index: payload for index, payload in old.items() if index != _OLD_SPARSE_KEY}
    return Update(tensors, _sparse(old[_OLD_SPARSE_KEY]) if _OLD_SPARSE_KEY in old else None)


def _sparse(old: tuple[Any, ...]) -> Any:
    if old[0] == _RELAYED:
        return _RELAYED, tuple(part and _sparse(part) for _, part in old[1]), old[2]
    return sparse.pack(old[1], entries_of(old[2]))


def _segment(
    name: str, shape: Any, dtype: str, merge: str, monitored: bool, _: bool, frozen: bool, embedding: bool = False
) -> tuple[Any, ...]:
    rule = Rule.TRAINED if monitored else Rule.COUNTER if merge == "max" else Rule.STATISTIC
    return name, shape, dtype, rule, frozen, embedding


class _Decoder:
    def __init__(self, data: bytes) -> None:
        self._words, self._state = np.frombuffer(data, "<u4").tolist(), 0
        self._refill()
        self._refill()

    def categorical(self, edges: list[int]) -> int:
        symbol = bisect.bisect_right(edges, self._state % _TOTAL) - 1
        self._take(edges[symbol], edges[symbol + 1])
        return symbol

    def uniform(self, size: int) -> int:
        width = _TOTAL // size
        symbol = min(size - 1, self._state % _TOTAL // width)
        self._take(symbol * width, _TOTAL if symbol == size - 1 else (symbol + 1) * width)
        return symbol

    def _take(self, low: int, high: int) -> None:
        self._state = (self._state >> _PRECISION) * (high - low) + self._state % _TOTAL - low
        self._refill()

    def _refill(self) -> None:
        if self._state < 1 << _WORD and self._words:
            self._state = self._state << _WORD | self._words.pop()


def entries_of(blocks: tuple[tuple[tuple[int, ...], bytes, bytes, bytes], ...]) -> Entries:
    parts, last = [], -1
    for runs, units, histogram, data in blocks:
        decoder, edges = _Decoder(data), _edges(histogram)
        lengths = [decoder.categorical(edges) for _ in range(sum(runs))]
        low = np.array([decoder.uniform(2 << min(length, _LOW_BITS)) for length in lengths])
        high = np.array([decoder.uniform(1 << (n - _LOW_BITS)) if n > _LOW_BITS else 0 for n in lengths])
        positions = last + np.cumsum((1 << np.array(lengths)) + (low >> 1) + (high << _LOW_BITS))
        magnitudes = widen(np.frombuffer(units, "<u2"))
        parts.append(Entries(positions, np.repeat(magnitudes, runs) * (1 - 2 * (low & 1)).astype(np.float32)))
        last = positions[-1]
    return Entries.joined(parts)


def _edges(histogram: bytes) -> list[int]:
    """Each symbol has one unit of probability, and its share of the rest. The histogram holds roots of counts."""
    counts = np.frombuffer(histogram.ljust(2, b"\0"), np.uint8).astype(np.float64) ** 2
    scale = (_TOTAL - len(counts)) / counts.sum()
    before = np.cumsum(counts) - counts
    return [*((before * scale).astype(np.int64) + np.arange(len(counts))).tolist(), _TOTAL]
