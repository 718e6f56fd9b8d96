"""Saving the run. Nothing is delivered for that: mail not yet acted on is saved with the rest."""

import math
import time
from collections import Counter

from mpifgm.compression.segments import State, common_segments
from mpifgm.errors import INTERRUPTED
from mpifgm.records.checkpoints import Checkpoints
from mpifgm.records.live import EXPORTED_FILE, say
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.hub import Status
from mpifgm.runtime.coordinator.job import Job
from mpifgm.runtime.coordinator.recording import Recorder
from mpifgm.runtime.coordinator.roster import SiteLost
from mpifgm.runtime.coordinator.setup import Setup
from mpifgm.runtime.node import Ended, Work

_PER_ATTEMPT = 1_000_000  # checkpoint numbers
_LEAST_PATIENCE = 60.0  # seconds
_SHARE_OF_TIME = 0.03
_ANSWER_SECONDS, _HEARTBEATS = 10.0, 3  # In that time, a site that sends no more pieces than these is not answering.


class Saver:
    """Rank 0 pauses the sites between batches, and all save their parts of one moment."""

    def __init__(self, setup: Setup, recorder: Recorder, job: Job) -> None:
        self._hub, self._setup, self._recorder, self._job = setup.hub, setup, recorder, job
        self._files = Checkpoints(setup.out, 0)
        self._number = setup.attempt * _PER_ATTEMPT
        self._kept: tuple[int, ...] = (setup.resume.number,) if setup.resume else ()
        self._saved_at = time.monotonic()
        self._mail_to: Counter[int] = Counter()  # from the sites, as of the pause

    def save_if_due(self) -> Work[None]:
        """It is put off for a site that is away, until it is a whole interval late."""
        every, since = self._hub.config.checkpoint.every, time.monotonic() - self._saved_at
        urgent = since > every + max(every, _LEAST_PATIENCE)
        due = every and since > every and (urgent or not self._hub.members.those(Status.AWAY))
        if due and (yield from self.pause(urgent)):
            yield from self.save()
            yield from self.release()

    def save(self) -> Work[None]:
        hub, members = self._hub, set(self._hub.live)
        self._number += 1
        for site in sorted(members):
            hub.send(site, m.Save(self._number, self._mail_to[site] + hub.mail.sent[site]))
        replies = yield from hub.gather(m.Saved, "save its checkpoint")
        rows = {rank: own for saved in replies.values() for rank, own in saved.rows.items()}
        # If a site was lost meanwhile, no members are noted, so that only the shared model is ever restored from it.
        self._write(hub.live if members == hub.live else set(), rows)
        hub.broadcast(m.Prune(self._kept))

    def prepare_to_interrupt(self, cause: str) -> Work[bool]:
        """False if the run cannot be saved now."""
        return self._hub.phase.allows("pause") and (yield from self.pause(urgent=True))

    def hear_from_everyone(self) -> Work[None]:
        """After a resume, a site that was done may have more to do, and must be heard before the run can end."""
        if (yield from self.pause(urgent=False)):
            yield from self.release()

    def pause(self, urgent: bool) -> Work[bool]:
        """False if a site could not pause, and so all have been released."""
        self._hub.phase.move("pause")
        replies = (yield from self._hub.ask(m.Pause(urgent), m.Paused, "pause")).values()
        self._mail_to = Counter()
        for reply in replies:
            if reply.sent is None:
                yield from self.release()
                return False
            self._mail_to.update(reply.sent)
        return True

    def release(self) -> Work[None]:
        self._hub.phase.move("continue")
        self._hub.broadcast(m.Continue())
        yield True  # The mail that was held meanwhile is delivered.

    def rescue(self, error: BaseException) -> Work[None]:
        """With a site lost and no checkpoint yet, keep at least the shared model."""
        has_model = self._setup.model and self._hub.config.definition.keeps_anchor
        if isinstance(error, SiteLost) and has_model and not self._kept:
            self._write(set(), {})
        yield from ()

    def export(self) -> Work[None]:
        state, request = self._at_hand(), self._request_for_the_rest()
        if request.segments and (rest := (yield from self._hub.ask_any(request, m.Snapshot, "send the shared model"))):
            state = rest.state | state
        self._setup.write_model(state, self._setup.out / EXPORTED_FILE)

    def _at_hand(self) -> State:
        return (self._setup.merger.anchor or {}) if self._hub.config.definition.keeps_anchor else {}

    def _request_for_the_rest(self) -> m.Fetch:
        merger, at_hand = self._setup.merger, self._at_hand()
        lacking = [index for index in common_segments(merger.layout) if index not in at_hand]
        if self._hub.config.save == "trained":
            lacking = [index for index in lacking if not merger.layout[index].frozen or index in merger.thawed]
        return m.Fetch(tuple(lacking))

    def _write(self, members: set[int], rows: dict[int, dict[str, int]]) -> None:
        hub, setup = self._hub, self._setup
        assert hub.log
        self._recorder.row()
        about = {"attempt": setup.attempt, "rows": rows | {0: hub.log.flush()}, "sites": hub.sites, "members": members}
        self._files.save(self._number, about | hub.registry.state_dict())
        self._kept = (self._number, *self._kept[:1])
        self._files.keep_only(self._kept)
        self._saved_at = time.monotonic()


class JobSaver(Saver):
    """Only the script knows how to resume, so rank 0 keeps no more than the shared model."""

    def prepare_to_interrupt(self, cause: str) -> Work[bool]:
        if self._job.stop(cause):
            late = ", ".join(map(self._hub.name_of, sorted(self._job.unstopped())))
            without = f", without {late}, which could not be reached or did not end in time" if late else ""
            raise Ended(INTERRUPTED, f"stopped by {cause} at batch {self._hub.members.batches:,}{without}")
        yield from ()
        return False

    def rescue(self, error: BaseException) -> Work[None]:
        """Whatever has ended the job, some site may still send the shared model. No other message is acted on."""
        hub, request = self._hub, self._request_for_the_rest()
        for site in sorted(hub.live, key=lambda site: (hub.silence(site) > hub.heartbeat_seconds, site)):
            hub.send(site, request)
            asked_at, pieces = time.monotonic(), hub.wire.transport.pieces_from[site]
            while time.monotonic() - asked_at < _ANSWER_SECONDS:
                for _, message in hub.wire.receive():
                    if isinstance(message, m.Snapshot):
                        self._setup.write_model(message.state, file := self._setup.out / EXPORTED_FILE)
                        say(f"the shared model is in {file}")
                        return
                if hub.wire.transport.pieces_from[site] > pieces + _HEARTBEATS:  # A large model is on its way.
                    asked_at, pieces = time.monotonic(), hub.wire.transport.pieces_from[site]
                yield False

    def _at_hand(self) -> State:
        """The script may have edited the shared model, which rank 0 does not see."""
        return {}


class SoloSaver(Saver):
    """Rank 0 saves after every round, if that is cheap. Each site saves on its own, and nobody pauses."""

    _saved_round, _cost = -1, 0.0

    def save_if_due(self) -> Work[None]:
        round, since = self._setup.machine.round, time.monotonic() - self._saved_at
        interval = min(self._hub.config.checkpoint.every or math.inf, self._cost / _SHARE_OF_TIME)
        if round != self._saved_round and since > interval:
            start, self._saved_round = time.monotonic(), round
            yield from self.save()
            self._cost = time.monotonic() - start

    def save(self) -> Work[None]:
        self._number += 1
        self._write(set(self._hub.live), {})
        yield from ()

    def prepare_to_interrupt(self, cause: str) -> Work[bool]:
        yield from ()
        return True

    def hear_from_everyone(self) -> Work[None]:
        """Every site enters as one that trains."""
        yield from ()
