"""Saving a run at rank 0, and going on from what its folder holds.

There are three ways in which a run outlives its ranks. Each is a `Recovery` with its `Saver`, and the opening chooses
one for the whole run. Nothing is delivered for a save: mail not yet acted on is saved with the rest. `History` decides
whether to start, resume, report or refuse.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mpifgm import serial
from mpifgm.compression.segments import Segment, State, common_segments, first_difference
from mpifgm.config import RunConfig, forbidden_change
from mpifgm.data.config import deal
from mpifgm.errors import FINISHED, INTERRUPTED, Refusal
from mpifgm.learning.storage import MODEL_FILE
from mpifgm.records.checkpoints import Checkpoints, Registry
from mpifgm.records.files import BYTE_COLUMNS, CONFIG_FILE, about, find_logs, last_row, open_log
from mpifgm.records.live import EXPORTED_FILE, next_attempt, say
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.hub import Hub, Status
from mpifgm.runtime.coordinator.job import Job
from mpifgm.runtime.coordinator.recording import Recorder
from mpifgm.runtime.coordinator.roster import Roster, SiteLost
from mpifgm.runtime.coordinator.setup import Resume, Setup
from mpifgm.runtime.messages import Restoring
from mpifgm.runtime.node import Ended, Work
from mpifgm.runtime.shared_model import SharedModel, SharedState

_PER_ATTEMPT = 1_000_000  # checkpoint numbers
_LEAST_PATIENCE = 60.0  # seconds
_SHARE_OF_TIME = 0.03
_ANSWER_SECONDS, _HEARTBEATS = 10.0, 3  # In that time, a site that sends no more pieces than these is not answering.
_STARTING_AGAIN = "warning: {} has no usable checkpoint; starting again from the first batch"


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


class HasFinished(Ended):
    def __init__(self, out: Path) -> None:
        super().__init__(FINISHED, f"{out} has finished already; a larger stop.batches extends it")
        self.out = out


class History:
    """Reads, and never writes: a refusal leaves the folder as it was."""

    def __init__(self, out: Path, config: RunConfig, restoring: Restoring) -> None:
        self.out, self.restoring = out, restoring
        if out.exists() and not out.is_dir():
            raise Refusal(f"{out} is a file. Name a folder for --out.")
        logs = find_logs(out).get(0, {})
        self.last_logged = max(logs, default=-1)
        self.attempt = next_attempt(out, self.last_logged)
        self.progress: dict[str, Any] = {}
        self.schema: str | None = None
        self.codec: str | None = None
        earlier, outcome = None, {}
        for attempt in sorted(logs):
            with open_log(logs[attempt]) as file:
                earlier, outcome = about(file)["config"], last_row(file, "outcome")
                self.schema, self.codec = about(file).get("schema"), about(file).get("sync", {}).get("codec")
                self.progress = last_row(file, "progress") or self.progress
        self.config, self.finished = config.settled(earlier), outcome.get("status") == "finished"
        if earlier is None:
            for name in (CONFIG_FILE, MODEL_FILE):
                if not self.attempt and (out / name).exists():
                    raise Refusal(f"{out / name} is not from a run, and would be overwritten. Choose another --out.")
        elif change := forbidden_change(earlier, self.config.table()):
            raise Refusal(f"{out} holds a run with {change}. Use the same config to resume it, or another --out.")
        elif self.finished and restoring is not Restoring.SCRIPT:
            self._check_extension(earlier["stop"])
        self.carried = self.progress if restoring is Restoring.SCRIPT else {}

    def _check_extension(self, earlier: dict[str, Any]) -> None:
        stop = self.config.table()["stop"]
        if stop == earlier or stop.get("batches", float("inf")) <= self.progress["batches"]:
            raise HasFinished(self.out)
        if not Checkpoints(self.out, 0).numbers():
            raise Refusal(f"{self.out} has finished and has no checkpoint to extend. Choose another --out.")


def register_model(registry: Registry, merger: SharedState, model: SharedModel | None, history: History) -> None:
    def check(stored: Any) -> None:
        difference = first_difference(serial.as_type(tuple[Segment, ...], stored), merger.layout)
        if difference and not history.config.model.grows:
            raise Refusal(
                f"{history.out} was trained with {difference[0]}, not {difference[1]}. Build the model as it was then, "
                "with any parameters that it had gained, or choose another --out."
            )

    def restore(stored: dict[str, Any]) -> None:
        merger.load_state_dict(stored)
        if not registry.is_whole:
            merger.forget_round()  # Nobody knows any more how many sites it came from.
        if model and merger.anchor:
            model.show(merger.anchor)
            merger.reshape(model.tensors.layout, merger.anchor)

    registry.register("layout", lambda: merger.layout, check)
    registry.register("merger", merger.state_dict, restore)


def register_counts(hub: Hub, history: History, by_site: Callable[[Mapping[str, Any]], dict[int, int]]) -> None:
    """Batches, bytes and seconds. Work since the checkpoint is done again, but its bytes were sent all the same.

    A script that resumes by itself has no checkpoint here, so its counts come from the last start's log.
    """
    registry, members = hub.registry, hub.members
    registry.register("batches", lambda: members.batches)
    registry.register("site_batches", lambda: members.site_batches)
    registry.register("bytes", hub.byte_counts)
    registry.register("seconds", lambda: hub.seconds)
    state = registry.stored or history.carried
    for site, count in by_site(state).items():
        members.count_batches(site, count)
    if not state:
        return
    for column, size in zip(BYTE_COLUMNS, state.get("bytes", [0] * len(BYTE_COLUMNS)), strict=True):
        hub.unseen_bytes[column] += max(size, history.progress.get(column, 0))
    hub.born -= state["seconds"]
    earlier = {key: state[key] for key in ("attempt", "rows")} if registry.stored else {"attempt": history.last_logged}
    hub.about["continues"] = earlier


class Recovery:
    """Ranks that were launched together save one moment together, and all go on from it."""

    saver = Saver
    awaits_returns = False  # Rank 0 keeps the model for a site that has left, and deals its batches to the others.
    set_aside: tuple[str, ...] = (EXPORTED_FILE,)  # An earlier start's files of these names may be its only model.
    restoring: Restoring | None = None  # It takes the place of what the first site's script asks for.

    def __init__(self, roster: Roster, job: Job) -> None:
        self._roster, self._hub, self._job = roster, roster.hub, job

    def resume_at_once(self, history: History) -> Resume | None:
        """It is chosen before the sites are waited for."""
        return None

    def resume_with(self, history: History, at_sites: dict[int, tuple[int, ...]]) -> Resume | None:
        """The newest checkpoint that every rank has intact; or else the newest shared model.

        `at_sites` has each site's intact checkpoints. The fallback needs rank 0's file, and one rank that holds the
        shared model. It is taken at once if the number of sites has changed, or if one had been lost by then.
        """
        if history.restoring is not Restoring.CHECKPOINT:
            return None
        own = Checkpoints(history.out, 0)
        fallback = None
        for number in own.numbers():
            damaged = [0] if number not in own.intact else []
            if not damaged:
                state = own.load(number)
                holders = [site for site, numbers in at_sites.items() if number in numbers]
                if holders or (state["merger"]["anchor"] and history.config.definition.keeps_anchor):
                    fallback = fallback or Resume(number, state, False, min(holders, default=1))
                has_the_same_sites = state["sites"] == len(state["members"]) == len(at_sites)
                if fallback and not has_the_same_sites:
                    break
                damaged = sorted(at_sites.keys() - holders)
                if not damaged:
                    say(f"resuming from batch {state['batches']:,}")
                    return Resume(number, state, whole=True)
            say(f"warning: checkpoint {number} is damaged or missing at rank {damaged[0]}; trying the one before")
        if fallback:
            saved = fallback.state
            say(
                f"continuing on {len(at_sites)} sites from the shared model at batch {saved['batches']:,}, saved with "
                f"{len(saved['members'])}. Not kept: what each site learnt since its last round, its place in its "
                "data, and the protocol's round in progress. A site that is new also starts a new optimiser."
            )
        elif history.progress:
            say(_STARTING_AGAIN.format(history.out))
        return fallback

    def site_batches(self, shares: list[float], stored: Mapping[str, Any]) -> dict[int, int]:
        if self._hub.registry.is_whole:  # Only then are they the same sites as before.
            return stored["site_batches"]
        return dict(enumerate(deal(stored.get("batches", 0), shares), 1))


class SoloRecovery(Recovery):
    """A site that dials in cannot be taken back to a checkpoint. So each rank saves alone, and rank 0's counts."""

    saver, awaits_returns, restoring = SoloSaver, True, Restoring.CHECKPOINT

    def resume_at_once(self, history: History) -> Resume | None:
        if (own := Checkpoints(history.out, 0)).intact:
            say(f"resuming from batch {own.newest['batches']:,}")
            self._roster.expect(own.newest["members"])
            return Resume(own.intact[0], own.newest, whole=False)
        if history.progress:
            say(_STARTING_AGAIN.format(history.out))
        return None

    def resume_with(self, history: History, at_sites: dict[int, tuple[int, ...]]) -> Resume | None:
        return None

    def site_batches(self, shares: list[float], stored: Mapping[str, Any]) -> dict[int, int]:
        return stored.get("site_batches", {})


class JobRecovery(Recovery):
    """A launched script saves and resumes by itself."""

    saver, set_aside = JobSaver, (EXPORTED_FILE, MODEL_FILE)

    def site_batches(self, shares: list[float], stored: Mapping[str, Any]) -> dict[int, int]:
        """Its sites compare their counts, so they must start level."""
        return dict.fromkeys(self._job.sites, stored.get("batches", 0) // len(self._job.sites))


def recovery_of(roster: Roster, job: Job) -> Recovery:
    """Call this once the first site has shown whether it runs a launched script."""
    return (JobRecovery if job.sites else SoloRecovery if roster.is_served else Recovery)(roster, job)
