"""The limits that the steering is told: what a site's link carries, what a round costs, and what a budget leaves."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from statistics import mean, median
from typing import NamedTuple

from mpifgm.compression.segments import Layout, anchor_bytes
from mpifgm.errors import Refusal
from mpifgm.protocols.base import Budget
from mpifgm.protocols.pacing import Pacer, largest_round
from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.sync.steering import Steering

_WINDOW = 5
_JITTER_SECONDS = 0.004  # A busy host puts this much between two frames, even on the fastest link.
# A private site does not tell its times, so its rounds are taken to be dear, and its steps slow to come.
_UNTOLD = {"round_cost": 1.0, "exchange": 2.0}
_TOLD_BY = 100  # Any other site has told its times within this many batches.
# Upper bounds, in bytes.
_PER_MESSAGE = 48
_PER_SITE = 8_000  # start-up, at most a hundred progress reports, and the ending
_PER_SEGMENT = 100
_PER_TICK = 14
_MARGIN = 0.005  # for heartbeats and checkpoints, which go by the clock


class _Crossing(NamedTuple):
    start: float
    end: float
    bits: int


def limits_at_first(hub: Hub) -> Mapping[str, float]:
    """They hold for good in a run that measures nothing. Any other waits at first, to time its steps."""
    if hub.config.timing != "free":
        return {"exchange": 2.0 * hub.config.network.delay}
    return hub.given_limits


class LinkWatch:
    """A site sends a tiny frame just before each drift. The time between the two arrivals is how long the drift took to
    cross the link, whatever the latency was and however long the site took to answer. Drifts on links of their own
    cross at the same time, and those on a shared link cross in turn. So what counts is the time for which any crossed.
    """

    def __init__(self, hub: Hub, steering: Steering | None) -> None:
        self._hub, self._steering = hub, steering
        self._crossings: list[_Crossing] = []
        self._seconds_a_bit: deque[float] = deque(maxlen=_WINDOW)
        self._seconds_a_batch: deque[float] = deque(maxlen=_WINDOW)
        self._paces: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_WINDOW))
        self._last = time.monotonic(), steering.state.batches if steering else 0
        self._costs: dict[int, deque[tuple[float, float]]] = defaultdict(lambda: deque(maxlen=_WINDOW))

    def timed(self, size: int, seconds: float) -> None:
        now = time.monotonic()
        self._crossings.append(_Crossing(now - max(0.0, seconds - _JITTER_SECONDS), now, 8 * size))
        self._steer()

    def take_pace(self, site: int, batch_seconds: float | None, overheads: Sequence[float] = ()) -> None:
        if batch_seconds and 0 < batch_seconds < math.inf:
            self._paces[site].append(batch_seconds)
        if self._steering and len(overheads) == 2 and all(0 <= share < math.inf for share in overheads):
            rate = self._steering.plan.rate
            self._costs[site].append((overheads[0] * rate.length, rate.lag + overheads[1] * rate.length))

    def after_round(self) -> None:
        now, batches = time.monotonic(), self._steering.state.batches if self._steering else 0
        if batches > self._last[1]:
            turns = len(self._hub.live) if self._hub.simulated else 1  # Simulated sites train one after another.
            self._seconds_a_batch.append((now - self._last[0]) / (batches - self._last[1]) / max(1, turns))
        self._last = now, batches
        if self._crossings:
            self._seconds_a_bit.append(self._in_this_round())
        self._crossings = []
        self._tell_the_costs()
        self._steer()

    def bits_a_second(self) -> float | None:
        """It is infinite where the link is too fast to measure, and None where nothing is known of it."""
        speeds = [given] if (given := self._hub.config.sync.link_bits) else []
        if self._seconds_a_bit:
            speeds.append(_speed(median(self._seconds_a_bit)))
        return min(speeds, default=None)

    def batch_seconds(self) -> dict[int, float]:
        """Each site's, with its own work on the rounds and without its waits."""
        return {site: median(own) for site, own in self._paces.items() if site in self._hub.live}

    def _tell_the_costs(self) -> None:
        costs = [own for site, own in self._costs.items() if site in self._hub.live]
        if self._steering and costs:
            work, exchange = ([median(pair[side] for pair in own) for own in costs] for side in (0, 1))
            waited = self._hub.loops.exchange_wait(exchange)
            # Time that went on coding must not count as time for more of it.
            training = self._time_a_batch() / (1 + median(work) / max(1, self._steering.plan.rate.length))
            self._steering.set_limits(round_cost=median(work), exchange=waited, batch_seconds=training)
        elif self._steering and self._last[1] >= _TOLD_BY and self._hub.may_lag:
            self._steering.set_limits(**_UNTOLD)

    def _steer(self) -> None:
        """A link that slows down counts at once, as a message that is too small costs less than a long wait."""
        speed = min(self.bits_a_second() or math.inf, _speed(self._in_this_round()))
        if self._steering and "link_bits" not in self._hub.given_limits:
            bits = speed * self._time_a_batch()
            self._steering.set_limits(link_bits=bits if bits < math.inf else None)

    def _time_a_batch(self) -> float:
        """A round that waits for the link lasts longer, which must not count as more time for the link."""
        slowest = max(self.batch_seconds().values(), default=math.inf)
        return min(median(self._seconds_a_batch or [math.inf]), slowest)

    def _in_this_round(self) -> float:
        """The seconds that a bit has taken."""
        return _busy_seconds(self._crossings) / mean([crossing.bits for crossing in self._crossings] or [1])


def _speed(seconds_a_bit: float) -> float:
    return 1 / seconds_a_bit if seconds_a_bit else math.inf


def _busy_seconds(crossings: list[_Crossing]) -> float:
    busy, counted_until = 0.0, -math.inf
    for start, end, _ in sorted(crossings):
        busy += max(0.0, end - max(start, counted_until))
        counted_until = max(counted_until, end)
    return busy


class Allowance:
    """The part of `sync.budget` that the runtime keeps for its own messages.

    It is a fixed estimate, so that deterministic runs stay so. The true count takes over if it is larger.
    """

    def __init__(self, hub: Hub, layout: Layout, largest: int, batches: int | None, sends_model_file: bool) -> None:
        self._hub, self._layout, self.sends_model_file = hub, layout, sends_model_file
        total, self._batches = hub.config.sync.budget_bytes, batches or 0
        if total is not None and not batches:
            raise Refusal("sync.budget needs a run of known length. Give join total_steps, or set stop.batches.")
        self.budget = None if total is None else Budget(total, largest, _PER_MESSAGE, self._runtime_bytes)
        self.pacer: Pacer | None = None  # the coordinator's, which is built from `budget`

    def check(self) -> None:
        if self.budget and self.pacer:
            least = self._runtime_bytes() + largest_round(self.pacer.setting)
            if least > self.budget.bytes:
                raise Refusal(
                    f"sync.budget = {self._hub.config.sync.budget} cannot cover what has been sent, the start and one "
                    f"final synchronisation of this model. Allow at least {least * 1.01 / 1e6 + 0.005:.2f}MB, "
                    "or compress more."
                )

    def _runtime_bytes(self) -> int:
        assert self.budget and self.pacer
        hub, config = self._hub, self._hub.config
        model = anchor_bytes(self._layout)
        reserve = int(_MARGIN * self.budget.bytes) + hub.sites * _PER_SITE
        reserve += 2 * model if self.sends_model_file and hub.log else 0  # tied tensors are stored twice
        tick = _PER_TICK if config.timing != "free" else 0
        start = hub.sites * (_PER_SITE + _PER_SEGMENT * len(self._layout) + (model if config.data.warmup else 0))
        unaccounted = sum(hub.byte_counts()) - self.pacer.spent
        if not tick and self.pacer.clock:
            # Estimates of small messages are well above their size. The last step may have yet to be counted.
            return reserve + unaccounted + self.pacer.round_cost
        ticks_to_come = tick * (self._batches - hub.members.batches)
        return reserve + max(start + tick * hub.members.batches, unaccounted) + ticks_to_come
