"""Keeping one site from ruining the shared model by accident.

An update is suspect if it is far longer than the other sites' of that round, and also far longer than that site's own
have been. It then counts for less, or for nothing. Both tests must fail, because everyone's updates grow when the
learning rate does. Only updates that were like the others' make up a site's past, so a site that is far off from its
first round is held back too.
"""

import math
from collections.abc import Mapping
from statistics import median
from typing import ClassVar, NamedTuple

from mpifgm.protocols.base import Stateful

_FACTOR = 4.0
_FIRST_FACTOR_OF_TWO = 25.0  # Of two sites with no past, either may be the odd one.
_LEAST_TRUST = 0.1


class Length(NamedTuple):
    value: float
    batches: int

    def over(self, batches: int) -> float:
        """The most that it could be after that many batches."""
        return self.value * max(1.0, batches / max(1, self.batches))


class Guard(Stateful):
    saved: ClassVar[tuple[str, ...]] = ("usual",)

    def __init__(self) -> None:
        self.usual: dict[int, tuple[float, int]] = {}  # These are each site's lengths, while it was trusted.

    def trust(self, lengths: Mapping[int, Length]) -> dict[int, float]:
        """What each site's weight is multiplied by."""
        moving = {site: length for site, length in lengths.items() if length.value}
        trust, earlier = dict.fromkeys(lengths, 1.0), {site: Length(*usual) for site, usual in self.usual.items()}
        # One median serves a large run, where leaving a site out of it would change little.
        in_order = sorted(moving, key=lambda site: moving[site].value)
        middle = in_order[max(0, len(in_order) // 2 - 3) :][:7]
        for site, length in moving.items():
            # A site that trains on alone is held to its own past, and to the others'.
            others = [moving[other] for other in middle if other != site]
            others = others or [usual for other, usual in earlier.items() if other != site]
            if not others:
                continue
            limit = median(other.over(length.batches) for other in others)
            limit *= _FIRST_FACTOR_OF_TWO if len(others) == 1 and site not in earlier else _FACTOR
            if length.value <= limit:
                self._remember(site, length)
            if site in earlier:
                limit = max(limit, _FACTOR * earlier[site].over(length.batches))
            share = min(1.0, limit / length.value) ** 2
            trust[site] = share if share >= _LEAST_TRUST else 0.0
        return trust

    def _remember(self, site: int, length: Length) -> None:
        value, batches = self.usual.get(site, length)
        self.usual[site] = math.sqrt(Length(value, batches).over(length.batches) * length.value), length.batches
