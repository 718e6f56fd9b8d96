"""The sparse codec: only a tensor's largest values are sent, as signs, with one magnitude for them all.

`signed` runs on the device and never waits for it. `pack` does the entropy coding, on the host and on any thread.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from constriction import stream

from mpifgm.compression.base import HOST, Array, Backend, BadPayload, Encoded, Form, require

_BITS_BESIDE_POSITION = 2.45  # the sign, and what random gaps cost beyond the logarithm of their mean
_DENSEST = 0.25
_VECTOR_FAVOUR = 8  # biases and gains are few, and each counts for much
_BLOCK = 1 << 16  # values coded in one call, during which no other thread runs
_STRETCH, _SHORTEST_PIECE = 1 << 16, 1 << 10  # entries that are merged at once; and of them, from one part
_CROWDED = 8  # places for each entry, below which counting them is quicker than sorting
_LOW_BITS = 20  # of a gap, in one symbol; the coder takes at most 24
_LONGEST_GAP_BITS = 2 * _LOW_BITS


class Entries(NamedTuple):
    """Some places of a flat vector, each once and in rising order."""

    positions: np.ndarray
    values: np.ndarray

    @staticmethod
    def joined(parts: Iterable["Entries"]) -> "Entries":
        return Entries(*(np.concatenate(field) for field in zip(NO_ENTRIES, *parts, strict=True)))

    @staticmethod
    def combined(parts: Iterable["Entries"], mean: bool = False) -> "Entries":
        """At each place, the sum or the mean of the parts that have it. The same parts in order give the same bits."""
        parts = [NO_ENTRIES, *parts]
        # Stretch by stretch, so that the scratch space stays small and in the cache.
        stride = max(_STRETCH // len(parts), _SHORTEST_PIECE)
        edges = max((part.positions for part in parts), key=len)[stride::stride]
        pieces = [map(Entries, *(np.split(field, np.searchsorted(p.positions, edges)) for field in p)) for p in parts]
        return Entries.joined(_merged(Entries.joined(stretch), mean) for stretch in zip(*pieces, strict=True))

    def scaled(self, weight: float) -> "Entries":
        return Entries(self.positions, np.float32(weight) * self.values)

    def within(self, start: int, stop: int) -> "Entries":
        """Those from `start` up to `stop`, counted from `start`."""
        low, high = np.searchsorted(self.positions, (start, stop))
        return Entries(self.positions[low:high] - start, self.values[low:high])

    def segments(self, offsets: np.ndarray) -> list[int]:
        """Those that have an entry."""
        return np.flatnonzero(np.diff(np.searchsorted(self.positions, offsets))).tolist()

    def add_to(self, target: np.ndarray) -> None:
        assert target.flags.c_contiguous
        target.reshape(-1)[self.positions] += self.values


NO_ENTRIES = Entries(np.empty(0, np.int64), np.empty(0, np.float32))
Selection = Callable[[Entries], Entries]


def _merged(unsorted: Entries, mean: bool) -> Entries:
    positions, values = unsorted
    if not len(positions):
        return unsorted
    first = positions.min()
    if positions.max() - first < _CROWDED * len(positions):
        slots = positions - first
        taken = np.flatnonzero((counts := np.bincount(slots)) > 0)
        places, sums, counts = taken + first, np.bincount(slots, values)[taken], counts[taken]
    else:
        order = np.argsort(positions, kind="stable")
        positions = positions[order]
        is_new = np.diff(positions, prepend=-1) != 0
        slots = np.cumsum(is_new) - 1
        places, sums, counts = positions[is_new], np.bincount(slots, values[order]), np.bincount(slots)
    return Entries(places, (sums / counts if mean else sums).astype(np.float32))


def everything(entries: Entries) -> Entries:
    return entries


class Block(NamedTuple):
    """Packed entries. A gap between positions is its bit length, then its other bits with the value's sign."""

    runs: tuple[int, ...]  # of neighbouring values that share a unit
    units: bytes  # the top half of a float32 each
    length_counts: bytes
    data: bytes

    def unpacked(self, after: int, size: int) -> Entries:
        count = sum(self.runs)
        require(min(self.runs, default=0) > 0 and len(self.units) == 2 * len(self.runs), "its units do not fit")
        require(count <= min(_BLOCK, 8 * len(self.data) + 64), "it claims more values than it can hold")
        require(len(self.length_counts) <= _LONGEST_GAP_BITS, "its table is too long")
        units = (np.frombuffer(self.units, "<u2").astype(np.uint32) << 16).view(np.float32)
        require(np.isfinite(units).all(), "a value is not finite")
        try:
            coder = stream.stack.AnsCoder(np.frombuffer(self.data, "<u4").astype(np.uint32))
            lengths = coder.decode(_model(self.length_counts), count)
            low_sizes, wide, high_sizes = _symbol_sizes(lengths)
            low, high = (coder.decode(stream.model.Uniform(), sizes) for sizes in (low_sizes, high_sizes))
        except ValueError as error:
            raise BadPayload(f"a payload is damaged: {error}") from error
        gaps = (np.int64(1) << lengths) + (low >> 1)
        gaps[wide] += high.astype(np.int64) << _LOW_BITS
        require(after + gaps.sum() < size, "a position lies outside the model")
        return Entries(after + np.cumsum(gaps), np.repeat(units, self.runs) * (1 - 2 * (low & 1)).astype(np.float32))


class Sparse(NamedTuple):
    form: int
    shape: tuple[int, ...]
    blocks: tuple[Block, ...]

    @property
    def nbytes(self) -> int:
        return 32 + sum(24 + 7 * len(b.runs) + sum(map(len, b[2:])) for b in self.blocks)

    def entries(self, kept: Selection = everything) -> Entries:
        """`kept` is applied block by block, so that a shard never holds the whole model's."""
        parts, last = [], -1
        for block in self.blocks:
            unpacked = block.unpacked(last, math.prod(self.shape))
            parts.append(kept(unpacked))
            last = unpacked.positions[-1]
        return Entries.joined(parts)

    def values(self) -> np.ndarray:
        self.add_to(values := np.zeros(self.shape, np.float32))
        return values

    def add_to(self, target: np.ndarray, weight: float = 1.0) -> None:
        require(tuple(self.shape) == target.shape, f"it has shape {self.shape}, not {target.shape}")
        self.entries().scaled(weight).add_to(target)


class Relayed(NamedTuple):
    """The sites' own payloads, passed on. A site is not sent its own, which it has."""

    form: int
    parts: tuple[tuple[int, Sparse | None], ...]
    weights: tuple[float, ...] = ()  # of the parts, where sites differ in size

    @property
    def nbytes(self) -> int:
        return 8 + 9 * len(self.weights) + sum(8 + (part.nbytes if part else 0) for _, part in self.parts)

    def for_site(self, site: int) -> "Relayed":
        return self._replace(parts=tuple((sender, None if sender == site else part) for sender, part in self.parts))

    def entries(self, own: Entries = NO_ENTRIES, kept: Selection = everything) -> Entries:
        """Each place moves by the mean of the sites that sent it."""
        return Entries.combined(self.weighted(own, kept), mean=True)

    def weighted(self, own: Entries = NO_ENTRIES, kept: Selection = everything) -> list[Entries]:
        parts = [part.entries(kept) if part else own for _, part in self.parts]
        return list(map(Entries.scaled, parts, self.weights)) if self.weights else parts


class SparseCodec(NamedTuple):
    density: float

    def encode(self, values: Array, backend: Backend = HOST) -> Encoded:
        flat, sent = values.reshape(-1), backend.xp.zeros_like(values.reshape(-1))
        entries = NO_ENTRIES
        if len(flat):
            positions = backend.largest(backend.xp.abs(flat), values_sent(tuple(values.shape), self.density))
            sent[positions] = chosen = signed(flat[positions], backend)
            entries = Entries(backend.to_host(positions), backend.to_host(chosen))
        return Encoded(pack(tuple(values.shape), entries), sent.reshape(values.shape))

    def largest_size(self, shape: tuple[int, ...]) -> int:
        size, count = math.prod(shape), values_sent(shape, self.density)
        # No gaps cost more than geometric ones, but for the rounding of their lengths.
        return 128 + count // 500 + math.ceil(count * (math.log2(size / count) + 3) / 8) if size else 32


def values_sent(shape: tuple[int, ...], density: float) -> int:
    size = math.prod(shape)
    more = min(_VECTOR_FAVOUR * density, max(density, _DENSEST)) if len(shape) < 2 else density
    return min(size, math.ceil(more * size))


def signed(chosen: Array, backend: Backend = HOST) -> Array:
    """What each row of values is sent as: their signs, times their mean magnitude cut to 16 bits."""
    xp = backend.xp
    unit = xp.asarray(xp.abs(chosen).mean(-1, keepdims=True), dtype=xp.float32)
    return xp.sign(chosen) * (unit.view(xp.int32) & -0x10000).view(xp.float32)


def density_for(bits: float) -> float:
    """The share of values that about `bits` a value pay for."""
    density = 0.01
    for _ in range(8):
        density = min(_DENSEST, bits / (math.log2(1 / density) + _BITS_BESIDE_POSITION))
    return density


def pack(shape: tuple[int, ...], entries: Entries) -> Sparse:
    """`entries` hold values from `signed`, in any order."""
    order = np.argsort(entries.positions)
    order = order if entries.values.all() else order[entries.values[order] != 0]
    blocks, last = [], -1
    for start in range(0, len(order), _BLOCK):
        positions, values = (field[order[start : start + _BLOCK]] for field in entries)
        blocks.append(_packed(np.diff(positions.astype(np.int64), prepend=last), values.astype(np.float32)))
        last = positions[-1]
    return Sparse(Form.SPARSE, shape, tuple(blocks))


def _packed(gaps: np.ndarray, values: np.ndarray) -> Block:
    lengths = np.frexp(gaps)[1] - 1
    rest = gaps - (np.int64(1) << lengths)
    low_sizes, wide, high_sizes = _symbol_sizes(lengths)
    length_counts = _histogram(lengths)
    coder, uniform = stream.stack.AnsCoder(), stream.model.Uniform()  # a stack: the last in is the first out
    coder.encode_reverse((rest[wide] >> _LOW_BITS).astype(np.int32), uniform, high_sizes)
    coder.encode_reverse(((rest % (1 << _LOW_BITS)) << 1 | (values < 0)).astype(np.int32), uniform, low_sizes)
    coder.encode_reverse(lengths, _model(length_counts))
    units = (np.abs(values).view(np.uint32) >> 16).astype("<u2")
    starts = np.flatnonzero(np.diff(units, prepend=-1))
    runs = tuple(np.diff(starts, append=len(units)).tolist())
    return Block(runs, units[starts].tobytes(), length_counts, coder.get_compressed().astype("<u4").tobytes())


def _symbol_sizes(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The range of each gap's low symbol; which gaps need a high one too; and its range."""
    wide = np.flatnonzero(lengths > _LOW_BITS)
    return 2 << np.minimum(lengths, _LOW_BITS), wide, 1 << (lengths[wide] - _LOW_BITS)


def _histogram(symbols: np.ndarray) -> bytes:
    """Roots of the counts, so that one byte serves rare and common symbols alike."""
    counts = np.bincount(symbols)
    return np.ceil(255 * np.sqrt(counts / counts.max())).astype(np.uint8).tobytes()


def _model(histogram: bytes) -> stream.model.Categorical:
    counts = np.frombuffer(histogram.ljust(2, b"\0"), np.uint8).astype(np.float64) ** 2
    return stream.model.Categorical(counts, perfect=False)
