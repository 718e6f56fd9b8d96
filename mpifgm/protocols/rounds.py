"""The synchronisation that most protocols share: collect the drifts, then send everyone one step.

A subclass decides when. A site may train on meanwhile, until it is `sync.max_lag` batches ahead.

A site that has trained the round's length sends its drift unasked, so such a round takes one round trip. The first
drift to arrive makes the coordinator ask the other sites, in case they are slower.
"""

import math
from typing import Annotated, Any, ClassVar, Literal

from mpifgm.compression.update import Rate, Update
from mpifgm.messages import COORDINATOR, Message, Send
from mpifgm.protocols.base import CoordinatorMachine, Merger, Names, Note, ProtocolConfig, Replica, Setting, SiteMachine
from mpifgm.protocols.pacing import Pacer, Terms
from mpifgm.settings import AnyCase, Count, Positive


class MonitorConfig(ProtocolConfig):
    threshold: Annotated[Literal["auto"], AnyCase] | Positive = "auto"
    check_every: Count = 1


class Begin(Message, kind="control", code=48):
    """The terms of the first round. Later ones come with the step."""

    terms: Terms


class Overdue(Message, kind="control", code=49):
    round: int


class Collect(Message, kind="control", code=50):
    round: int
    is_final: bool = False


class Drift(Message, kind="model", code=51):
    round: int
    batches: int
    norm2: float
    update: Update


class Step(Message, kind="model", code=52):
    round: int
    terms: Terms
    update: Update


MESSAGES = (Begin, Overdue, Collect, Drift, Step)


class RoundSite(SiteMachine):
    saved: ClassVar[Names] = ("threshold", "patience", "rate", "began", "captured_at", "held_at", "sent")
    replica: Replica
    rate: Rate
    sends_unasked = True  # It must not, if the coordinator may answer a drift with anything but the round's step.

    def __init__(self, rank: int, config: Any, setting: Setting, replica: Replica) -> None:
        super().__init__(rank, config, setting, replica)
        self.threshold = math.nan  # until the first terms arrive
        self.rate = setting.rate
        self.patience = self.began = self.captured_at = self.flushed_at = 0
        self.held_at: int | None = None  # the batch at which an exchange, still under way, began

    @property
    def waiting(self) -> bool:
        lagging = self.held_at is not None and self.batches - self.held_at >= self._max_lag
        return lagging or math.isnan(self.threshold)

    @property
    def may_exchange(self) -> bool:
        is_last = 0 < self.patience <= self.batches + 1 - self.began
        return is_last or self.held_at is not None or not self._max_lag or math.isnan(self.threshold)

    @property
    def _max_lag(self) -> int:
        return 0 if self.rate.waits else self.rate.lag or self.setting.max_lag

    def after_batch(self) -> list[Send]:
        self.batches += 1
        if self.sent:
            return []
        if self.patience and self.batches - self.began >= self.patience:
            self.patience = 0
            if self.sends_unasked:
                return self.send_drift()
            self.hold()
            return [Send(COORDINATOR, Overdue(self.round))]
        return self.test() if self.due_for_a_test() else []

    def due_for_a_test(self) -> bool:
        return self.threshold < math.inf and self.batches % self.config.check_every == 0

    def test(self) -> list[Send]:
        raise NotImplementedError

    def handle(self, sender: int, message: Message) -> list[Send]:
        match message:
            case Begin(terms):
                return self._enter(terms)
            case Collect(self.round, is_final):
                return [] if self.sent else self.send_drift(is_final)  # It may have crossed the drift.
            case Step(self.round, terms, update):
                self.replica.apply(update)
                self.round += 1
                return self._enter(terms)
        return super().handle(sender, message)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        # The codec or a cap may have changed. A budget cannot have, and only the stored rate knows what is left of it.
        if not (self.rate.bit_rate and self.setting.budget):
            self.rate = self.setting.rate
            self.patience = min(self.patience, self.rate.length) if self.rate.bit_rate else self.patience

    def begin_round(self) -> list[Send]:
        return []

    def hold(self) -> None:
        if self.held_at is None:
            self.held_at = self.batches

    def send_drift(self, is_final: bool = False) -> list[Send]:
        batches = self.batches - self.captured_at
        self.sent, self.captured_at = True, self.batches
        self.hold()
        # The residual has had only the batches since the last flush in which to fill again.
        share = math.sqrt(1 - self.flushed_at / self.batches) if self.flushed_at else 1.0
        final = self.rate._replace(flush=self.rate.flush * share, inertia=0.0, keeps_statistics=False)
        capture = self.replica.capture(batches, final if is_final else self.rate._replace(flush=0.0))
        self.flushed_at = self.batches if is_final else self.flushed_at
        return [Send(COORDINATOR, Drift(self.round, batches, *capture))]  # type: ignore[arg-type]

    def _enter(self, terms: Terms) -> list[Send]:
        self.threshold, self.patience, self.began = terms.threshold, terms.patience, self.captured_at
        self.rate = terms.rate or self.rate
        self.held_at, self.sent = None, False
        return self.begin_round()


class RoundCoordinator(CoordinatorMachine):
    saved: ClassVar[Names] = ("pacer", "threshold", "contributors", "lengths", "norms", "late")
    saved += ("collecting", "expected", "arrived")  # These are of a collection that is under way.
    merger: Merger
    arrived: dict[int, Update]
    late: tuple[tuple[int, Update], ...]

    def __init__(self, config: Any, setting: Setting, merger: Merger) -> None:
        super().__init__(config, setting, merger)
        self.pacer = Pacer(getattr(config, "threshold", "auto"), setting)
        self.threshold = math.nan
        self.collecting = False
        self.expected: tuple[int, ...] = ()  # the order in which drifts are folded
        self.arrived = {}  # those that came before their turn
        self.contributors: set[int] = set()  # U: sites that have sent a non-zero drift in this round
        self.lengths: dict[int, int] = {}
        self.norms: dict[int, float] = {}
        self.late = ()  # drifts whose rounds ended without them
        self.joining: set[int] = set()  # they begin with this round's step
        self._final = False
        self._folded = 0

    # What the runtime calls.

    def start(self) -> list[Send]:
        terms = self.first_terms().at(self.merger.rate(len(self.live)))
        self.threshold = terms.threshold
        return self.broadcast(Begin(terms)) + self.begin_round()

    def handle(self, sender: int, message: Message) -> list[Send]:
        self.pacer.charge(message.update.nbytes if isinstance(message, Drift) else 0)
        if getattr(message, "round", self.round) < self.round:
            if isinstance(message, Drift) and self.setting.quorum < 1:
                self.pacer.seen += message.batches
                if not message.update.is_empty:
                    self.late = (*self.late, (sender, message.update))
            return []
        match message:
            case Overdue(self.round):
                return self.collect()
            case Drift(self.round) if sender not in self.arrived:
                asking = [] if self.collecting else [send for send in self.collect() if send.to != sender]
                self.lengths[sender] = self.lengths.get(sender, 0) + message.batches
                self.norms[sender] = self.norms.get(sender, 0.0) + math.sqrt(message.norm2)
                self.arrived[sender] = message.update
                return asking + self._fold()
        return self.monitor(sender, message)

    def lose(self, site: int) -> list[Send]:
        if site in self.joining:
            self.joining.remove(site)
            return []
        self.live.discard(site)
        if not self.collecting:
            return self.collect()
        self.arrived.setdefault(site, Update())
        return self._fold()

    def admit(self, site: int) -> list[Send]:
        self.joining.add(site)
        self.resting.discard(site)
        sends = self.collect()
        return sends + (self._fold() if self.collecting else [])

    def awaited(self) -> set[int]:
        return set(self.expected[self._folded :]) - self.arrived.keys()

    def go_on(self) -> list[Send]:
        self.arrived |= {site: Update() for site in self.awaited()}
        return self._fold()

    def conclude(self) -> list[Send]:
        self.concluding = True
        return self.collect()

    def flush(self) -> list[Send]:
        self.is_flushing = True
        return self.collect()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"expected": self.expected[self._folded :]}

    # What a protocol may replace.

    def monitor(self, sender: int, message: Message) -> list[Send]:
        """A message of the protocol's own, from this round."""
        return super().handle(sender, message)

    def begin_round(self) -> list[Send]:
        return []

    def collected(self) -> list[Send]:
        return self.end_round()

    def first_terms(self) -> Terms:
        return self.pacer.first(self.merger.threshold_unit())

    def next_terms(self) -> Terms:
        self.pacer.count_round(list(self.lengths.values()))
        rate, longest = self.merger.rate(len(self.live), self.pacer.allowance()), max(self.lengths.values(), default=0)
        return self.pacer.next(self.measure(), longest, self.merger.threshold_unit(), rate).at(rate)

    def measure(self) -> float:
        """The monitored value at the round's end, in the threshold's units."""
        return max(self.norms.values(), default=0.0) ** 2

    # The synchronisation.

    def broadcast(self, message: Message) -> list[Send]:
        self.pacer.charge(0, len(self.live))
        return super().broadcast(message)

    def collect(self) -> list[Send]:
        """Ask every site for its drift, unless that has been done."""
        if self.collecting:
            return []
        self.expect(sorted(self.live))
        self._final = self.concluding or self.is_flushing
        return self.broadcast(Collect(self.round, self._final))

    def expect(self, sites: list[int]) -> None:
        self.collecting, self.expected, self._folded = True, tuple(sites), 0

    def end_round(self) -> list[Send]:
        final, self._final = self._final, False
        for site, drift in self.late:
            self.merger.add(drift, site, late=True, batches=max(self.lengths.values(), default=1))
            self.contributors.add(site)
        step = self.merger.step(max(1, len(self.contributors)), final, len(self.live | self.joining))
        self.journal.add(self.round, step.update)
        updates = {site: step.for_site(site) for site in sorted(self.live)} | dict.fromkeys(self.joining, step.update)
        self.live, self.joining, self.late = self.live | self.joining, set(), ()
        for update in updates.values() if self.setting.budget else ():
            self.pacer.charge(update.nbytes)
        self.notes.append(Note("round", self.measure(), self.threshold))
        terms = self.next_terms()
        common = Step(self.round, terms, step.update)  # The wire frames one message once, however many are sent it.
        sends = []
        for site, own in updates.items():
            sends.append(Send(site, common if own is step.update else Step(self.round, terms, own)))
        self.round += 1
        self.threshold, self.contributors, self.lengths, self.norms = terms.threshold, set(), {}, {}
        if final:
            self.concluded, self.is_flushing = self.concluding and not self.is_flushing, False
        sends += self.begin_round()
        # A synchronisation that was under way when training ended may have left batches behind.
        return sends + (self.collect() if self.is_flushing or (self.concluding and not self.concluded) else [])

    def _fold(self) -> list[Send]:
        """Fold in a fixed order, so that the order of arrival cannot change a bit."""
        while self._folded < len(self.expected) and (site := self.expected[self._folded]) in self.arrived:
            if not (update := self.arrived.pop(site)).is_empty:
                self.merger.add(update, site, batches=self.lengths[site])
                self.contributors.add(site)
            self._folded += 1
        if self._folded < len(self.expected) or not (self.live or self.joining):
            return []
        self.collecting, self.expected, self.arrived, self._folded = False, (), {}, 0
        return self.collected()
