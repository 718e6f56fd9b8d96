"""Telling unlike data from noise, by whether it lasts.

A site's *departure* is its message less the mean of all messages. Noise makes sites disagree as much as unlike data
does, but only data points a site the same way in round after round. Momentum carries noise on for a round or two, so
departures are compared three rounds apart, through a sketch. The magnitudes get a sketch of their own, because a site
may keep to its own rows of an embedding table while the direction there changes.
"""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from mpifgm.compression.sparse import Entries
from mpifgm.protocols.base import Stateful

_LAG = 3
_CELL_BITS = 8  # A sketch has 256 numbers.
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # Multiplying by this spreads neighbouring places over all the cells.


class Departures(Stateful):
    saved: ClassVar[tuple[str, ...]] = ("earlier",)
    earlier: tuple[dict[int, np.ndarray], ...]

    def __init__(self) -> None:
        self.earlier = ()

    def persistence(self, messages: Mapping[int, Entries]) -> float | None:
        """The larger cosine between these departures and those of three rounds ago, once there are any."""
        sketches = {site: _sketch(entries) for site, entries in messages.items()}
        mean = np.mean(list(sketches.values()), 0)
        now = {site: sketch - mean for site, sketch in sketches.items()}
        then = self.earlier[0] if len(self.earlier) == _LAG else {}
        self.earlier = (*self.earlier, now)[-_LAG:]
        if not (both := [site for site in now if site in then]):
            return None
        ours, theirs = (np.hstack([side[site] for site in both]) for side in (now, then))
        lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
        return float(((ours * theirs).sum(1) / lengths).max()) if lengths.all() else None


def _sketch(entries: Entries) -> np.ndarray:
    """It has a row for the values, and one for their magnitudes."""
    mixed = entries.positions.astype(np.uint64) * _MIXER
    cells = (mixed ^ (mixed >> np.uint64(32))) * _MIXER >> np.uint64(63 - _CELL_BITS)
    sums = [
        np.bincount(cells.astype(np.int64), values, 2 << _CELL_BITS)
        for values in (entries.values, np.abs(entries.values))
    ]
    plus, minus = np.split(np.stack(sums), 2, axis=1)
    return plus - minus
