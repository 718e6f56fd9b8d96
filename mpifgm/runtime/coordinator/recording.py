"""What rank 0 logs and shows while the run goes, and what it tells `mpifgm status`."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mpifgm import serial
from mpifgm.learning.score import Score, latest_loss
from mpifgm.protocols.base import CoordinatorMachine, Note
from mpifgm.records import live
from mpifgm.records.files import LONGEST_METRIC_NAME, TIME_EVENTS, TRAINING_LOSS
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.alerts import Seconds, advice, waiting_share
from mpifgm.runtime.coordinator.hub import Hub, Status
from mpifgm.runtime.coordinator.setup import Setup
from mpifgm.runtime.display import Board, ProgressBar

_ROW_SECONDS = 1.0


class Moment(NamedTuple):
    seconds: float
    batches: int
    round: int
    bytes_total: int


class Recorder:
    def __init__(self, hub: Hub, machine: CoordinatorMachine, out: Path, carried: dict[str, Any]) -> None:
        """`carried` is an earlier start's last row, where there is no checkpoint to go by."""
        self._hub, self._machine = hub, machine
        self._own, self._shared = Score(), Score()
        self._accuracy = math.nan
        self._site_round, self._is_idle = 0, False
        self._metrics: dict[str, dict[int, float]] = {}  # each site's latest
        self._began = self._row_at = self._updated_at = time.monotonic()
        self._ended_at: float | None = None
        self._earlier = (0, 0, 0)  # rounds, subrounds and rebalances of attempts whose protocol state is gone
        self._bar = ProgressBar(
            hub.config.stop.batches, hub.members.batches, not hub.simulated, hub.loops.leave_the_terminal
        )
        self._board = Board(out if hub.config.tensorboard else None, hub.members.batches)
        self.scores: dict[int, dict[str, float]] = {}  # These are each site's latest, for `mpifgm status`.
        if carried:
            self._began -= carried["train_seconds"]
            self._earlier = carried["rounds"], carried["subrounds"], carried["rebalances"]
        hub.registry.register("recorder", self._state, self._restore)

    @property
    def train_seconds(self) -> float:
        return (self._ended_at or time.monotonic()) - self._began

    def stop_clock(self) -> None:
        self._ended_at = time.monotonic()

    def counters(self) -> tuple[int, int, int]:
        machine, earlier = self._machine, self._earlier
        rounds = machine.round if self._hub.config.definition.keeps_anchor else max(0, self._site_round - 1)
        return earlier[0] + rounds, earlier[1] + machine.subrounds, earlier[2] + machine.rebalances

    def moment(self) -> Moment:
        return Moment(self._hub.seconds, self._hub.members.batches, self.counters()[0], sum(self._hub.byte_counts()))

    def target_met(self) -> str | None:
        stop = self._hub.config.stop
        if stop.accuracy and self._accuracy >= stop.accuracy:
            return "accuracy"
        return "seconds" if stop.seconds and self.train_seconds >= stop.seconds else None

    def note(self, note: Note, batches: int | None = None) -> None:
        self._add("events", self._hub.seconds, batches or self._hub.members.batches, self.counters()[0], *note)

    def of_site(self, site: int, results: Mapping[str, float], batches: int) -> None:
        hub = self._hub
        for name, value in results.items():
            self._add("by_site", hub.seconds, batches, site, name.encode()[:LONGEST_METRIC_NAME], value)
        scores = {name: results[name] for name in ("accuracy", "loss") if not math.isnan(results.get(name, math.nan))}
        self.scores.setdefault(site, {}).update(scores)
        label = hub.members.names.get(site, f"site {site}")
        self._board.plot(batches, {f"held_out_{name}/{label}": value for name, value in scores.items()})

    def evaluated(self, score: Score, moment: Moment) -> None:
        self._accuracy = score.accuracy
        self._add("evaluations", *moment, score.accuracy, score.mean_loss)
        self._board.plot(moment.batches, {"held_out/accuracy": score.accuracy, "held_out/loss": score.mean_loss})

    def measured(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._add("metrics", self._hub.seconds, self._hub.members.batches, 0, name.encode(), value)

    def count_by_site(self, examples: Mapping[int, int]) -> None:
        members = self._hub.members
        for site, batches in sorted(members.site_batches.items()):
            size = {"examples": examples[site]} if examples.get(site) else {}
            loss = {name: value for name, value in self.scores.get(site, {}).items() if name == TRAINING_LOSS}
            self.of_site(site, size | loss | {"batches": batches}, members.batches)

    def time_spent(self, sites: dict[int, Seconds], link_bits: float | None, chose_to_wait: bool) -> str | None:
        """Logs where the sites' time went, and returns what to do if much of it was not training."""
        for site, seconds in sorted(sites.items()):
            for kind, value in zip(TIME_EVENTS, seconds, strict=True):
                self.note(Note(kind, value, site=site))
        if link_bits:
            self.note(Note("link", link_bits))
        self.note(Note("waiting", waiting_share(sites)))
        hub = self._hub
        batches, less_work = hub.members.site_batches, hub.loops.less_work
        return advice(sites, hub.times["transfer"], hub.seconds_given_up, batches, chose_to_wait, less_work)

    def row(self) -> None:
        hub, self._row_at = self._hub, time.monotonic()
        seconds, counts = self.train_seconds, (hub.members.batches, *self.counters(), *hub.byte_counts())
        scores = self._own.accuracy, self._shared.accuracy, self._own.mean_loss
        self._add("progress", hub.seconds, seconds, *counts, *scores, *hub.time_columns(seconds))

    def update(self) -> None:
        now, members = time.monotonic(), self._hub.members
        if self._is_idle:  # The time in which every site is gone, or has no more to do, is not training.
            self._began += now - self._updated_at
        self._updated_at, self._is_idle = now, len(members.those(Status.DONE)) == len(members.live)
        if time.monotonic() - self._row_at > _ROW_SECONDS:
            self.row()
            moment = self.moment()
            self._board.plot(moment.batches, {"mpifgm/rounds": moment.round, "mpifgm/bytes": moment.bytes_total})
        if self._bar.is_due():
            self._bar.show(*self.moment()[1:], self._accuracy)

    def close(self) -> None:
        self._bar.show(*self.moment()[1:], self._accuracy)
        self._bar.close()
        self._board.close()
        self.row()

    def _state(self) -> dict[str, Any]:
        return {
            "train_seconds": self.train_seconds,
            "counters": self.counters(),
            "earlier": self._earlier,
            "own": tuple(self._own),
            "shared": tuple(self._shared),
            "site_round": self._site_round,
        }

    def _restore(self, state: dict[str, Any]) -> None:
        whole = self._hub.registry.is_whole
        self._began -= state["train_seconds"]
        self._earlier = state["earlier" if whole else "counters"]
        self._own, self._shared = serial.as_type(tuple[Score, Score], (state["own"], state["shared"]))
        self._site_round = state["site_round"] if whole else 0

    def progress(self, site: int, progress: m.Progress) -> None:
        hub = self._hub
        self._site_round = max(self._site_round, progress.round)
        self._own = self._own.plus(progress.own or Score())
        self._shared = self._shared.plus(progress.shared or Score())
        if (loss := latest_loss(progress.own, progress.metrics)) is not None:
            self.scores.setdefault(site, {})[TRAINING_LOSS] = loss
        for name, value in progress.metrics.items():
            self._add("metrics", hub.seconds, hub.members.batches, site, name.encode(), value)
            self._metrics.setdefault(name, {})[site] = value
            self._board.plot(hub.members.batches, {name: sum(self._metrics[name].values()) / len(self._metrics[name])})

    def _add(self, table: str, *row: Any) -> None:
        if self._hub.log:
            self._hub.log.add(table, *row)


class StatusFile:
    """With no `folder`, it waits for rank 0 to claim one."""

    def __init__(self, hub: Hub, folder: Path | None) -> None:
        self._hub, self.folder = hub, folder
        self._written_at = 0.0
        self._start: tuple[int, float] | None = None  # These are the batches and the seconds at this start.

    def update(self, run: tuple[Setup, Recorder] | None) -> None:
        hub, members = self._hub, self._hub.members
        self.folder = hub.claim.folder if hub.claim else self.folder
        if not self.folder or time.monotonic() - self._written_at < live.STATUS_SECONDS:
            return
        self._written_at = time.monotonic()
        sites = [
            {
                "site": site,
                "name": members.names.get(site),
                "state": state.name.lower() if (state := members.status(site)) else "not yet come",
                "batches": members.site_batches.get(site, 0),
                "silent_seconds": round(hub.silence(site), 1) if state else None,
                **(run[1].scores.get(site, {}) if run else {}),
            }
            for site in sorted(members.names.keys() | members.site_batches.keys())
        ]
        live.write_status(self.folder, {"doing": hub.doing(), "sites": sites} | (self._progress(*run) if run else {}))

    def remove(self) -> None:
        if self.folder:
            live.remove_status(self.folder)
            self.folder = None

    def _progress(self, setup: Setup, recorder: Recorder) -> dict[str, Any]:
        batches, seconds = self._hub.members.batches, recorder.train_seconds
        first, began = self._start = self._start or (batches, seconds)
        left = [live.seconds_left(batches, setup.quotas.total(), first, seconds - began)]
        left.append(max(0.0, limit - seconds) if (limit := self._hub.config.stop.seconds) else None)
        return {
            "seconds_left": min((each for each in left if each is not None), default=None),
            "is_starved": bool(setup.shortfall()),
        }
