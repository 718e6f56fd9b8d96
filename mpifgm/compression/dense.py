"""The dense codecs. Every value is sent, as it is or in a few bits, or a matrix as two factors if that halves it."""

import math
import zlib
from typing import Literal, NamedTuple

import numpy as np

from mpifgm.compression.base import HOST, Array, Backend, Encoded, Form, require

BLOCK = 256
_SUBSPACE_STEPS = 3
_GRID_BITS = 20  # two such integers, multiplied and summed 4,096 times, still fit a float64 exactly
_PRODUCT_VALUES = 1 << 17


class Raw(NamedTuple):
    form: Literal[Form.RAW]
    array: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def nbytes(self) -> int:
        return 48 + self.array.nbytes

    def values(self) -> np.ndarray:
        return self.array


class Deflated(NamedTuple):
    """Lossless, and small when the values are sparse or are counts."""

    form: Literal[Form.DEFLATED]
    shape: tuple[int, ...]
    data: bytes

    @property
    def nbytes(self) -> int:
        return 32 + len(self.data)

    def values(self) -> np.ndarray:
        return np.frombuffer(inflate(self.data, 8 * math.prod(self.shape), 15), "<f8").reshape(self.shape)


class Quantised(NamedTuple):
    """A scale for each block, then the codes, all Huffman-coded."""

    form: Literal[Form.QUANTISED]
    shape: tuple[int, ...]
    bits: int
    data: bytes

    @property
    def nbytes(self) -> int:
        return 32 + len(self.data)

    def values(self) -> np.ndarray:
        count, bits = math.prod(self.shape), self.bits
        require(bits in (3, 4, 8, 16), f"it has {bits} bits a value")
        stored = inflate(self.data, _stored_size(count, bits), -15)
        scales = np.frombuffer(stored, "<u2", -(-count // BLOCK))
        blocks = np.zeros((len(scales), BLOCK), np.float32)
        flat = blocks.reshape(-1)
        if bits <= 4:
            pairs = np.frombuffer(stored, np.uint8, offset=scales.nbytes)
            flat[: 2 * len(pairs) : 2], flat[1 : 2 * len(pairs) : 2] = pairs >> 4, pairs & 15
            flat -= 8
        else:
            flat[:count] = np.frombuffer(stored, "<i2" if bits == 16 else np.int8, offset=scales.nbytes)
        blocks *= _spacing(scales, bits)[:, None]
        return flat[:count].reshape(self.shape)


def raw(values: np.ndarray) -> Raw:
    return Raw(Form.RAW, values)


def deflated(values: np.ndarray) -> Deflated:
    return Deflated(Form.DEFLATED, values.shape, zlib.compress(values.astype("<f8").tobytes()))


class DenseCodec(NamedTuple):
    bits: int = 32

    def encode(self, values: Array, backend: Backend = HOST) -> Encoded:
        xp, shape = backend.xp, tuple(values.shape)
        if self.bits == 32:
            return Encoded(raw(backend.to_host(values).astype(np.float32)), xp.asarray(values, dtype=xp.float32))
        count, levels = math.prod(shape), 2 ** (self.bits - 1) - 1
        blocks = xp.zeros((-(-count // BLOCK), BLOCK), dtype=xp.float32, device=values.device)
        blocks.reshape(-1)[:count] = values.reshape(-1)
        peaks = backend.to_host(xp.maximum(xp.amax(blocks, 1), -xp.amin(blocks, 1)))
        # A scale is the top half of a float32, rounded up so that no value is clipped.
        scales = ((np.maximum(peaks, np.float32(1e-30)).view(np.uint32) + 0xFFFF) >> 16).astype("<u2")
        blocks *= backend.from_host(levels / widen(scales))[:, None]
        xp.round(blocks, out=blocks)
        codes = backend.to_host(xp.asarray(blocks.reshape(-1), dtype=xp.int16 if self.bits == 16 else xp.int8))
        if self.bits <= 4:
            nibbles = (codes[: count + count % 2] + 8).view(np.uint8)
            stored = nibbles[::2] << 4 | nibbles[1::2]
        else:
            stored = codes[:count]
        # Codes near zero are the commonest, so Huffman coding takes off about a sixth.
        deflate = zlib.compressobj(wbits=-15, strategy=zlib.Z_HUFFMAN_ONLY)
        data = deflate.compress(scales.data) + deflate.compress(stored.data) + deflate.flush()
        blocks *= backend.from_host(_spacing(scales, self.bits))[:, None]
        return Encoded(Quantised(Form.QUANTISED, shape, self.bits, data), blocks.reshape(-1)[:count].reshape(shape))

    def largest_size(self, shape: tuple[int, ...]) -> int:
        if self.bits >= 32:
            return 48 + math.prod(shape) * self.bits // 8
        stored = _stored_size(math.prod(shape), self.bits)
        return 64 + stored + stored // 1000


def _stored_size(count: int, bits: int) -> int:
    return -(-count // BLOCK) * 2 + (count * max(bits, 4) + 7) // 8


def inflate(data: bytes, size: int, window: int) -> bytes:
    try:
        stored = zlib.decompressobj(window).decompress(data, size + 1)
    except zlib.error:
        stored = None
    require(stored is not None and len(stored) == size, f"it does not unpack to {size} bytes")
    return stored or b""


def huffman(symbols: np.ndarray) -> bytes:
    deflate = zlib.compressobj(wbits=-15, memLevel=9, strategy=zlib.Z_HUFFMAN_ONLY)
    return deflate.compress(symbols.data) + deflate.flush()


def _spacing(scales: np.ndarray, bits: int) -> np.ndarray:
    return widen(scales) / np.float32(2 ** (bits - 1) - 1)


def widen(halves: np.ndarray) -> np.ndarray:
    """Each is the top half of a float32."""
    return (halves.astype(np.uint32) << 16).view(np.float32)


class Factored(NamedTuple):
    form: Literal[Form.FACTORED]
    shape: tuple[int, ...]
    left: Raw | Quantised
    right: Raw | Quantised

    @property
    def nbytes(self) -> int:
        return 24 + self.left.nbytes + self.right.nbytes

    def values(self) -> np.ndarray:
        rank = self.left.shape[0] if self.left.shape else 0
        sides = _factor_shapes(self.shape, rank)
        require(sides == (tuple(self.left.shape), tuple(self.right.shape)), "its factors do not fit its shape")
        return exact_product(self.left.values(), self.right.values()).reshape(self.shape)


class LowRankCodec(NamedTuple):
    rank: int
    dense: DenseCodec  # for the factors, and for whatever is too small to factor

    def encode(self, values: Array, backend: Backend = HOST) -> Encoded:
        shape = tuple(values.shape)
        if not _factor_shapes(shape, self.rank):
            return self.dense.encode(values, backend)
        factors = _factors(values.reshape(shape[0], -1), self.rank, backend)
        left, right = (self.dense.encode(factor, backend) for factor in factors)
        payload = Factored(Form.FACTORED, shape, left.payload, right.payload)
        return Encoded(payload, (left.sent.T @ right.sent).reshape(shape))

    def for_a_shard(self, shape: tuple[int, ...], whole: tuple[int, ...]) -> "LowRankCodec":
        """With the rank at which the shards together cost what the whole tensor would."""
        size, factors = math.prod(shape), sum(map(math.prod, _factor_shapes(whole, self.rank)))
        if not (factors and size):
            return self._replace(rank=0)
        return self._replace(rank=max(1, factors * size // math.prod(whole) // (shape[0] + size // shape[0])))

    def largest_size(self, shape: tuple[int, ...]) -> int:
        sides = _factor_shapes(shape, self.rank)
        return 24 + sum(map(self.dense.largest_size, sides)) if sides else self.dense.largest_size(shape)


def _factor_shapes(shape: tuple[int, ...], rank: int) -> tuple[tuple[int, int], ...]:
    """None, unless factoring halves the size."""
    size = math.prod(shape)
    if rank > 0 and len(shape) >= 2 and size > 0 and 2 * rank * (shape[0] + size // shape[0]) <= size:
        return (rank, shape[0]), (rank, size // shape[0])
    return ()


def _factors(matrix: Array, rank: int, backend: Backend) -> tuple[Array, Array]:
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


def exact_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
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
