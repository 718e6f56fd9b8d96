"""Functional geometric monitoring: synchronise only when ψ, the sum of the sites' ζ, is nearly spent."""

import math
from typing import Annotated, Literal

from pydantic import Field, field_validator

from mpifgm.errors import RunError
from mpifgm.messages import COORDINATOR, Message, Send
from mpifgm.protocols import rounds, safe
from mpifgm.protocols.base import Definition, Merger, Note, Replica, Setting
from mpifgm.protocols.rounds import MonitorConfig, RoundCoordinator, RoundSite
from mpifgm.settings import AnyCase, Name, builtin_or_function

EPSILON = 0.01
_CUTOFFS = {"safe": 0.5, "published": 0.01}


class Config(MonitorConfig):
    name: Literal["fgm"] = "fgm"
    safe_function: Name = "ball"
    rebalance: Annotated[Literal["off", "safe", "published"], AnyCase] = "off"
    cutoff: Annotated[float, Field(gt=0, lt=1)] | None = None

    @field_validator("safe_function")
    @classmethod
    def _known(cls, name: str) -> str:
        return builtin_or_function(name, safe.BUILT_IN)

    def check(self, sites: int, seed: int) -> None:
        safe.named(self.safe_function)


class Quantum(Message, kind="control", code=56):
    round: int
    subround: int
    theta: float
    halved: bool  # the site has given half of its ζ to the coordinator's balance


class Increment(Message, kind="control", code=57):
    round: int
    subround: int
    amount: int


class Poll(Message, kind="control", code=58):
    round: int
    subround: int


class Zeta(Message, kind="control", code=59):
    round: int
    subround: int
    value: float


def _safe_function(config: Config, setting: Setting) -> safe.SafeFunction:
    # A summed statistic reports the trace of its drift as `norm2`, so this is f·tr K/k − tr ΔK.
    return setting.zeta or (safe.quadratic if setting.sums else safe.named(config.safe_function))


class FgmSite(RoundSite):
    saved = ("subround", "theta", "reported", "counter", "halved")

    def __init__(self, rank: int, config: Config, setting: Setting, replica: Replica) -> None:
        super().__init__(rank, config, setting, replica)
        self.zeta = _safe_function(config, setting)
        self.subround = self.counter = 0
        self.theta = 0.0  # 0 between subrounds
        self.reported: float | None = None  # the value that went into ψ; None if that was ζ(E)
        self.halved, self.sends_unasked = False, config.rebalance == "off"

    def begin_round(self) -> list[Send]:
        self.theta, self.reported = 0.0, None
        return []

    def test(self) -> list[Send]:
        if not self.theta:
            return []
        assert self.reported is not None
        self.monitored = self._value(1)
        counter = math.floor(min((self.reported - self.monitored) / self.theta, 2**31))
        if counter <= self.counter:
            return []
        amount, self.counter = counter - self.counter, counter
        if counter > len(self.setting.shares):
            self.hold()  # a poll is certain, so the lag starts now
        return [Send(COORDINATOR, Increment(self.round, self.subround, amount))]

    def handle(self, sender: int, message: Message) -> list[Send]:
        match message:
            case Quantum() | Poll() if self.sent and self.sends_unasked:
                return []  # It has crossed the drift, which ends the round.
            case Quantum(self.round, subround, theta, halved):
                self.subround, self.theta, self.halved, self.counter = subround, theta, halved, 0
                if self.reported is None or self.sent:
                    self.reported = self._value(0)
                self.held_at, self.sent = None, False
                return []
            case Poll(self.round, self.subround):
                self.theta, self.reported = 0.0, self._value(1)
                self.hold()
                return [Send(COORDINATOR, Zeta(self.round, self.subround, self.reported))]
        return super().handle(sender, message)

    def _value(self, scale: float) -> float:
        share = 0.5 if self.halved else 1.0
        return share * self.zeta(self.threshold, scale / share, self.replica.drift_norm2, self.replica.vectors)


class FgmCoordinator(RoundCoordinator):
    saved = ("subround", "counter", "polling", "answers", "own_term")

    def __init__(self, config: Config, setting: Setting, merger: Merger) -> None:
        super().__init__(config, setting, merger)
        self.zeta = _safe_function(config, setting)
        self.subround = self.counter = 0
        self.polling = False
        self.answers: dict[int, float] = {}
        self.own_term = 0.0  # the balance vector's part of ψ, as the polls count it

    def begin_round(self) -> list[Send]:
        self.subround, self.own_term, self.polling = 0, 0.0, False
        if self.threshold == math.inf:
            return []
        if (full := self._full_psi()) <= 0:
            raise RunError("the safe function must be positive at the shared model, where x equals e.")
        return self._start_subround(full)

    def monitor(self, sender: int, message: Message) -> list[Send]:
        match message:
            case Increment() | Zeta() if self.collecting:
                return []
            case Increment(_, subround, amount):
                if subround < self.subround or self.polling:
                    return []  # the poll has covered it
                self.counter += amount
                if self.counter <= len(self.live):
                    return []
                self.polling, self.answers = True, {}
                return self.broadcast(Poll(self.round, self.subround))
            case Zeta(_, subround, _) if subround < self.subround:
                return []
            case Zeta(_, self.subround, value) if self.polling:
                self.answers[sender] = value
                return self._polled() if len(self.answers) == len(self.live) else []
        return super().monitor(sender, message)

    def awaited(self) -> set[int]:
        return self.live - self.answers.keys() if self.polling and not self.collecting else super().awaited()

    def go_on(self) -> list[Send]:
        if self.collecting:
            return super().go_on()
        self.answers |= dict.fromkeys(self.awaited(), math.fsum(self.answers.values()) / len(self.answers))
        return self._polled()

    def collected(self) -> list[Send]:
        mode = self.config.rebalance
        # A round that is merely overdue, or is restarted after a loss, is not spent.
        spent = self.polling and not (self.concluding or self.is_flushing or self.joining)
        if mode == "off" or not spent or not self.contributors or not self.pacer.can_afford_a_round():
            return self.end_round()
        count, full = len(self.contributors), self._full_psi()
        at_anchor = full / len(self.live)
        own_term = count / 2 * self._zeta(2 / count)
        sites_term = full - len(self.contributors & self.live) / 2 * at_anchor
        psi = own_term + sites_term
        if psi < (self.config.cutoff or _CUTOFFS[mode]) * full:
            return self.end_round()
        self.rebalances += 1
        self.notes.append(Note("rebalance", psi, self.threshold))
        self.own_term = own_term if mode == "safe" else count / 2 * at_anchor
        return self._start_subround(psi)

    def measure(self) -> float:
        lengths = [self.norms[site] for site in sorted(self.norms)]
        if self.config.safe_function == "ball" and not self.setting.sums:
            return (sum(lengths) / len(self.live)) ** 2
        return sum(length**2 for length in lengths) / len(self.live)

    def _polled(self) -> list[Send]:
        psi = self.own_term + math.fsum(self.answers.values())
        if psi > EPSILON * self._full_psi() and self.pacer.can_afford_a_round():
            return self._start_subround(psi)
        self.notes.append(Note("spent", psi, self.threshold))
        return self.collect()

    def _start_subround(self, psi: float) -> list[Send]:
        self.subround += 1
        self.subrounds += 1
        self.counter, self.polling = 0, False
        self.notes.append(Note("subround", psi, self.threshold))
        self.pacer.charge(0, len(self.live))
        theta = psi / (2 * len(self.live))
        quantum = self.round, self.subround, theta
        return [Send(site, Quantum(*quantum, site in self.contributors)) for site in sorted(self.live)]

    def _zeta(self, scale: float) -> float:
        return self.zeta(self.threshold, scale, self.merger.balance_norm2, self.merger.vectors)

    def _full_psi(self) -> float:
        return len(self.live) * self._zeta(0)


_MESSAGES = (*rounds.MESSAGES, Quantum, Increment, Poll, Zeta)
DEFINITION = Definition(Config, FgmSite, FgmCoordinator, _MESSAGES, can_be_paced=True)
