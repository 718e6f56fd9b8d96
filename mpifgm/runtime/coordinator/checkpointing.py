"""Pausing the sites and saving the run. Nothing is delivered for that: mail not yet acted on is saved with the rest."""

import math
import time
from collections import Counter
from typing import Any

from mpifgm.protocols.rounds import RoundCoordinator
from mpifgm.records.checkpoints import Checkpoints
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.delivery import Delivery
from mpifgm.runtime.coordinator.evaluation import Evaluator
from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.coordinator.membership import Status
from mpifgm.runtime.coordinator.opening import Opened
from mpifgm.runtime.coordinator.recording import Recorder
from mpifgm.runtime.node import Steps

_PER_ATTEMPT = 1_000_000  # checkpoint numbers
_LEAST_PATIENCE = 60.0  # seconds
_SHARE_OF_TIME = 0.03


class Checkpointer:
    def __init__(self, hub: Hub, opened: Opened, delivery: Delivery, recorder: Recorder, evaluator: Evaluator) -> None:
        self._hub, self._opened, self._recorder, self._evaluator = hub, opened, recorder, evaluator
        self._conductor = delivery.conductor
        self._files = Checkpoints(opened.out, 0)
        self._number = opened.attempt * _PER_ATTEMPT
        self._kept: tuple[int, ...] = (opened.resume.number,) if opened.resume else ()
        self._saved_at, self._saved_round, self._cost = time.monotonic(), -1, 0.0
        self._mail_to: Counter[int] = Counter()  # from the sites, as of the pause
        if opened.resume:
            self._restore(opened.resume.state, opened.resume.whole)

    def save_if_due(self) -> Steps[None]:
        """It is put off for a site that is away, until it is a whole interval late."""
        every, since = self._hub.config.checkpoint.every, time.monotonic() - self._saved_at
        urgent = since > every + max(every, _LEAST_PATIENCE)
        if self._hub.is_open:
            return self._save_alone(every, since)
        due = every and since > every and (urgent or not self._hub.members.those(Status.AWAY))
        if due and (yield from self.pause(urgent)):
            yield from self.save()
            self.release()

    def _save_alone(self, every: float, since: float) -> None:
        """Sites that dial in cannot be taken back to a checkpoint, so one follows every round, if that is cheap."""
        round = self._opened.machine.round
        if round != self._saved_round and since > min(every or math.inf, self._cost / _SHARE_OF_TIME):
            start, self._saved_round = time.monotonic(), round
            self._number += 1
            self._write(set(self._hub.live), {})
            self._cost = time.monotonic() - start

    def pause(self, urgent: bool) -> Steps[bool]:
        """False if a site could not pause, and so all have been released."""
        self._hub.phase.move("pause")
        self._hub.broadcast(m.Pause(urgent))
        replies = (yield from self._hub.gather(m.Paused)).values()
        self._mail_to = Counter()
        for reply in replies:
            if reply.sent is None:
                self.release()
                return False
            self._mail_to.update(reply.sent)
        return True

    def release(self) -> None:
        self._hub.phase.move("continue")
        self._hub.broadcast(m.Continue())
        self._hub.on_mail()

    def save(self) -> Steps[None]:
        hub, members = self._hub, set(self._hub.live)
        self._number += 1
        if hub.is_open:  # each site saves on its own
            return self._write(members, {})
        for site in sorted(members):
            hub.send(site, m.Save(self._number, self._mail_to[site] + hub.mail.sent[site]))
        rows = {rank: own for saved in (yield from hub.gather(m.Saved)).values() for rank, own in saved.rows.items()}
        self._write(hub.live if members == hub.live else set(), rows)
        hub.broadcast(m.Prune(self._kept))

    def rescue(self) -> None:
        """With a site lost and no checkpoint yet, keep at least the shared model."""
        if not self._kept and self._opened.model and self._hub.config.definition.keeps_anchor:
            self._write(set(), {})

    def _write(self, members: set[int], rows: dict[int, dict[str, int]]) -> None:
        hub, opened = self._hub, self._opened
        assert hub.log
        self._recorder.row()
        state = {
            "attempt": opened.attempt,
            "rows": rows | {0: hub.log.flush()},
            "seconds": hub.seconds,
            "sites": hub.sites,
            "members": members,
            "layout": opened.merger.layout,
            "bytes": hub.byte_counts(),
            "batches": hub.members.batches,
            "site_batches": hub.members.site_batches,
            "done": hub.members.those(Status.DONE),
            "grown": opened.growth.planned_steps,
            "validator": opened.validator.state_dict(),
            "machine": opened.machine.state_dict(),
            "merger": opened.merger.state_dict(),
            "mail": hub.mail.state_dict(),
            "recorder": self._recorder.state_dict() | {"evaluated": self._evaluator.last},
            "conductor": self._conductor and self._conductor.state_dict(),
        }
        self._files.save(self._number, state)
        self._kept = (self._number, *self._kept[:1])
        self._files.keep_only(self._kept)
        self._saved_at = time.monotonic()

    def _restore(self, state: dict[str, Any], whole: bool) -> None:
        hub, machine = self._hub, self._opened.machine
        self._opened.growth.planned_steps = state["grown"]
        self._recorder.load_state_dict(state["recorder"], whole)
        if "validator" in state:
            self._opened.validator.load_state_dict(state["validator"], whole)
        self._evaluator.last = state["recorder"]["evaluated"]
        if whole:
            for site in state["done"]:
                hub.members.mark(site, Status.DONE)
            machine.load_state_dict(state["machine"])
            hub.mail.load_state_dict(state["mail"])
            if self._conductor:
                self._conductor.load_state_dict(state["conductor"])
        elif isinstance(machine, RoundCoordinator):
            machine.pacer.seen = state["batches"]
