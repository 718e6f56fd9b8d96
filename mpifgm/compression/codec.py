"""Quantisation and low-rank factors.

Encoding runs on numpy arrays or on torch tensors, so that only packed bytes leave a GPU. Decoding is
numpy, and gives the same bits on every host: all ranks add the decoded step to their anchors.
"""

import math
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

BLOCK = 256
_RAW, _QUANTISED, _FACTORED, _DEFLATED = range(4)
_SUBSPACE_STEPS = 3
_GRID_BITS = 20  # two such integers, multiplied and summed 4,096 times, still fit a float64 exactly
_PRODUCT_VALUES = 1 << 17

Piece = tuple[Any, ...]  # a form, then what that form needs
Packed = dict[int, Piece]  # by position in the layout


class Backend(NamedTuple):
    """An array library, and the ways between its arrays and numpy's."""

    xp: Any = np
    to_host: Callable[[Any], np.ndarray] = np.asarray
    from_host: Callable[[np.ndarray], Any] = np.asarray


HOST = Backend()


def raw(values: np.ndarray) -> Piece:
    return _RAW, values


def deflated(values: np.ndarray) -> Piece:
    """Lossless, and small when the values are sparse or are counts."""
    return _DEFLATED, values.shape, zlib.compress(values.astype("<f8").tobytes())


def encode(values: Any, bits: int, rank: int, backend: Backend = HOST) -> Piece:
    shape = tuple(values.shape)
    if _factoring_halves(shape, rank):
        left, right = _factors(values.reshape(shape[0], -1), rank, backend)
        return _FACTORED, shape, encode(left, bits, 0, backend), encode(right, bits, 0, backend)
    if bits == 32:
        return raw(backend.to_host(values).astype(np.float32))
    return _QUANTISED, shape, bits, _quantise(values.reshape(-1), bits, backend)


def decode(piece: Piece) -> np.ndarray:
    form, *content = piece
    if form == _RAW:
        return content[0]
    shape = content[0]
    if form == _DEFLATED:
        return np.frombuffer(zlib.decompress(content[1]), "<f8").reshape(shape)
    if form == _QUANTISED:
        return _dequantise(content[2], math.prod(shape), content[1]).reshape(shape)
    return _exact_product(decode(content[1]), decode(content[2])).reshape(shape)


def size_of(packed: Packed) -> int:
    """Bytes on the wire, or slightly more."""
    return sum(_piece_size(piece) for piece in packed.values())


def largest_size(shape: tuple[int, ...], bits: int, rank: int) -> int:
    """A bound on `size_of` for any values of this shape."""
    size = math.prod(shape)
    if _factoring_halves(shape, rank):
        return 24 + sum(largest_size((rank, side), bits, 0) for side in (shape[0], size // shape[0]))
    if bits >= 32:
        return 48 + size * bits // 8
    stored = -(-size // BLOCK) * 2 + (size * max(bits, 4) + 7) // 8
    return 64 + stored + stored // 1000


def _piece_size(piece: Piece) -> int:
    if piece[0] == _FACTORED:
        return 24 + _piece_size(piece[2]) + _piece_size(piece[3])
    return 48 + piece[1].nbytes if piece[0] == _RAW else 32 + len(piece[-1])


def _factoring_halves(shape: tuple[int, ...], rank: int) -> bool:
    size = math.prod(shape)
    return rank > 0 and len(shape) >= 2 and size > 0 and 2 * rank * (shape[0] + size // shape[0]) <= size


def _factors(matrix: Any, rank: int, backend: Backend) -> tuple[Any, Any]:
    """Rows of `left` and `right` are singular vectors, so that a quantisation block has one magnitude."""
    tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if tall else matrix
    linalg = backend.xp.linalg
    start = np.random.default_rng(0).standard_normal((wide.shape[0], rank), np.float32)
    basis = backend.xp.asarray(backend.from_host(start), dtype=wide.dtype)
    unit = max(float(wide.max()), -float(wide.min())) or 1.0  # keeps squares within float32's range
    for _ in range(_SUBSPACE_STEPS):
        basis = linalg.qr(wide @ ((basis / unit).T @ wide).T / unit)[0]
    weights = basis.T @ wide
    rotation = linalg.eigh((weights / unit) @ (weights / unit).T)[1].T
    short, long = rotation @ basis.T, rotation @ weights
    return (long, short) if tall else (short, long)


def _exact_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """left.T @ right on an integer grid, where no order of summation rounds."""
    left, right = _on_grid(left).T, _on_grid(right)
    product = np.empty((len(left), right.shape[1]), np.float32)
    rows = max(1, _PRODUCT_VALUES // right.shape[1])
    for start in range(0, len(left), rows):
        product[start : start + rows] = left[start : start + rows] @ right
    product += 0.0  # the sign of a zero is the one thing that could still depend on the order
    return product


def _on_grid(values: np.ndarray) -> np.ndarray:
    spacing = math.ldexp(1, math.frexp(float(np.abs(values).max()))[1] - _GRID_BITS)
    return np.rint(values.astype(np.float64) / spacing) * spacing


def _quantise(flat: Any, bits: int, backend: Backend) -> bytes:
    xp, levels = backend.xp, 2 ** (bits - 1) - 1
    count = len(flat)
    blocks = xp.zeros((-(-count // BLOCK), BLOCK), dtype=xp.float32, device=flat.device)
    blocks.reshape(-1)[:count] = flat
    peaks = backend.to_host(xp.maximum(xp.amax(blocks, 1), -xp.amin(blocks, 1)))
    # A scale is the top half of a float32, rounded up so that no value is clipped.
    scales = ((np.maximum(peaks, np.float32(1e-30)).view(np.uint32) + 0xFFFF) >> 16).astype("<u2")
    blocks *= backend.from_host(levels / _widen(scales))[:, None]
    xp.round(blocks, out=blocks)
    codes = backend.to_host(xp.asarray(blocks.reshape(-1), dtype=xp.int16 if bits == 16 else xp.int8))
    if bits <= 4:
        nibbles = (codes[: count + count % 2] + 8).view(np.uint8)
        stored = nibbles[::2] << 4 | nibbles[1::2]
    else:
        stored = codes[:count]
    # Codes near zero are the commonest, so Huffman coding takes off about a sixth.
    deflate = zlib.compressobj(wbits=-15, strategy=zlib.Z_HUFFMAN_ONLY)
    return deflate.compress(scales.data) + deflate.compress(stored.data) + deflate.flush()


def _dequantise(data: bytes, count: int, bits: int) -> np.ndarray:
    stored = zlib.decompress(data, -15)
    scales = np.frombuffer(stored, "<u2", -(-count // BLOCK))
    blocks = np.zeros((len(scales), BLOCK), np.float32)
    flat = blocks.reshape(-1)
    if bits <= 4:
        pairs = np.frombuffer(stored, np.uint8, offset=scales.nbytes)
        flat[: 2 * len(pairs) : 2], flat[1 : 2 * len(pairs) : 2] = pairs >> 4, pairs & 15
        flat -= 8
    else:
        flat[:count] = np.frombuffer(stored, "<i2" if bits == 16 else np.int8, offset=scales.nbytes)
    blocks *= (_widen(scales) / np.float32(2 ** (bits - 1) - 1))[:, None]
    return flat[:count]


def _widen(scales: np.ndarray) -> np.ndarray:
    return (scales.astype(np.uint32) << 16).view(np.float32)
