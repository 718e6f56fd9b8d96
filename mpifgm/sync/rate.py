"""What a bit rate buys. A *bit rate* is the bits of one site's message, for each parameter and batch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mpifgm.compression.segments import Layout, Segment
from mpifgm.compression.sparse import density_for
from mpifgm.sync.config import SPARSE_ROUND, Sync

DOWN_MESSAGES = 3  # A step that is not relayed has this many times the values of one site's message.
ROUND_OVERHEAD, START_OVERHEAD = 110, 5000  # These are bytes for each site, beside the payloads.
_BITS_A_FACTOR = 3.3  # Huffman coding makes this of the four bits of a low-rank factor's value.
_DENSEST_TENSOR, _LEAST_DENSITY = 0.5, 0.002
_HEADROOM = 1.3
_PAYLOAD_SHARE, _SET_ASIDE = 0.9, 30_000  # These leave room for headers, and for each site's start and end.


class Size(NamedTuple):
    parameters: int
    bits_a_rank: float = 0.01  # Each rank of the factors costs this many for each value of the matrices,
    bits_a_rank_with_tables: float = 0.01  # and this many if the embedding tables are among them.
    bits_of_vectors: float = 0.0  # What cannot be factored costs this many for each parameter, at any rank.
    has_statistics: bool = False


def size_of(trained: Sequence[Segment]) -> Size:
    def bits_a_rank(matrices: list[Segment]) -> float:
        sides = sum(segment.shape[0] + segment.size // segment.shape[0] for segment in matrices)
        return _BITS_A_FACTOR * sides / sum(segment.size for segment in matrices) if matrices else Size(0).bits_a_rank

    matrices = [segment for segment in trained if segment.shape[1:] and segment.size]
    layers = [segment for segment in matrices if not segment.embedding]
    parameters = max(1, sum(segment.size for segment in trained))
    vectors = 1 - sum(segment.size for segment in matrices) / parameters
    return Size(parameters, bits_a_rank(layers), bits_a_rank(matrices), _BITS_A_FACTOR * vectors)


def messages_a_site(sync: Sync, sites: int) -> float:
    """What a site's link carries in a round, both ways, in units of its own message."""
    return sites if sync.relays(sites) else 1 + DOWN_MESSAGES


def within_budget(sync: Sync, budget: int | None, batches: int, sites: int, parameters: int) -> Sync:
    """A budget keeps the last round's bytes in hand, so it needs a bound on a message: a little above the mean."""
    if not (sync.sparse and budget):
        return sync
    messages = (2 + batches / sites / SPARSE_ROUND) * sites * messages_a_site(sync, sites)
    bits = 8 * _PAYLOAD_SHARE * max(1, budget - _SET_ASIDE * sites) / messages / max(1, parameters)
    return sync._replace(
        densest=min(sync.density or 1.0, max(_LEAST_DENSITY, density_for(_HEADROOM * bits, densest=_DENSEST_TENSOR)))
    )


class Allotment:
    """It shares a message's values out over the tensors.

    A small tensor's values each count for more, so its density is higher, by the fourth root of its smallness.
    """

    def __init__(self, layout: Layout, indices: Sequence[int], density: float) -> None:
        self._density = density
        sizes = [layout[index].size for index in indices]
        self._scale = density * sum(sizes) / max(1.0, sum(size**0.75 for size in sizes))

    def count(self, segment: Segment, shape: tuple[int, ...]) -> int:
        """For a part of that shape."""
        density = min(1.0, max(_DENSEST_TENSOR, 2 * self._density), self._scale / max(1, segment.size) ** 0.25)
        return math.ceil(math.prod(shape) * (1.0 if self._density == 1 else density))
