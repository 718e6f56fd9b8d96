"""The sparse codec: only a tensor's largest values are sent, as signs, with one magnitude for them all.

Where many values are sent, it pays to send each one's *exponent* too, so that it stands for the nearest power of two.
`signed` and `log_quantised` run on the device and never wait for it. `pack` does the entropy coding, on the host.

The gap between two positions is written as a symbol, which says its bit length and its second bit, and then as its
other bits. The symbols are few and far from uniform, so zlib gives them a Huffman code. The other bits and the sign are
nearly random, so they are packed as they are. Both steps let other threads run.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from mpifgm.compression import workers
from mpifgm.compression.base import HOST, Array, Backend, Form, require
from mpifgm.compression.dense import huffman, inflate, widen

_BITS_BESIDE_POSITION = 2.45  # the sign, and what random gaps cost beyond the logarithm of their mean
DENSEST, _DENSEST_WITH_EXPONENTS = 0.25, 0.5
_BITS_AN_EXPONENT, _EXPONENT_RUN = 1.6, 512
_NEGLIGIBLE = 0.25  # Where exponents are sent, a value below this share of the mean is left out.
_BLOCK = 1 << 16  # values coded in one call, during which no other thread runs
_STRETCH, _SHORTEST_PIECE = 1 << 16, 1 << 10  # entries that are merged at once; and of them, from one part
_CROWDED = 8  # places for each entry, below which counting them is quicker than sorting
_LONGEST_GAP_BITS = 40


class Entries(NamedTuple):
    """Some places of a flat vector, each once and in rising order."""

    positions: np.ndarray
    values: np.ndarray

    @staticmethod
    def joined(parts: Iterable["Entries"]) -> "Entries":
        return Entries(*(np.concatenate(field) for field in zip(NO_ENTRIES, *parts, strict=True)))

    @staticmethod
    def combined(terms: Iterable["Entries"]) -> "Entries":
        """At each place, the sum of the terms that have it. The same terms in order give the same bits.

        It works on a stretch of positions at a time, so that the scratch space stays small and in the cache.
        """
        if len(parts := list(terms)) < 2:
            return Entries.joined(parts)
        stride = max(_STRETCH // len(parts), _SHORTEST_PIECE)
        edges = max((part.positions for part in parts), key=len)[stride::stride]
        bounds = [[0, *np.searchsorted(part.positions, edges).tolist(), len(part.values)] for part in parts]

        def merged(number: int) -> Entries:
            cuts = [slice(own[number], own[number + 1]) for own in bounds]
            pieces = [Entries(part.positions[cut], part.values[cut]) for part, cut in zip(parts, cuts, strict=True)]
            return _merged(Entries.joined(pieces))

        return Entries.joined(workers.map(merged, range(len(edges) + 1)))

    def scaled(self, weight: float) -> "Entries":
        return Entries(self.positions, np.float32(weight) * self.values)

    def without_zeros(self) -> "Entries":
        return self if self.values.all() else Entries(*(field[self.values != 0] for field in self))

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


def _merged(unsorted: Entries) -> Entries:
    positions, values = unsorted
    if not len(positions):
        return unsorted
    first = positions.min()
    if positions.max() - first < _CROWDED * len(positions):
        slots = positions - first
        taken: np.ndarray | slice = np.flatnonzero(np.bincount(slots) > 0)
        places = first + taken
    else:
        order = np.argsort(positions, kind="stable")
        positions, values = positions[order], values[order]
        is_new = np.diff(positions, prepend=-1) != 0
        slots, taken, places = np.cumsum(is_new) - 1, slice(None), positions[is_new]
    return Entries(places, np.bincount(slots, values)[taken].astype(np.float32))


class Block(NamedTuple):
    """Some entries, packed. The runs are of neighbouring values that share a magnitude."""

    runs: tuple[int, ...]
    magnitudes: bytes  # Each is the top half of a float32.
    gap_symbols: bytes
    gap_bits: bytes
    exponents: bytes = b""  # These are the octaves by which each value is above its run's magnitude, if any are sent.

    def unpacked(self) -> Entries:
        """The positions count from the last one before the block."""
        count = sum(self.runs)
        require(min(self.runs, default=0) > 0 and len(self.magnitudes) == 2 * len(self.runs), "its runs do not fit")
        require(count <= min(_BLOCK, 8 * len(self.gap_bits)), "it claims more values than it can hold")
        require(np.isfinite(magnitudes := self.each_magnitude()).all(), "a value is not finite")
        steps, negative = decode_gaps(self.gap_symbols, self.gap_bits, count)
        return Entries(np.cumsum(steps), magnitudes * (1 - 2 * negative).astype(np.float32))

    def norm2(self) -> float:
        if self.exponents:
            return float(np.square(self.each_magnitude(), dtype=float).sum())
        return float(np.square(self._of_runs(), dtype=float) @ self.runs)

    def _of_runs(self) -> np.ndarray:
        return widen(np.frombuffer(self.magnitudes, "<u2"))

    def each_magnitude(self) -> np.ndarray:
        magnitudes = np.repeat(self._of_runs(), self.runs)
        if not self.exponents:
            return magnitudes
        return np.ldexp(magnitudes, np.frombuffer(inflate(self.exponents, len(magnitudes), -15), np.uint8))


class Sparse(NamedTuple):
    form: Literal[Form.SPARSE]
    shape: tuple[int, ...]
    blocks: tuple[Block, ...]

    @property
    def nbytes(self) -> int:
        return 16 + sum(18 + 5 * len(b.runs) + sum(map(len, b[2:])) for b in self.blocks)

    @property
    def length(self) -> int:
        return sum(sum(block.runs) for block in self.blocks)

    def entries(self) -> Entries:
        return Entries.joined(self._unpacked())

    def in_pieces(self, ends: Iterable[int], kept: Callable[[Entries], Entries]) -> Iterator[Entries]:
        """What is `kept` of the entries before each of these positions in turn. They are never all held at once."""
        blocks, rest = map(kept, self._unpacked()), NO_ENTRIES
        for end in ends:
            held = [rest]
            while not (held[-1].positions[-1:] >= end).any() and (block := next(blocks, None)):
                held.append(block)
            positions, values = Entries.joined(held)
            cut = np.searchsorted(positions, end)
            rest = Entries(positions[cut:].copy(), values[cut:].copy())
            yield Entries(positions[:cut], values[:cut])

    def _unpacked(self) -> Iterator[Entries]:
        last = -1
        for positions, values in workers.map(Block.unpacked, self.blocks):
            positions += last
            last = positions[-1]
            require(last < math.prod(self.shape), "a position lies outside the model")
            yield Entries(positions, values)

    def norm2(self) -> float:
        """No position is unpacked for it."""
        return sum(block.norm2() for block in self.blocks)

    def decoded(self) -> "Sparse":
        """The same payload, which will keep its entries once it has unpacked them."""
        return self if isinstance(self, _Decoded) else _Decoded(*self)

    def values(self) -> np.ndarray:
        self.entries().add_to(values := np.zeros(self.shape, np.float32))
        return values


class _Decoded(Sparse):
    @functools.cached_property
    def _entries(self) -> Entries:
        return Sparse.entries(self)

    def entries(self) -> Entries:
        return self._entries


class Relayed(NamedTuple):
    """The sites' own payloads, which stand for their weighted sum. A site is not sent its own, which it has."""

    form: Literal[Form.SUMMED]
    parts: tuple[Sparse | None, ...]
    weights: tuple[float, ...]

    @property
    def nbytes(self) -> int:
        return 8 + 9 * len(self.weights) + sum(1 + (part.nbytes if part else 0) for part in self.parts)

    def without(self, own: int) -> "Relayed":
        return self._replace(parts=tuple(None if number == own else part for number, part in enumerate(self.parts)))

    def coded(self) -> "Relayed":
        """The same, without the memory of any decoded entries."""
        return self._replace(parts=tuple(part and Sparse(*part) for part in self.parts))

    def entries(self) -> Entries:
        terms = zip(self.parts, self.weights, strict=True)
        return Entries.combined(part.entries().scaled(weight) for part, weight in terms if part)


def largest_size(size: int, count: int) -> int:
    # No gaps cost more than geometric ones, but for the rounding of their lengths.
    return 128 + count // 500 + math.ceil(count * (math.log2(size / count) + 3) / 8) if size else 32


def signed(chosen: Array, backend: Backend = HOST) -> Array:
    """What each row of values is sent as: their signs, times their mean magnitude cut to 16 bits."""
    xp = backend.xp
    unit = xp.asarray(xp.abs(chosen).mean(-1, keepdims=True), dtype=xp.float32)
    return xp.sign(chosen) * (unit.view(xp.int32) & -0x10000).view(xp.float32)


def log_quantised(chosen: Array, backend: Backend = HOST) -> Array:
    """What each row of values is sent as, where exponents are: the nearest powers of two."""
    xp = backend.xp
    is_kept = xp.abs(chosen) > _NEGLIGIBLE * xp.abs(chosen).mean(-1, keepdims=True)
    kept = xp.asarray(chosen * is_kept, dtype=xp.float32)
    return ((kept.view(xp.int32) + 0x400000) & -0x800000).view(xp.float32)


def bits_for(density: float) -> float:
    return density * (math.log2(1 / density) + _BITS_BESIDE_POSITION)


def most_bits() -> float:
    """For each value, in the densest message that there is."""
    return bits_for(_DENSEST_WITH_EXPONENTS) + _DENSEST_WITH_EXPONENTS * _BITS_AN_EXPONENT


def density_for(bits: float, has_exponents: bool = False, densest: float = 0.0) -> float:
    """The share of values that about `bits` a value pay for, up to the densest that is asked for or is of use."""
    density, densest = 0.01, densest or (_DENSEST_WITH_EXPONENTS if has_exponents else DENSEST)
    beside_position = _BITS_BESIDE_POSITION + (_BITS_AN_EXPONENT if has_exponents else 0)
    for _ in range(8):
        density = min(densest, bits / (math.log2(1 / density) + beside_position))
    return density


def pack(shape: tuple[int, ...], entries: Entries, has_exponents: bool = False, after: int = -1) -> Sparse:
    """`entries` are from `signed` or `log_quantised`. Its blocks can follow some that end at `after`."""
    entries = entries.without_zeros()  # A block has a sign for each value, and so no room for a zero.

    def block(start: int) -> Block:
        positions, values = (field[start : start + _BLOCK] for field in entries)
        steps = np.diff(positions.astype(np.int64), prepend=entries.positions[start - 1] if start else after)
        return (_packed_with_exponents if has_exponents else _packed)(steps, values.astype(np.float32))

    return Sparse(Form.SPARSE, shape, tuple(workers.map(block, range(0, len(entries.values), _BLOCK))))


def _packed_with_exponents(steps: np.ndarray, values: np.ndarray) -> Block:
    whole, starts = np.abs(values).view(np.uint32) >> 23, np.arange(0, len(values), _EXPONENT_RUN)
    least, runs = np.minimum.reduceat(whole, starts), np.diff(starts, append=len(values))
    exponents = huffman((whole - np.repeat(least, runs)).astype(np.uint8))
    return Block(tuple(runs.tolist()), (least << 7).astype("<u2").tobytes(), *encode_gaps(steps, values < 0), exponents)


def _packed(steps: np.ndarray, values: np.ndarray) -> Block:
    magnitudes = (np.abs(values).view(np.uint32) >> 16).astype("<u2")
    starts = np.flatnonzero(np.diff(magnitudes, prepend=-1))
    runs = tuple(np.diff(starts, append=len(magnitudes)).tolist())
    return Block(runs, magnitudes[starts].tobytes(), *encode_gaps(steps, values < 0))


def encode_gaps(gaps: np.ndarray, negative: np.ndarray) -> tuple[bytes, bytes]:
    lengths = np.maximum(np.frexp(gaps)[1] - 2, 0)  # These are of the bits after the first two.
    leading = gaps >> lengths
    symbols = huffman((2 * lengths + leading).astype(np.uint8))
    fields = ((gaps - (leading << lengths)) << 1 | negative).astype(np.uint64)
    ends = np.cumsum(lengths + 1, dtype=np.int64)
    starts = ends - lengths - 1
    words, shifts = starts >> 6, (starts & 63).astype(np.uint64)
    # A field is shorter than a word, so each word has a first field, and only its last can spill into the next.
    firsts = np.flatnonzero(np.diff(words, prepend=-1))
    lasts = np.append(firsts[1:], len(words)) - 1
    packed = np.zeros(len(firsts) + 1, "<u8")
    packed[:-1] = np.bitwise_or.reduceat(fields << shifts, firsts)
    packed[1:] |= fields[lasts] >> np.uint64(1) >> (np.uint64(63) - shifts[lasts])
    return symbols, packed.tobytes()[: (ends[-1] + 7) // 8]


def decode_gaps(coded_symbols: bytes, bits: bytes, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The gaps, and whether each value is negative."""
    symbols = np.frombuffer(inflate(coded_symbols, count, -15), np.uint8).astype(np.int64)
    require(symbols.all(), "it has a gap of zero")
    lengths = np.maximum((symbols >> 1) - 1, 0)
    ends = np.cumsum(lengths + 1)
    require(lengths.max() <= _LONGEST_GAP_BITS and (ends[-1] + 7) // 8 == len(bits), "its gaps do not fit their bits")
    starts = ends - lengths - 1
    windows = np.ndarray(len(bits), "<i8", bits + bytes(8), strides=(1,))  # A word starts at every byte.
    fields = (windows[starts >> 3] >> (starts & 7)) & ((2 << lengths) - 1)
    return ((symbols - 2 * lengths) << lengths) + (fields >> 1), fields & 1
