"""How long a step the sites' sparse messages make together.

Sites that pull in different directions have a short mean, though each has made real progress. So the mean is
*stretched* towards the sites' own mean length. The stretch is limited by how much a batch that many times larger
would lengthen the optimiser's step: by up to the root of the number of sites under Adam, and by less under SGD.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpifgm.compression.segments import Layout, offsets
from mpifgm.compression.sparse import Entries

_SAMPLE = 1 << 16  # The agreement is judged on about this many entries of each message.
_STRETCHES = 64


class Overlap(NamedTuple):
    """These are sums over the pairs of values that two sites sent for one place."""

    products: float
    magnitudes: float

    @property
    def agreement(self) -> float | None:
        """It runs from 1, where the sites' signs are all alike, to below 0. It is None if no place has two values."""
        return self.products / self.magnitudes if self.magnitudes else None


def overlap(parts: Sequence[Entries], weights: Sequence[float]) -> Overlap:
    """A long message is sampled in stretches of places, evenly spread over it."""
    longest = max((part.positions for part in parts), key=len)
    share = min(1.0, _SAMPLE / max(1, len(longest)))
    if share < 1:
        firsts = np.linspace(0, len(longest), _STRETCHES, endpoint=False).astype(np.int64)
        edges = np.stack([longest[firsts], longest[firsts + _SAMPLE // _STRETCHES - 1]], 1)
        parts = [_within(part, edges) for part in parts]
    parts = list(map(Entries.scaled, parts, weights))
    squares = sum(norm2(part) for part in parts)
    magnitudes = [Entries(part.positions, np.abs(part.values)) for part in parts]
    found = Overlap(*((norm2(Entries.combined(each)) - squares) / share for each in (parts, magnitudes)))
    return found if found.magnitudes > 1e-6 * squares / share else Overlap(0.0, 0.0)  # Less than that is rounding.


def overlap_at_the_head(parts: Sequence[Entries], weights: Sequence[float], layout: Layout) -> Overlap:
    """The same for the model's last matrix alone."""
    matrices = [
        i for i, segment in enumerate(layout) if segment.is_trained and not segment.frozen and segment.shape[1:]
    ]
    if not matrices:
        return Overlap(0.0, 0.0)
    start, stop = offsets(layout)[matrices[-1] :][:2]
    return overlap([part.within(start, stop) for part in parts], weights)


def factor(norms2: np.ndarray, products: float, sites: float, adaptive: float, gain: float, room: float) -> float:
    """What the sum of messages with these squared lengths is multiplied by.

    `adaptive` is the share of the model that has a second moment.

    `room` scales the limit, and `gain` lengthens the step beyond the stretch.
    """
    length_of_the_sum = np.sqrt(max(norms2.sum() + products, 1e-60))
    stretch = min(np.sqrt(norms2).sum() / length_of_the_sum, room * sites ** (0.25 + 0.25 * adaptive))
    return float(max(1.0, stretch) * (1 + (gain - 1) * min(1.0, sites - 1)) / sites)


def norm2(entries: Entries) -> float:
    return float(np.square(entries.values, dtype=np.float64).sum())


def _within(part: Entries, edges: np.ndarray) -> Entries:
    cuts = [slice(*pair) for pair in np.searchsorted(part.positions, edges)]
    return Entries.joined(Entries(part.positions[cut], part.values[cut]) for cut in cuts)
