"""Telling the steering how many bits a site's link carries while one batch is trained.

A site sends a tiny frame just before each drift. The time between the two arrivals is how long the drift took to cross
the link, whatever the latency was and however long the site took to answer. Drifts on links of their own cross at the
same time, and those on a shared link cross in turn. So what counts is the time for which any of them was crossing.
"""

import math
import time
from collections import deque
from statistics import mean, median
from typing import NamedTuple

from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.sync.steering import Steering

_WINDOW = 5
_JITTER_SECONDS = 0.004  # A busy host puts this much between two frames, even on the fastest link.


class _Crossing(NamedTuple):
    start: float
    end: float
    bits: int


class LinkWatch:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._crossings: list[_Crossing] = []
        self._seconds_a_bit: deque[float] = deque(maxlen=_WINDOW)
        self._seconds_a_batch: deque[float] = deque(maxlen=_WINDOW)
        self._last: tuple[float, int] | None = None

    def after_round(self, steering: Steering) -> None:
        now, batches = time.monotonic(), steering.state.batches
        if self._last and batches > self._last[1]:
            turns = len(self._hub.live) if self._hub.simulated else 1  # Simulated sites train one after another.
            self._seconds_a_batch.append((now - self._last[0]) / (batches - self._last[1]) / max(1, turns))
        self._last = now, batches
        crossings, self._crossings = self._crossings, []
        if crossings:
            self._seconds_a_bit.append(_busy_seconds(crossings) / mean(crossing.bits for crossing in crossings))
        speed = self.bits_a_second() or math.inf
        is_known = speed < math.inf and self._seconds_a_batch
        steering.set_limits(link_bits=median(self._seconds_a_batch) * speed if is_known else None)

    def bits_a_second(self) -> float | None:
        """It is infinite where the link is too fast to measure, and None where nothing is known of it."""
        speeds = [given] if (given := self._hub.config.sync.link_bits) else []
        if len(self._seconds_a_bit) > 2:
            speeds.append(1 / seconds if (seconds := median(self._seconds_a_bit)) else math.inf)
        return min(speeds, default=None)

    def timed(self, size: int, seconds: float) -> None:
        now = time.monotonic()
        self._crossings.append(_Crossing(now - max(0.0, seconds - _JITTER_SECONDS), now, 8 * size))


def _busy_seconds(crossings: list[_Crossing]) -> float:
    busy, counted_until = 0.0, -math.inf
    for start, end, _ in sorted(crossings):
        busy += max(0.0, end - max(start, counted_until))
        counted_until = max(counted_until, end)
    return busy
