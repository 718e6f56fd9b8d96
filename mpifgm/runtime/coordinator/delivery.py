"""Handing the sites' mail to whoever it is for: the protocol, the model's growth, or a mean that is being taken."""

import contextlib
import time
from collections.abc import Callable, Iterator

import numpy as np

from mpifgm.errors import ProtocolError
from mpifgm.messages import Message, Send
from mpifgm.protocols import growth
from mpifgm.protocols.base import Note
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.alerts import Alerts
from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.coordinator.link import LinkWatch
from mpifgm.runtime.coordinator.membership import Status
from mpifgm.runtime.coordinator.parts import Parts
from mpifgm.runtime.coordinator.recording import Recorder
from mpifgm.runtime.coordinator.scheduler import Scheduler
from mpifgm.runtime.coordinator.stalls import sites_named
from mpifgm.runtime.node import Work, say
from mpifgm.runtime.phases import RunPhase
from mpifgm.sync.averager import Averager


class Delivery:
    def __init__(
        self, hub: Hub, parts: Parts, recorder: Recorder, on_assessed: Callable[[int, m.Assessed], None]
    ) -> None:
        self._hub, self._machine, self._growth, self._recorder = hub, parts.machine, parts.growth, recorder
        self.scheduler = Scheduler(hub, parts.quotas, self._deliver) if hub.mail.scheduled else None
        self._validator, self._merger, self._alerts = parts.validator, parts.merger, Alerts(parts)
        self._link = LinkWatch(hub, parts.merger.steering) if isinstance(parts.merger, Averager) else None
        self._on_assessed = on_assessed
        self._shares: dict[int, m.Share] = {}
        self._quorum: tuple[object, float] = None, 0.0  # for which answers it was reached, and when
        self._quotas = parts.quotas
        hub.on_loss, hub.doing = self._lose, self._doing
        if not self.scheduler:
            hub.on_mail = self._deliver_all

    def advance(self) -> Work[None]:
        if self.scheduler:
            yield from self.scheduler.advance()
        else:
            yield False
            self._hub.serve()

    def flush(self) -> Work[None]:
        """Delivers whatever a deterministic timing still holds back."""
        if self.scheduler:
            yield from self.scheduler.settle(everything=True)

    def _deliver_all(self) -> None:
        hub = self._hub
        if hub.phase.now in (RunPhase.PAUSED, RunPhase.CONCLUDED, RunPhase.CLOSING):
            self._shares.update(hub.mail.pluck(m.Share))  # a site cannot pause until it has its mean
            self._answer_shares()
            return
        while (sender := hub.mail.next_sender()) is not None:
            if sender in hub.live:
                self._deliver(sender)
            else:
                hub.mail.discard(sender)
        if hub.config.sync.quorum < 1 and self._grace_is_over():
            with self.acting():
                hub.mail.post(self._machine.go_on())

    def _grace_is_over(self) -> bool:
        machine = self._machine
        if not machine.has_quorum():
            return False
        answers = machine.round, machine.subrounds, getattr(machine, "collecting", None)
        if self._quorum[0] != answers:
            self._quorum = answers, time.monotonic()
        return time.monotonic() - self._quorum[1] >= self._hub.config.sync.grace

    def _doing(self) -> str:
        members, round = self._hub.members, self._recorder.counters()[0] + 1
        training = members.live - members.those(Status.DONE)
        waits = {
            "to answer": self._machine.awaited(),
            "to call site.mean": training - self._shares.keys() if self._shares else set(),
            "to train": members.those(Status.TRAINING),
            "to come back to its loop": members.those(Status.AWAY),
            "to return to the run": self._quotas.awaited(),
        }
        what = next((f"{sites_named(sites)} {act}" for act, sites in waits.items() if sites), "any site to come")
        return f"round {round} waits for {what}"

    def join_in(self, site: int) -> None:
        """The site has caught up with a run that is under way."""
        hub = self._hub
        hub.members.mark(site, Status.TRAINING)
        is_stopping = hub.phase.now is RunPhase.STOPPING
        quota = m.Quota(hub.members.site_batches[site]) if is_stopping else self._quotas.dealt()[site]
        hub.send(site, m.Go(self._machine.round, quota))
        say(f"{hub.name_of(site)} has joined")
        self.note_joined([site])
        self._quotas.deal_anew()
        with self.acting():
            hub.mail.post(self._machine.admit(site))

    def note_joined(self, sites: list[int]) -> None:
        for site in sites:
            self._recorder.note(Note("joined", self._hub.members.site_batches[site], site=site))

    def _deliver(self, sender: int) -> None:
        hub, machine = self._hub, self._machine
        # The message has been checked, so any other error is the coordinator's own, and ends the run.
        with hub.policy.blame(sender, ProtocolError), self.acting():
            match message := hub.mail.take(sender):
                case m.Resting(resting, done):
                    hub.members.mark(sender, Status.DONE if done else Status.AWAY if resting else Status.TRAINING)
                    hub.mail.post(machine.rest(sender, resting))
                case m.Assessed(validation=True):
                    if note := self._validator.take(sender, message):
                        self._recorder.note(note, message.batches)
                case m.Assessed():
                    self._on_assessed(sender, message)
                case m.Share():
                    self._shares[sender] = message
                case _ if isinstance(message, growth.MESSAGES):
                    self._announce(self._growth.grant(message))
                case _:
                    hub.mail.post(machine.handle(sender, message))

    @contextlib.contextmanager
    def acting(self) -> Iterator[None]:
        """Around anything that the protocol is told, to follow up on what it did."""
        hub, machine, before = self._hub, self._machine, self._machine.round
        with hub.timed("transfer"):
            yield
        self._answer_shares()
        while machine.notes:
            self._recorder.note(machine.notes.pop(0))
        while isinstance(self._merger, Averager) and self._merger.notes:
            self._recorder.note(note := self._merger.notes.pop(0))
            self._alerts.take(note)
        if machine.round != before:
            if self._link:
                self._link.after_round()
            self._recorder.row()
            if not machine.concluding:
                if request := self._validator.after_round():
                    hub.mail.post([Send(site, request) for site in sorted(machine.live)])
                self._announce(self._growth.after_round(hub.members.batches))

    def _announce(self, changes: Iterator[tuple[Message, Note]]) -> None:
        for message, note in changes:
            self._hub.mail.post(self._machine.broadcast(message))
            self._recorder.note(note)

    def _answer_shares(self) -> None:
        """Once every site that still trains has given one."""
        members = self._hub.members
        if not self._shares or members.live - members.those(Status.DONE) - self._shares.keys():
            return
        shares, self._shares = dict(sorted(self._shares.items())), {}
        if len({len(share.values) for share in shares.values()}) > 1:
            raise ProtocolError("the sites took means of different things. Call site.mean alike at every site.")
        counted = [share for share in shares.values() if share.weight] or list(shares.values())
        values = np.average([share.values for share in counted], 0, [share.weight or 1 for share in counted])
        mean = m.Mean(tuple(values.tolist()))
        self._hub.mail.post([Send(site, mean) for site in shares if site in members.live])

    def _lose(self, site: int) -> None:
        self._recorder.note(Note("lost", self._hub.members.site_batches[site], site=site))
        if not self._machine.concluded:
            with self.acting():
                self._hub.mail.post(self._machine.lose(site))
        self._shares.pop(site, None)
        self._answer_shares()
        self._quotas.deal_anew()
