"""The low-rank codec: a matrix goes as two factors, wherever that at least halves it."""

import math
from typing import Literal, NamedTuple

import numpy as np

from mpifgm.compression.base import HOST, Array, Backend, Encoded, Form, require
from mpifgm.compression.dense import DenseCodec, Quantised, Raw

_SUBSPACE_STEPS = 3
_GRID_BITS = 20  # two such integers, multiplied and summed 4,096 times, still fit a float64 exactly
_PRODUCT_VALUES = 1 << 17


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
