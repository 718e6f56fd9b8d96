"""Reading the sparse payloads of format 2, which the library constriction coded with asymmetric numeral systems.

That library is not built for every platform, so its decoder is restated here. It is slow, but a checkpoint holds
only the few payloads that were under way.
"""

import bisect

import numpy as np

from mpifgm.compression.sparse import Entries

_PRECISION, _WORD = 24, 32
_TOTAL = 1 << _PRECISION
_LOW_BITS = 20  # A longer gap was written as two symbols.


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
        magnitudes = (np.frombuffer(units, "<u2").astype(np.uint32) << 16).view(np.float32)
        parts.append(Entries(positions, np.repeat(magnitudes, runs) * (1 - 2 * (low & 1)).astype(np.float32)))
        last = positions[-1]
    return Entries.joined(parts)


def _edges(histogram: bytes) -> list[int]:
    """Each symbol has one unit of probability, and its share of the rest. The histogram holds roots of counts."""
    counts = np.frombuffer(histogram.ljust(2, b"\0"), np.uint8).astype(np.float64) ** 2
    scale = (_TOTAL - len(counts)) / counts.sum()
    before = np.cumsum(counts) - counts
    return [*((before * scale).astype(np.int64) + np.arange(len(counts))).tolist(), _TOTAL]
