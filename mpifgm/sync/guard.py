"""Keeping one site from ruining the shared model by accident.

A long update is not a wrong one: a site that meets new data has far more to say than those that have converged. So an
update is only *bounded*, at a few times the longest that the middle site's has ever been, and it still counts. A site
is left out only while it is *broken*, which is when one round has moved its weights further than a new model is long,
and far further than the other sites' have ever moved.
"""

import math
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from mpifgm.compression.segments import Layout
from mpifgm.protocols.base import Stateful

BOUND = 3.0  # Honest sites with unlike data stay within this factor of the middle one.
BROKEN = 8.0  # No difference of data has been seen to explain this factor, at the size of a whole model.


class Length(NamedTuple):
    value: float
    batches: int

    def over(self, batches: int) -> float:
        """The most that it could be after that many batches."""
        return self.value * max(1.0, batches / max(1, self.batches))


def length_of_a_new_model(layout: Layout) -> float:
    """The usual initialisations give each row of a matrix a length near 1."""
    return math.sqrt(sum(math.prod(s.shape[:1]) for s in layout if s.is_trained and not s.frozen))


class Guard(Stateful):
    saved: ClassVar[tuple[str, ...]] = ("longest", "broken")
    longest: Length
    broken: set[int]

    def __init__(self) -> None:
        self.longest, self.broken = Length(0.0, 1), set()

    def trust(self, lengths: Mapping[int, Length], model_length: float) -> dict[int, float]:
        """What each site's weight is multiplied by."""
        moving = {site: length for site, length in lengths.items() if length.value}
        trust = dict.fromkeys(lengths, 1.0)
        if len(moving) < 2:  # A site that trains alone can be compared with nobody, so it stays as it was judged.
            return trust | {site: 0.0 for site in self.broken & moving.keys() if moving[site].value > model_length}
        batches = max(length.batches for length in moving.values())
        in_order = sorted(moving.values(), key=lambda length: length.over(batches))
        # Of two sites, either may be the odd one. So the longer sets the bound, and the shorter what is usual.
        shorter, longer = in_order[(len(in_order) - 1) // 2], in_order[len(in_order) // 2]
        self.longest = max(self.longest, shorter, key=lambda length: length.value)
        for site, length in moving.items():
            usual = max(self.longest.over(length.batches), shorter.over(length.batches))
            is_broken = length.value > max(model_length, BROKEN * usual)
            (self.broken.add if is_broken else self.broken.discard)(site)
            bound = BOUND * max(usual, longer.over(length.batches))
            trust[site] = 0.0 if is_broken else min(1.0, bound / length.value)
        return trust
