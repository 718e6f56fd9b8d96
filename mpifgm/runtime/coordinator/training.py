"""The middle of a run at rank 0: from the first batch until it is time to end.

The *timing* says when mail is delivered, and who trains meanwhile. `site/node.py` has the sites' halves.
Under the free timing, mail is delivered as it comes. Under the deterministic ones, rank 0 deals out every turn. Every
site reports whom it has written to, so rank 0 knows of all mail in flight. It is delivered in waves, in sender order,
which makes the run independent of the network and the same when simulated.
"""

import contextlib
import functools
import math
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from mpifgm.errors import ProtocolError
from mpifgm.messages import COORDINATOR, Message, Send
from mpifgm.protocols.base import Note
from mpifgm.records import live
from mpifgm.runtime import messages as m
from mpifgm.runtime import signals
from mpifgm.runtime.coordinator.evaluation import Evaluator, Validator
from mpifgm.runtime.coordinator.hub import Hub, Status, sites_named
from mpifgm.runtime.coordinator.job import Job
from mpifgm.runtime.coordinator.limits import LinkWatch
from mpifgm.runtime.coordinator.quotas import Pace, Quotas
from mpifgm.runtime.coordinator.recording import Alerts, Recorder
from mpifgm.runtime.coordinator.recovery import Saver
from mpifgm.runtime.coordinator.roster import Roster
from mpifgm.runtime.coordinator.setup import Setup
from mpifgm.runtime.node import Work
from mpifgm.runtime.phases import RunPhase


class TrainingStage:
    def __init__(self, roster: Roster, setup: Setup, job: Job, saver: type[Saver]) -> None:
        hub = roster.hub
        self.roster, self.hub, self.setup, self.job = roster, hub, setup, job
        self._register_the_protocol()
        self.timing = DealtTiming(hub, setup.quotas) if hub.has_dealt_turns else FreeTiming(hub)
        self.recorder = Recorder(hub, setup.machine, setup.out, setup.carried)
        self.validator = Validator(hub, setup.merger, setup.validates)
        self.evaluator, self.means = Evaluator(roster, setup, self.recorder), Means(hub)
        self.link = LinkWatch(hub, setup.merger.steering)
        self.saver = saver(setup, self.recorder, job)
        self.alerts, self._is_starved = Alerts(setup), False
        self.is_to_export = False
        self._quorum: tuple[object, float] = None, 0.0  # It was reached for these answers, and at this time.

    def begin(self) -> Work[None]:
        hub, setup = self.hub, self.setup
        if not hub.registry.is_whole:
            hub.mail.post(setup.machine.start())
        self.recorder.row()
        for site in sorted(hub.live) if self.roster.is_served else ():
            self.recorder.note(Note("joined", hub.members.site_batches[site], site=site))
        if hub.log:  # A start that is killed at once must still count.
            hub.log.flush()
        yield from self.timing.begin()
        if setup.resume:
            yield from self.saver.hear_from_everyone()
            if hub.members.all_done:
                yield from self.timing.flush()

    def until_over(self) -> Work[m.Request | None]:
        """Returns what has ended training early, if anything has."""
        hub, quotas, steering = self.hub, self.setup.quotas, self.setup.merger.steering
        pace, reason = Pace(hub, quotas, self.setup.sync.max_lag), None
        with hub.described_as(self._doing):
            while not quotas.is_over():
                yield from self.timing.advance()
                yield from self.evaluator.poll()
                self.recorder.update()
                pace.update(self.link.batch_seconds, bool(steering and steering.state.are_unlike))
                self.alerts.name_early_finishers()
                if self.is_to_export:
                    yield from self.saver.export()
                    live.answer(self.setup.out, live.EXPORT)
                    self.is_to_export = False
                asked = m.Request(signals.received, True) if signals.received else hub.request
                if quotas.has_waited_in_vain():
                    asked = m.Request(f"the absence of {sites_named(quotas.awaited())}", True)
                reason = reason or self.recorder.target_met()
                reason = reason or (asked.reason if asked and not asked.interrupt else None)
                if reason and hub.phase.allows("stop"):
                    hub.phase.move("stop")
                    hub.mail.post([Send(site, m.Stop()) for site in sorted(hub.live)])
                elif asked and asked.interrupt:
                    if (yield from self.saver.prepare_to_interrupt(asked.reason)):
                        return asked
                elif not reason:
                    yield from self.saver.save_if_due()
        return m.Request(reason, False) if reason else None

    def after_mail(self) -> None:
        if self.timing.is_paused:  # A site cannot pause until it has its mean.
            self.means.shares.update(self.hub.mail.pluck(m.Share))
            self.means.answer()
        elif self.hub.config.sync.quorum < 1 and self._grace_is_over():
            with self.acting():
                self.hub.mail.post(self.setup.machine.go_on())
        else:
            self.job.advance(self.setup)

    @contextlib.contextmanager
    def acting(self) -> Iterator[None]:
        """Around anything that the protocol is told, to follow up on what it did."""
        hub, setup, machine = self.hub, self.setup, self.setup.machine
        before = machine.round
        with hub.timed("transfer"):
            yield
        self.means.answer()
        if machine.round != before and bool(shortfall := setup.shortfall()) != self._is_starved:
            self._is_starved = bool(shortfall)
            machine.notes.append(Note("starved", shortfall) if shortfall else Note("fed"))
        for notes in (machine.notes, setup.merger.notes):
            while notes:
                self.recorder.note(note := notes.pop(0))
                self.alerts.take(note)
        if machine.round != before:
            self.link.after_round()
            self.recorder.row()
            if not machine.concluding:
                if request := self.validator.after_round():
                    hub.mail.post([Send(site, request) for site in sorted(machine.live)])
                self.announce(setup.growth.after_round(hub.members.batches))

    def announce(self, changes: Iterator[tuple[Message, Note]]) -> None:
        for message, note in changes:
            self.hub.mail.post(self.setup.machine.broadcast(message))
            self.recorder.note(note)

    def _register_the_protocol(self) -> None:
        registry, members, mail = self.hub.registry, self.hub.members, self.hub.mail
        machine, growth = self.setup.machine, self.setup.growth
        restore_done = functools.partial(members.set_all, status=Status.DONE)
        registry.register("grown", lambda: growth.planned_steps, lambda steps: setattr(growth, "planned_steps", steps))
        registry.register("done", lambda: members.those(Status.DONE), restore_done, of_the_round=True)
        registry.register("machine", machine.state_dict, machine.load_state_dict, of_the_round=True)
        registry.register("mail", mail.state_dict, mail.load_state_dict, of_the_round=True)
        if machine.pacer and registry.stored and not registry.is_whole:
            machine.pacer.seen = registry.stored["batches"]

    def _grace_is_over(self) -> bool:
        machine = self.setup.machine
        if not machine.has_quorum():
            return False
        answers = machine.round, machine.subrounds, getattr(machine, "collecting", None)
        if self._quorum[0] != answers:
            self._quorum = answers, time.monotonic()
        return time.monotonic() - self._quorum[1] >= self.hub.config.sync.grace

    def _doing(self) -> str:
        members = self.hub.members
        waits = {
            "to answer": self.setup.machine.awaited(),
            "to come to the script's next collective": self.job.awaited(),
            "to call site.mean": self.means.awaited(),
            "to train": members.those(Status.TRAINING),
            "to come back to its loop": members.those(Status.AWAY),
            "to return to the run": self.setup.quotas.awaited(),
        }
        what = next((f"{sites_named(sites)} {act}" for act, sites in waits.items() if sites), "any site to come")
        return f"round {self.recorder.counters()[0] + 1} waits for {what}"


class Means:
    """The means that scripts take over the sites, with `site.mean`."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self.shares: dict[int, m.Share] = {}

    def awaited(self) -> set[int]:
        members = self._hub.members
        return members.live - members.those(Status.DONE) - self.shares.keys() if self.shares else set()

    def answer(self) -> None:
        """Once every site that still trains has given its share."""
        if not self.shares or self.awaited():
            return
        shares, self.shares = dict(sorted(self.shares.items())), {}
        if len({len(share.values) for share in shares.values()}) > 1:
            raise ProtocolError("the sites took means of different things. Call site.mean alike at every site.")
        counted = [share for share in shares.values() if share.weight] or list(shares.values())
        values = np.average([share.values for share in counted], 0, [share.weight or 1 for share in counted])
        mean = m.Mean(tuple(values.tolist()))
        self._hub.mail.post([Send(site, mean) for site in shares if site in self._hub.live])


class FreeTiming:
    def __init__(self, hub: Hub) -> None:
        self.hub = hub

    @property
    def is_paused(self) -> bool:
        return self.hub.phase.now in (RunPhase.PAUSED, RunPhase.CONCLUDED, RunPhase.CLOSING)

    def due(self) -> Iterator[int]:
        """The sites whose next message is to be delivered now."""
        while not self.is_paused and (sender := self.hub.mail.next_sender()) is not None:
            yield sender

    def count_batches(self, site: int, batches: int) -> None:
        self.hub.members.count_batches(site, batches)

    def begin(self) -> Work[None]:
        yield from ()

    def advance(self) -> Work[None]:
        yield False

    def flush(self) -> Work[None]:
        """Delivers whatever is still held back."""
        yield from ()


class DealtTiming:
    is_paused = False  # A pause changes nothing here, as mail waits for its turn in any case.

    def __init__(self, hub: Hub, quotas: Quotas) -> None:
        self.hub = hub
        self._due: deque[int] = deque()
        self.tick = 0
        self._in_flight: deque[tuple[int, int, int]] = deque()  # due tick, sender, receiver
        self._ready: set[int] = set()
        self._quotas, self._shares = quotas, quotas.shares()
        self._speeds = [share / max(self._shares) for share in self._shares]
        hub.registry.register("turns", self._state, self._restore, of_the_round=True)

    def due(self) -> Iterator[int]:
        while self._due:
            if (sender := self._due.popleft()) in self.hub.live:
                yield sender

    def count_batches(self, site: int, batches: int) -> None:
        """Each batch has been counted at its turn."""

    def flush(self) -> Work[None]:
        yield from self.settle(everything=True)

    def begin(self) -> Work[None]:
        yield from self._turns({site: m.Turn((), False) for site in self.hub.live})
        yield from self.settle()

    def advance(self) -> Work[None]:
        """One tick: some sites train a batch, then what is due is delivered."""
        self._note(COORDINATOR, self.hub.mail.report())
        self._ready &= self.hub.live
        if self._ready:
            self.tick += 1
            yield from self._turns(dict.fromkeys(self._trainers(), m.Turn((), True)))
        elif self._in_flight:
            self.tick = self._in_flight[0][0]
        else:
            raise ProtocolError("every site is waiting, and no message is under way")
        yield from self.settle()

    def settle(self, everything: bool = False) -> Work[None]:
        self._note(COORDINATOR, self.hub.mail.report())
        while self._in_flight and (everything or self._in_flight[0][0] <= self.tick):
            self.tick = max(self.tick, self._in_flight[0][0])
            due = defaultdict(list)
            while self._in_flight and self._in_flight[0][0] <= self.tick:
                _, sender, receiver = self._in_flight.popleft()
                due[receiver].append(sender)
            self._due.extend(sorted(due.pop(COORDINATOR, ())))
            if self._due:
                yield True
            self._note(COORDINATOR, self.hub.mail.report())
            yield from self._turns({site: m.Turn(tuple(sorted(senders)), False) for site, senders in due.items()})

    def _state(self) -> dict[str, Any]:
        self._note(COORDINATOR, self.hub.mail.report())
        return {"tick": self.tick, "in_flight": list(self._in_flight)}

    def _restore(self, state: dict[str, Any]) -> None:
        self.tick, self._in_flight = state["tick"], deque(state["in_flight"])

    def _trainers(self) -> list[int]:
        ready = sorted(self._ready)
        if self.hub.config.timing == "lockstep":
            return [site for site in ready if self._trains_now(self._speeds[site - 1])]
        if quotas := self._quotas.current:
            weights = np.cumsum([quotas[site] - self.hub.members.site_batches[site] for site in ready])
        else:
            weights = np.cumsum([self._shares[site - 1] for site in ready])
        draw = np.random.default_rng([self.hub.config.seed, self.tick]).random() * weights[-1]
        return [ready[int(np.searchsorted(weights, draw, "right"))]]

    def _trains_now(self, speed: float) -> bool:
        return math.floor(self.tick * speed + 1e-9) > math.floor((self.tick - 1) * speed + 1e-9)

    def _turns(self, turns: dict[int, m.Turn]) -> Work[None]:
        sites = sorted(site for site in turns if site in self.hub.live)
        if not sites:
            return
        for site in sites:
            self.hub.send(site, turns[site])
        for site, report in (yield from self.hub.gather(m.Report, "take its turn", sites)).items():
            self._note(site, report.sent_to)
            self.hub.members.count_batches(site, self.hub.members.site_batches[site] + report.trained)
            (self._ready.add if report.ready else self._ready.discard)(site)
        self._note(COORDINATOR, self.hub.mail.report())  # the loss of a site makes rank 0 write

    def _note(self, sender: int, receivers: tuple[int, ...]) -> None:
        due = self.tick + self.hub.config.network.delay
        self._in_flight.extend((due, sender, receiver) for receiver in receivers)
