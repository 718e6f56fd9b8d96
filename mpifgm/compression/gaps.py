"""Coding the gaps between the positions of sparse values, each with the value's sign.

A gap is written as a symbol, which says its bit length and its second bit, and then as its other bits. The symbols are
few and far from uniform, so zlib gives them a Huffman code. The other bits and the sign are nearly random, so they
are packed as they are. Both steps let other threads run, and both libraries exist on every platform.
"""

import zlib

import numpy as np

from mpifgm.compression.base import require
from mpifgm.compression.dense import inflate

_LONGEST_GAP_BITS = 40


def huffman(symbols: np.ndarray) -> bytes:
    deflate = zlib.compressobj(wbits=-15, memLevel=9, strategy=zlib.Z_HUFFMAN_ONLY)
    return deflate.compress(symbols.data) + deflate.flush()


def encode(gaps: np.ndarray, negative: np.ndarray) -> tuple[bytes, bytes]:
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


def decode(coded_symbols: bytes, bits: bytes, count: int) -> tuple[np.ndarray, np.ndarray]:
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
