"""Choosing each round's threshold: fixed, calibrated from the drift, or steered by a byte budget."""

import math
from typing import NamedTuple

from mpifgm.compression.update import Rate
from mpifgm.protocols.base import Setting, Stateful

FIRST_ROUND = 4  # batches a site; there is no drift yet to calibrate from
LONGEST_ROUND, SHORTEST_ROUND = 500, 2
# Rounds last this many times the root of a site's batches: in the whole run, or so far if its length is unknown.
_LENGTH_FACTOR, _OPEN_ENDED_FACTOR = 1.1, 2.0
_DRIFT_EXPONENT = 1.4  # squared drift grows with batches between diffusion (1) and a straight line (2)
# A round that outlasts its aim by this factor is ended. A falling learning rate shrinks the drift faster than the
# threshold follows, and sites with unlike data need those last rounds most.
_PATIENCE = 1.15
# Sparse rounds are so short that polls would cost as much as the drifts. Their length ends them, unless the squared
# drift reaches this many times the usual; below four, a steady site would send an increment in every round.
_SPARSE_HEADROOM = 6
_EXACT_FRACTION = 0.05
_CONTROL_MESSAGES = 40  # a site, in one round; kept in hand under a budget


class Terms(NamedTuple):
    threshold: float  # infinite: do not monitor
    patience: int  # batches after which a site asks for the round's end; 0 for never
    rate: Rate | None = None

    def at(self, rate: Rate) -> "Terms":
        return self._replace(rate=None if rate._replace(length=0) == Rate() else rate)


UNMONITORED = Terms(math.inf, 0)


class Pacer(Stateful):
    saved = ("calibrated", "clock", "seen", "spent", "round_began", "round_cost")

    def __init__(self, threshold: float | str, setting: Setting) -> None:
        self.setting = setting
        self.fixed = None if isinstance(threshold, str) else threshold
        if self.fixed is None and setting.sums:
            self.fixed = _EXACT_FRACTION
        self._largest_share = max(setting.shares)
        self.calibrated = 0.0
        self.clock = 0  # batches that the fastest site of each round trained, summed
        self.seen = 0  # batches of all sites
        self.spent = self.round_began = self.round_cost = 0

    def charge(self, payload: int, messages: int = 1) -> None:
        if self.setting.budget:
            self.spent += messages * (payload + self.setting.budget.per_message)

    def can_afford_a_round(self) -> bool:
        """Whether the budget covers another collection and step, and then the final ones, at their largest."""
        return self.setting.budget is None or self._spare() >= largest_round(self.setting)

    def first(self, unit: float) -> Terms:
        if not self.can_afford_a_round():
            return UNMONITORED
        if self.fixed is not None:
            return Terms(self.fixed * unit, 0)
        if self.setting.rate.bit_rate:
            return Terms(math.inf, min(FIRST_ROUND, self.setting.rate.length))
        return Terms(math.inf, round(self.length()) if self.setting.budget else FIRST_ROUND)

    def count_round(self, batches: list[int]) -> None:
        self.clock += max(batches, default=0)
        self.seen += sum(batches)
        self.round_cost, self.round_began = self.spent - self.round_began, self.spent

    def allowance(self) -> float:
        """The bytes that the budget leaves for each remaining batch of the fastest site."""
        if not self.setting.budget:
            return math.inf
        return max(1, self._spare() - largest_round(self.setting) / 2) / max(1.0, self._batches_left())

    def next(self, measure: float, longest: int, unit: float, rate: Rate) -> Terms:
        """`measure` is the monitored value that the round reached, after `longest` batches at the fastest site."""
        if not self.can_afford_a_round():
            return UNMONITORED
        if self.fixed is not None and not self.setting.budget:
            return Terms(self.fixed * unit, 0)
        # A codec that has no bit rate can keep a budget only by the length of its rounds.
        is_set_by_codec = rate.length and (rate.bit_rate or not self.setting.budget)
        length = rate.length if is_set_by_codec else self.length()
        if is_set_by_codec and self.setting.budget:  # Its largest messages may not use it up.
            length = max(SHORTEST_ROUND, min(length, self.length()))
        if longest and measure > 0 and self.setting.monitors:
            predicted = measure * (length / longest) ** (1 if self.setting.sums else _DRIFT_EXPONENT)
            # Averaging with the old value lets a burst of drift end rounds early, as monitoring should.
            # After a rise this large, though, the old value dates from a learning rate near zero.
            trusted = predicted < 16 * self.calibrated
            self.calibrated = math.sqrt(predicted * self.calibrated) if trusted else predicted
        if is_set_by_codec:
            could_end_sooner = self.calibrated and length > SHORTEST_ROUND
            return Terms(_SPARSE_HEADROOM * self.calibrated if could_end_sooner else math.inf, round(length))
        if not self.setting.budget and self._batches_left() < _PATIENCE * length:
            return Terms(math.inf, math.ceil(_PATIENCE * length))  # the final synchronisation is near enough
        return Terms(self.calibrated or math.inf, math.ceil(length * (_PATIENCE if self.calibrated else 1)))

    def length(self) -> float:
        """The batches that the next round should last at the fastest site."""
        if not self.setting.budget:
            planned = (self.setting.batches or 0) * self._largest_share
            aim = _LENGTH_FACTOR * math.sqrt(planned) if planned else _OPEN_ENDED_FACTOR * math.sqrt(self.clock)
            return min(LONGEST_ROUND, max(FIRST_ROUND, aim))
        rounds = 1 + self._spare() / (self.round_cost or largest_round(self.setting))
        return max(1.0, self._batches_left() / rounds)

    def _batches_left(self) -> float:
        """At the fastest site."""
        return ((self.setting.batches or math.inf) - self.seen) * self._largest_share

    def _spare(self) -> int:
        budget = self.setting.budget
        assert budget
        return budget.bytes - budget.runtime_bytes() - self.spent - largest_round(self.setting)


def largest_round(setting: Setting) -> int:
    budget = setting.budget
    assert budget
    return len(setting.shares) * (2 * budget.largest_message + _CONTROL_MESSAGES * budget.per_message)


def stride(every: float, rank: int, setting: Setting) -> float:
    """This site's part of `every` batches a site, when they are dealt by the rates."""
    return every * len(setting.shares) * setting.shares[rank - 1]


def reached(batches: int, due: float) -> bool:
    return batches >= math.floor(due + 1e-6)
