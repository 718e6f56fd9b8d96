"""Rank 0's side of a run, from the first batch to the saved model."""

import contextlib
import functools
import time
from collections import Counter
from pathlib import Path
from typing import Any

from mpifgm.compression.segments import State, digest
from mpifgm.config import RunConfig
from mpifgm.errors import FINISHED, INTERRUPTED, RunError
from mpifgm.learning.scoring import Score
from mpifgm.learning.storage import MODEL_FILE
from mpifgm.protocols.base import Note
from mpifgm.protocols.growth import Wider
from mpifgm.records.checkpoints import Checkpoints
from mpifgm.records.files import replacing
from mpifgm.runtime import messages as m
from mpifgm.runtime import signals
from mpifgm.runtime.conductor import Conductor
from mpifgm.runtime.hub import Hub, SiteLost
from mpifgm.runtime.node import Steps, say
from mpifgm.runtime.opening import Opened, open_run
from mpifgm.runtime.recorder import Recorder


def coordinate(hub: Hub, config: RunConfig | None, out: Path | None) -> Steps[int]:
    run = Coordination(hub, (yield from open_run(hub, config, out)))
    try:
        return (yield from run.steps())
    except BaseException as error:
        with contextlib.suppress(OSError):
            run.recorder.row()
            if isinstance(error, SiteLost):
                run.rescue()
        raise


class Coordination:
    def __init__(self, hub: Hub, opened: Opened) -> None:
        self.hub, self.config, self.opened = hub, hub.config, opened
        self.machine, self.merger, self.model = opened.machine, opened.merger, opened.model
        self.recorder = Recorder(hub, self.machine)
        self.conductor = Conductor(hub, self._deliver) if hub.mail.conducted else None
        self.checkpoints = Checkpoints(opened.out, 0)
        self.done: set[int] = set()
        self.grown = 0  # entries of model.grow_at that have been carried out
        self._reason: str | None = None
        self._paused = False
        self._saved_at = time.monotonic()
        self._kept: tuple[int, ...] = (opened.resume.number,) if opened.resume else ()
        self._saves = 0
        if opened.resume:
            self._restore(opened.resume.state, opened.resume.whole)
        hub.on_loss = self._lose
        if not self.conductor:
            hub.on_mail = self._deliver_all

    def steps(self) -> Steps[int]:
        hub, resume = self.hub, self.opened.resume
        if not (resume and resume.whole):
            hub.mail.post(self.machine.start())
        self.recorder.row()
        if self.conductor:
            yield from self.conductor.begin()
        if resume:  # a site that was done may have more to do now, and must be heard first
            yield from self._pause()
            self._unpause()
            if self.conductor and self._all_done():
                yield from self.conductor.settle(everything=True)
        while not self._all_done():
            if self.conductor:
                yield from self.conductor.advance()
            else:
                yield False
                hub.serve()
            yield from self._look_around()
            if not self._reason and (cause := signals.received or (hub.request and hub.request.reason)):
                if signals.received or (hub.request and hub.request.interrupt):
                    return (yield from self._interrupt(cause))
                self._stop(cause)
        return (yield from self._finish())

    # The protocol's mail.

    def _deliver_all(self) -> None:
        while not self._paused and (sender := self.hub.mail.next_sender()) is not None:
            if sender in self.hub.live:
                self._deliver(sender)
            else:
                self.hub.mail.discard(sender)

    def _deliver(self, sender: int) -> None:
        hub, before = self.hub, self.machine.round
        with hub.timed("transfer"):
            match message := hub.mail.take(sender):
                case m.Resting(resting, done):
                    (self.done.add if done else self.done.discard)(sender)
                    hub.mail.post(self.machine.rest(sender, resting))
                case Wider(features, classes):
                    self._grow(features, classes, 0)
                case _:
                    hub.mail.post(self.machine.handle(sender, message))
        while self.machine.notes:
            self.recorder.note(self.machine.notes.pop(0))
        if self.machine.round != before:
            self.recorder.row()
            plan = sorted(self.config.model.grow_at)
            while self.grown < len(plan) and plan[self.grown][0] <= hub.batches and not self.machine.concluding:
                self._grow(0, 0, plan[self.grown][1])
                self.grown += 1

    def _grow(self, features: int, classes: int, nodes: int) -> None:
        assert self.model
        if growth := self.model.grow(self.merger, features, classes, nodes):
            self.hub.mail.post(self.machine.broadcast(growth))
            self.recorder.note(Note("growth", nodes))

    def _lose(self, site: int) -> None:
        self.done.discard(site)
        self.recorder.note(Note("lost", self.hub.site_batches[site], site=site))
        if not self.machine.concluded:
            self.hub.mail.post(self.machine.lose(site))

    def _all_done(self) -> bool:
        return len(self.done) == len(self.hub.live)

    # Between batches.

    def _look_around(self) -> Steps[None]:
        hub, stop, recorder = self.hub, self.config.stop, self.recorder
        if self.model and self.model.held_out and recorder.evaluation_due() and not self._all_done():
            state = yield from self._shared_state()
            in_background = not (hub.simulated or self.conductor)
            recorder.evaluating(self.model.evaluate(state, max(0, hub.batches - 1), in_background))
        recorder.update()
        if stop.accuracy and recorder.accuracy >= stop.accuracy:
            self._stop("accuracy")
        if stop.seconds and recorder.train_seconds >= stop.seconds:
            self._stop("seconds")
        every = self.config.checkpoint.every
        if every and time.monotonic() - self._saved_at > every and not self._reason:
            yield from self._checkpoint((yield from self._pause()))

    def _stop(self, reason: str) -> None:
        if not self._reason:
            self._reason = reason
            self.hub.mail.post(self.machine.broadcast(m.Stop()))

    def _shared_state(self) -> Steps[State]:
        if self.config.definition.keeps_anchor:
            return self.merger.anchor
        self.hub.send(1, m.Fetch())
        return (yield from self.hub.gather(m.Snapshot, [1]))[1].state

    # Checkpoints. Nothing is delivered for their sake: mail that has not been acted on is saved with the rest.

    def _pause(self) -> Steps[Counter[int]]:
        """Returns how many messages the sites have sent to each rank."""
        self._paused = True
        self.hub.broadcast(m.Pause())
        sent: Counter[int] = Counter()
        for paused in (yield from self.hub.gather(m.Paused)).values():
            sent.update(paused.sent)
        return sent

    def _unpause(self, release: bool = True) -> None:
        if release:
            self.hub.broadcast(m.Continue(self._kept))
            self._paused = False
            self.hub.on_mail()

    def _checkpoint(self, sent: Counter[int], release: bool = True) -> Steps[None]:
        hub, members = self.hub, set(self.hub.live)
        self._saves += 1
        number = self.opened.attempt * 1_000_000 + self._saves
        for site in sorted(members):
            hub.send(site, m.Save(number, sent[site] + hub.mail.sent[site]))
        rows = {site: saved.rows for site, saved in (yield from hub.gather(m.Saved)).items()}
        self._write(number, hub.live if members == hub.live else set(), rows)
        self._unpause(release)

    def rescue(self) -> None:
        """With a site lost and no checkpoint yet, keep at least the shared model."""
        if not self._kept and self.model and self.config.definition.keeps_anchor:
            self._write(self.opened.attempt * 1_000_000, set(), {})

    def _write(self, number: int, members: set[int], rows: dict[int, dict[str, int]]) -> None:
        hub = self.hub
        assert hub.log
        self.recorder.row()
        state = {
            **{"attempt": self.opened.attempt, "rows": rows | {0: hub.log.flush()}, "seconds": hub.seconds},
            **{
                "sites": hub.sites,
                "members": members,
                "layout": self.merger.layout,
                "bytes": hub.byte_counts(),
            },
            **{
                "batches": hub.batches,
                "site_batches": hub.site_batches,
                "done": self.done,
                "grown": self.grown,
            },
            **{"machine": self.machine.state_dict(), "merger": self.merger.state_dict()},
            **{"mail": hub.mail.state_dict(), "recorder": self.recorder.state_dict()},
            "conductor": self.conductor and self.conductor.state_dict(),
        }
        self.checkpoints.save(number, state)
        self._kept = (number, *self._kept[:1])
        self.checkpoints.keep_only(self._kept)
        self._saved_at = time.monotonic()

    def _restore(self, state: dict[str, Any], whole: bool) -> None:
        self.grown = state["grown"]
        self.recorder.load_state_dict(state["recorder"], whole)
        if whole:
            self.done = state["done"]
            self.machine.load_state_dict(state["machine"])
            self.hub.mail.load_state_dict(state["mail"])
            if self.conductor:
                self.conductor.load_state_dict(state["conductor"])
        elif pacer := getattr(self.machine, "pacer", None):
            pacer.seen = state["batches"]

    # Ending.

    def _interrupt(self, cause: str) -> Steps[int]:
        self.recorder.finish_evaluating()
        yield from self._checkpoint((yield from self._pause()), release=False)
        yield from self._dismiss("interrupted", cause)
        self._close("interrupted", cause)
        say(f"stopped by {cause} at batch {self.hub.batches:,}; run the same command again to resume")
        return INTERRUPTED

    def _finish(self) -> Steps[int]:
        hub, model = self.hub, self.model
        hub.mail.post(self.machine.conclude())
        if self.conductor:
            yield from self.conductor.settle(everything=True)
        yield from hub.wait(lambda: self.machine.concluded)
        sent = yield from self._pause()  # their answers show that the last step has reached the sites
        self.recorder.ended_at = time.monotonic()
        self.recorder.finish_evaluating()
        if self.config.checkpoint.every:
            yield from self._checkpoint(sent)
        else:
            self._unpause()
        state = (yield from self._shared_state()) if model else None
        quota_met = hub.batches >= (self.config.stop.batches or float("inf"))
        asked = hub.request.reason if hub.request and not hub.request.interrupt else None
        reason = self._reason or asked or ("batches" if quota_met or len(hub.live) < hub.sites else "end of data")
        farewells = yield from self._dismiss("finished", reason)

        digests = {farewell.digest for farewell in farewells.values()}
        if state is not None:
            digests.add(digest(state[index] for index in sorted(state)))
        if len(digests) > 1:
            raise RunError("the ranks' copies of the shared model differ. Please report this, with the config.")
        score = functools.reduce(Score.plus, (Score(*farewell.held_out) for farewell in farewells.values()))
        if model and state is not None:
            model.save(state, self.opened.out)
            if model.held_out:
                with hub.timed("compute"):
                    score = model.evaluate(state, max(0, hub.batches - 1), in_background=False).result()
        elif file := next(iter(farewells.values())).model:
            with replacing(self.opened.out / MODEL_FILE) as draft:
                draft.write_bytes(file)
        if score.examples:
            self.recorder.evaluated(score)
        self._close("finished", reason)
        return FINISHED

    def _dismiss(self, status: str, reason: str) -> Steps[dict[int, m.Farewell]]:
        hub = self.hub
        hub.fall_quiet()
        for site in sorted(hub.live):
            saves = status == "finished" and not self.model and site == min(hub.live)
            hub.send(site, m.Finish(status, reason, saves))
        return (yield from hub.gather(m.Farewell))

    def _close(self, status: str, reason: str) -> None:
        self.recorder.update(last=True)
        self.recorder.row()
        self.hub.close(status, reason)
