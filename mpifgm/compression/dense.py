"""The dense codec: every value is sent, as it is or in a few bits."""

import math
import zlib
from typing import Literal, NamedTuple

import numpy as np

from mpifgm.compression.base import HOST, Array, Backend, Encoded, Form, require

BLOCK = 256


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
        blocks *= backend.from_host(levels / _widen(scales))[:, None]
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


def _spacing(scales: np.ndarray, bits: int) -> np.ndarray:
    return _widen(scales) / np.float32(2 ** (bits - 1) - 1)


def _widen(scales: np.ndarray) -> np.ndarray:
    return (scales.astype(np.uint32) << 16).view(np.float32)
