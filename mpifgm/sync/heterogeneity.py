"""How alike the sites are, judged from a sample of each drift.

Every site looks at the same few hundred places of its drift, and sends the signs of the values that are larger than
their mean. The *agreement* is the mean cosine between two sites' signs. A site's *departure* is its signs less the mean
of all sites'. Noise makes sites disagree as much as unlike data does, but only data points a site the same way in round
after round. The *persistence* is the cosine between departures that are a few rounds apart.

The common direction is *lasting* as far as one site's signs now agree with another's of a few rounds ago. A lasting
direction, like a momentum, makes drifts agree far more than gradients do. So the gradients' agreement is judged by the
*news*, which is how each site's signs have changed since the last round. The *inertia* is how far they have stayed.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpifgm.compression.dense import huffman, inflate
from mpifgm.compression.segments import Layout, offsets
from mpifgm.compression.update import Signs
from mpifgm.sync.config import SPARSE_ROUND

PLACES = 512  # With this many, chance moves a cosine by about 0.04.
LAG = 3 * SPARSE_ROUND  # A momentum of 0.9 has forgotten its noise after this many batches.
# Sites become unlike above the first, and alike again below the second. Higher ones miss sites with unlike classes.
_UNLIKE, _ALIKE = 0.2, 0.15
_BY_HEART = 0.6  # Sites that have learnt a few hundred rows by heart stay below this persistence.
_EARLY_BATCHES = 96  # After this many, a site may know its rows by heart. Fewer would miss unlike data.


class Sample(NamedTuple):
    batches: int
    signs: dict[int, np.ndarray]  # Each site has a row for its parameters, and one for its statistics.


class News(NamedTuple):
    agreement: float | None = None  # It is a running mean.
    signs: dict[int, np.ndarray] = {}
    inertia: float = 0.6  # So is this. It starts a little below what a momentum of 0.9 gives.

    def after(self, signs: dict[int, np.ndarray]) -> "News":
        now = agreement([(own - self.signs.get(site, 0))[0] for site, own in signs.items()])
        if now is None:
            return self
        kept = [_unit(own[0]) @ _unit(self.signs[site][0]) for site, own in signs.items() if site in self.signs]
        inertia = _running(self.inertia, float(np.mean(kept))) if kept else self.inertia
        return News(now if self.agreement is None else _running(self.agreement, now), signs, inertia)


def places_in(layout: Layout) -> np.ndarray:
    """Positions in the whole model. A tensor has a number that grows with the root of its size."""
    roots = np.sqrt([segment.size * (segment.is_trained and not segment.frozen) for segment in layout])
    counts = np.ceil(PLACES * roots / max(1.0, roots.sum())).astype(int)
    # Multiples of the golden ratio spread evenly, and never fall into step with a matrix's rows.
    spread = np.arange(counts.sum()) * (math.sqrt(5) - 1) / 2 % 1
    starts = offsets(layout)
    return np.unique(np.repeat(starts[:-1], counts) + (spread * np.repeat(np.diff(starts), counts)).astype(np.int64))


def large_signs(values: np.ndarray) -> np.ndarray:
    return (np.sign(values) * (np.abs(values) > np.abs(values).sum() / max(1, values.size))).astype(np.int8)


def coded(signs: np.ndarray) -> Signs:
    return Signs(len(signs), huffman((signs + 1).astype(np.uint8)))


def decoded(signs: Signs) -> np.ndarray:
    return np.frombuffer(inflate(signs.data, signs.size, -15), np.uint8).clip(0, 2).astype(np.int8) - 1


def rows_of(signs: Signs, statistics: np.ndarray) -> np.ndarray:
    """`statistics` is the drift of buffers such as BatchNorm's, which shows inputs of another scale."""
    rows = np.zeros((2, PLACES), np.int8)
    evenly = statistics[:: max(1, math.ceil(len(statistics) / PLACES))]
    for row, values in zip(rows, (decoded(signs), large_signs(evenly)), strict=True):
        row[: min(PLACES, len(values))] = values[np.linspace(0, len(values) - 1, min(PLACES, len(values)), dtype=int)]
    return rows


def agreement(signs: Sequence[np.ndarray]) -> float | None:
    """It is None unless two sites have moved."""
    moved = [own for own in signs if own.any()]
    return _across_sites(moved, moved) if len(moved) > 1 else None


def followed(
    earlier: tuple[Sample, ...], now: Sample, persistence: float, lasting: float
) -> tuple[tuple[Sample, ...], float, float]:
    """The samples to keep, and the running means of the persistence and of how lasting the common direction is."""
    if len(now.signs) < 2 or (earlier and now.batches - earlier[-1].batches < SPARSE_ROUND):
        return earlier, persistence, lasting
    old = [sample for sample in earlier if now.batches - sample.batches >= LAG]
    if old and len(both := sorted(old[-1].signs.keys() & now.signs.keys())) > 1:
        then, since = ([sample.signs[site] for site in both] for sample in (old[-1], now))
        persistence = _running(persistence, _persistence(then, since))
        lasting = _running(lasting, _across_sites([own[0] for own in then], [own[0] for own in since]))
    return (*earlier[len(old) :], now), persistence, lasting


def _running(mean: float, value: float) -> float:
    return (mean + value) / 2


def _unit(signs: np.ndarray) -> np.ndarray:
    return signs / max(1.0, float(np.linalg.norm(signs)))


def _across_sites(one: Sequence[np.ndarray], other: Sequence[np.ndarray]) -> float:
    """The mean cosine between a site's row in `one` and any other site's in `other`."""
    first, second = (np.array([_unit(row) for row in rows]) for rows in (one, other))
    return float((first.sum(0) @ second.sum(0) - (first * second).sum()) / (len(one) * (len(one) - 1)))


def are_unlike(persistence: float, batches: int, best_agreement: float, were_unlike: bool) -> bool:
    """Sites that have trained for a while, or that once agreed well, may only have learnt their own rows by heart."""
    if were_unlike:  # Keeping close lowers the persistence a little, which must not end it.
        return persistence > _ALIKE
    is_early = batches <= _EARLY_BATCHES
    return persistence > (np.clip(best_agreement, _UNLIKE, _BY_HEART).item() if is_early else _BY_HEART)


def differ_from_the_start(batches: int, best_agreement: float) -> bool:
    """For what the user is told. Even a site with very few rows takes longer than this to learn them by heart."""
    return batches <= 2 * LAG + SPARSE_ROUND and best_agreement < _BY_HEART


def _persistence(then: Sequence[np.ndarray], now: Sequence[np.ndarray]) -> float:
    """The highest of three, because a site may keep to its own rows of an embedding while the signs there change."""
    departures = []
    for signs in (then, now):
        rows = np.array([(own[0], np.abs(own[0]), own[1]) for own in signs], float)
        departures.append((rows - rows.mean(0)).swapaxes(0, 1).reshape(3, -1))
    lengths = np.prod(np.linalg.norm(departures, axis=2), 0)
    return float((np.prod(departures, 0).sum(1) / np.maximum(lengths, 1.0)).max())
