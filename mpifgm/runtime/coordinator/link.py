"""Telling the steering how many bits a site's link carries while one batch is trained.

A site sends a tiny frame just before each drift. The time between the two arrivals is how long the drift took to cross
the link, whatever the latency was and however long the site took to answer.
"""

import time
from collections import deque
from statistics import median

from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.sync.steering import Steering

_WINDOW = 5
_JITTER_SECONDS = 0.004  # A busy host puts this much between two frames, even on the fastest link.


class LinkWatch:
    def __init__(self, hub: Hub, steering: Steering) -> None:
        self._hub, self._steering = hub, steering
        self._seconds_a_bit: dict[int, deque[float]] = {}
        self._seconds_a_batch: deque[float] = deque(maxlen=_WINDOW)
        self._last: tuple[float, int] | None = None
        hub.wire.on_timed_frame = self._timed

    def after_round(self) -> None:
        now, batches = time.monotonic(), self._steering.batches
        if self._last and batches > self._last[1]:
            turns = len(self._hub.live) if self._hub.simulated else 1  # Simulated sites train one after another.
            self._seconds_a_batch.append((now - self._last[0]) / (batches - self._last[1]) / max(1, turns))
        self._last = now, batches
        given = self._hub.config.sync.link_bits
        measured = (own for site, own in self._seconds_a_bit.items() if site in self._hub.live and len(own) > 2)
        slowest = max([1 / given if given else 0.0, *map(median, measured)])
        is_known = slowest and self._seconds_a_batch
        self._steering.link_bits = median(self._seconds_a_batch) / slowest if is_known else None

    def _timed(self, site: int, size: int, seconds: float) -> None:
        crossing = max(0.0, seconds - _JITTER_SECONDS)
        self._seconds_a_bit.setdefault(site, deque(maxlen=_WINDOW)).append(crossing / (8 * size))
