"""Rank 0's one loop. It takes the hub's events, hands each to whoever it concerns, and lets the run go one step on.

The run itself is a generator, `_life`: it opens, trains and ends. It never reads the wire, and only waits for what
this loop has stored.
"""

import contextlib
import time
from collections.abc import Iterable
from pathlib import Path

from mpifgm.config import RunConfig
from mpifgm.errors import INTERRUPTED, ProtocolError
from mpifgm.messages import Message
from mpifgm.protocols.base import Note
from mpifgm.records import live
from mpifgm.records.live import say
from mpifgm.runtime import messages as m
from mpifgm.runtime import signals
from mpifgm.runtime.coordinator import ending
from mpifgm.runtime.coordinator.admission import Admission
from mpifgm.runtime.coordinator.hub import Event, Heard, Lost, Status, Timed, Unreadable
from mpifgm.runtime.coordinator.job import Job
from mpifgm.runtime.coordinator.opening import open_run
from mpifgm.runtime.coordinator.recording import StatusFile
from mpifgm.runtime.coordinator.recovery import HasFinished
from mpifgm.runtime.coordinator.roster import Roster
from mpifgm.runtime.coordinator.training import TrainingStage
from mpifgm.runtime.node import Ended, Work, is_mail
from mpifgm.runtime.phases import RunPhase
from mpifgm.transport.wire import Anew

_WATCH_SECONDS = 0.2
_LONGEST_TEXT = 500


class Coordinator:
    def __init__(self, roster: Roster, config: RunConfig | None, out: Path | None) -> None:
        self._roster, self._hub, self._config, self._out = roster, roster.hub, config, out
        self._job = Job(roster)
        self._admission = Admission(roster, self._job, for_scripts=config is None)
        self._status = StatusFile(roster.hub, out if roster.is_served else None)
        self._training: TrainingStage | None = None
        self._watched_at = time.monotonic()

    def run(self) -> Work[int]:
        life = self._life()
        try:
            while True:
                self._serve()
                if not next(life):
                    yield False
        except StopIteration as stop:
            return stop.value
        except BaseException as error:
            if self._training:
                with contextlib.suppress(OSError):
                    self._training.recorder.close()
                if not isinstance(error, GeneratorExit):
                    with contextlib.suppress(OSError):
                        yield from self._training.saver.rescue(error)
            raise
        finally:
            self._status.remove()

    def _life(self) -> Work[int]:
        try:
            setup, recovery = yield from open_run(self._roster, self._admission, self._job, self._config, self._out)
        except HasFinished as finished:
            return (yield from ending.serve_the_final_model(self._roster, self._admission, finished))
        self._training = training = TrainingStage(self._roster, setup, self._job, recovery.saver)
        yield from training.begin()
        self._admission.is_under_way = True
        request = yield from training.until_over()
        if request and request.interrupt:
            return (yield from ending.interrupt(training, request.reason))
        return (yield from ending.finish(training, request.reason if request else None))

    def _serve(self) -> None:
        hub, training = self._hub, self._training
        self._handle(hub.poll())
        if training:
            for site in training.timing.due():
                self._deliver(training, site)
                self._handle(hub.raised())
            training.after_mail()
        for site in self._admission.advance():
            assert training
            self._join_in(training, site)
        if time.monotonic() - self._watched_at > _WATCH_SECONDS:
            self._watched_at = time.monotonic()
            self._attend_to_the_user()
            if not hub.simulated:
                hub.drop_the_silent(self._roster.watch())
        self._handle(hub.raised())

    def _attend_to_the_user(self) -> None:
        hub, training = self._hub, self._training
        self._status.update((training.setup, training.recorder) if training else None)
        if self._status.folder:
            signals.look_for_a_stop(self._status.folder)
        if training:
            training.is_to_export = live.is_asked(training.setup.out, live.EXPORT)
        elif self._job.sites and (cause := signals.received or (hub.request and hub.request.reason)):
            raise Ended(INTERRUPTED, f"stopped by {cause} before training")

    def _handle(self, events: Iterable[Event]) -> None:
        for event in events:
            match event:
                case Heard(site, message):
                    with self._roster.blame(site, Exception):
                        self._hear(site, message)
                    self._handle(self._hub.raised())
                case Unreadable(site, error):
                    with self._roster.blame(site, Exception):
                        raise error
                case Timed(_, size, seconds) if self._training:
                    self._training.link.timed(size, seconds)
                case Lost():
                    self._lose(event)

    def _hear(self, site: int, message: Message) -> None:
        hub, training, status = self._hub, self._training, self._hub.members.status(site)
        if site in hub.live or isinstance(message, m.Trouble):
            message = self._roster.checked(site, message)
        match message:
            case Anew():
                hub.drop(site, "has started again", hang_up=False)
                self._handle(hub.raised())
                hub.members.set_status(site, Status.JOINING)
                self._admission.begin(site)
            case m.Leaving(why, means_to_return):
                hub.members.note_leaving(site, means_to_return, means_to_return)
                hub.drop(site, " ".join(why[:_LONGEST_TEXT].split()).rstrip("."))
            case _ if isinstance(message, m.Heartbeat) or status in (None, Status.LOST):
                pass
            case m.Trouble(exit_status, text, site_says_why):
                raise Ended(exit_status, text, site_says_why)
            case m.Given():
                self._job.take(site, message, has_joined=bool(self._training or self._admission.readies))
            case m.Request() if site in hub.live or site in self._job.sites:
                hub.request = hub.request or message
            case _ if status is Status.JOINING:
                self._admission.take(site, message)
            case m.FirstBatch(digest) if training:
                training.alerts.take_first_batch(site, digest)
            case m.Weights(state):
                self._admission.take_frozen(state)
            case m.Progress() if training:
                hub.unseen_bytes.update(bytes_peer=message.peer_bytes, bytes_control=message.peer_control_bytes)
                training.timing.count_batches(site, message.batches)
                training.recorder.progress(site, message)
                training.link.take_pace(site, message.batch_seconds, message.overheads)
            case _ if is_mail(message):
                hub.mail.hold(site, message)
            case _:
                hub.keep_reply(site, message)

    def _deliver(self, training: TrainingStage, site: int) -> None:
        hub, setup = self._hub, training.setup
        # The message has been checked, so any other error is the coordinator's own, and ends the run.
        with self._roster.blame(site, ProtocolError), training.acting():
            match message := hub.mail.take(site):
                case m.Resting(resting, done):
                    hub.members.set_status(site, Status.DONE if done else Status.AWAY if resting else Status.TRAINING)
                    hub.mail.post(setup.machine.rest(site, resting))
                case m.Assessed(validation=True):
                    if note := training.validator.take(site, message):
                        training.recorder.note(note, message.batches)
                case m.Assessed():
                    training.evaluator.take(site, message)
                case m.Share():
                    training.means.shares[site] = message
                case _ if isinstance(message, m.OF_GROWTH):
                    training.announce(setup.growth.grant(message))
                case _:
                    self._job.count(site, message)
                    hub.mail.post(setup.machine.handle(site, message))

    def _join_in(self, training: TrainingStage, site: int) -> None:
        """The site has caught up with a run that is under way."""
        hub, setup = self._hub, training.setup
        hub.members.set_status(site, Status.TRAINING)
        batches = hub.members.site_batches[site]
        quota = m.Quota(batches) if hub.phase.now is RunPhase.STOPPING else setup.quotas.dealt()[site]
        hub.send(site, m.Go(setup.machine.round, quota))
        say(f"{hub.name_of(site)} has joined")
        training.recorder.note(Note("joined", batches, site=site))
        setup.quotas.deal_anew()
        with training.acting():
            hub.mail.post(setup.machine.admit(site))

    def _lose(self, lost: Lost) -> None:
        hub, training, site = self._hub, self._training, lost.site
        self._job.given.pop(site, None)
        self._roster.let_go(lost, has_begun=training is not None)
        self._admission.abandon(site)
        if not (training and lost.was_live):
            return
        training.recorder.note(Note("lost", hub.members.site_batches[site], site=site))
        training.means.shares.pop(site, None)
        with training.acting():
            if not training.setup.machine.concluded:
                hub.mail.post(training.setup.machine.lose(site))
        training.setup.quotas.deal_anew()
