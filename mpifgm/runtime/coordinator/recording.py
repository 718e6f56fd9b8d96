"""What rank 0 logs and shows while the run goes, what it tells `mpifgm status`, and what it tells the user.

That last is how the run begins, what goes wrong with it, who has gained, and why it was slow. All of it only watches.
"""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from mpifgm import serial
from mpifgm.learning.score import Score, gain_of, latest_loss
from mpifgm.protocols.base import CoordinatorMachine, Note
from mpifgm.records import live
from mpifgm.records.files import LONGEST_METRIC_NAME, TIME_EVENTS, TRAINING_LOSS
from mpifgm.records.live import say
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.hub import Hub, Status
from mpifgm.runtime.coordinator.setup import Setup
from mpifgm.runtime.display import Board, ProgressBar
from mpifgm.sync.config import Sync, SyncConfig
from mpifgm.sync.heterogeneity import differ_from_the_start
from mpifgm.sync.steering import Steering

_ROW_SECONDS = 1.0
GOOD_MODEL_FILE = "last-good-model.safetensors"
_REMEDIES = {
    "saving": "lower sync.saving, or remove it",
    "link": "use a faster link or fewer sites, or put more examples into each batch",
    "budget": "raise sync.budget",
    "setting": "raise sync.density, or remove it",
}
_MOST_LINES = 20
_LATE_BATCHES, _LATE_SHARE = 32, 0.25
Seconds = tuple[float, float, float]  # computing, synchronising and waiting
_WORTH_SAYING = 0.2  # The user is told why, once the sites have lost this share of their time.
_HAS_THE_MOST = "site {site} has the most batches, so the others wait to finish with it; that is as it should be"
_IS_SLOW = (
    "site {site} is a straggler, computing for {own:.1f} s against {others:.1f} s; "
    "give it a faster device, or {less_work}"
)
_ARE_UNLIKE = "their data is unlike, so the run has them send more and wait for each step; sync.max_lag overrides that"
_IS_BUSY = "the coordinator is busy merging; give rank 0 a core of its own, or use fewer sites"
_IS_CROWDED = "ranks share cores, or the link is slow; give each a core, or raise sync.max_lag"
_ARE_SHORT = "batches are short beside the work of a round; use larger ones"
_WAS_LOST = "they waited for a site that was lost; lower site_timeout"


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
        total, first = hub.config.stop.batches, hub.members.batches
        self._bar = ProgressBar(total, first, not hub.simulated, hub.loops.leave_the_terminal)
        self._board = Board(out if hub.config.tensorboard else None, first)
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
        return advice(self._hub, sites, chose_to_wait)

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
        counts = {"counters": self.counters(), "earlier": self._earlier, "site_round": self._site_round}
        return counts | {"train_seconds": self.train_seconds, "own": tuple(self._own), "shared": tuple(self._shared)}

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
        sites = []
        for site in sorted(members.names.keys() | members.site_batches.keys()):
            row = {"site": site, "name": members.names.get(site), "batches": members.site_batches.get(site, 0)}
            row["state"] = state.name.lower() if (state := members.status(site)) else "not yet come"
            silence = round(hub.silence(site), 1) if state else None
            sites.append(row | {"silent_seconds": silence} | (run[1].scores.get(site, {}) if run else {}))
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
        soonest = min((each for each in left if each is not None), default=None)
        return {"seconds_left": soonest, "is_starved": bool(setup.shortfall())}


def opening_line(sync: Sync, config: SyncConfig) -> str:
    if not sync.sparse:
        rank = f" at rank {sync.low_rank}" if sync.low_rank else ""
        how = f"sending whole updates{rank}, in {sync.bits} bits a value"
    elif sync.saving:
        how = f"sending sparse updates, {sync.saving:,.0f} times fewer bytes than DDP"
    elif sync.density:
        how = f"sending sparse updates of up to {sync.density:.2%} of the values"
    elif config.link:
        how = f"sending sparse updates, as large as a link of {config.link} allows"
    else:
        how = "sending sparse updates, as large as the link and the processor allow"
    return f"{how}, within {config.budget}" if config.budget is not None else how


class Alerts:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._hub = setup, setup.hub
        self._has_warned = self._has_said_unlike = self._has_said_same = False
        self._finished_at: dict[int, int] = {}
        self._named: set[int] = set()
        self._first_with: dict[bytes, int] = {}
        self._held_back: set[int] = set()

    def take(self, note: Note) -> None:
        if not (steering := self._setup.merger.steering):
            return
        if note.kind == "starved" and not self._has_warned:
            limit, self._has_warned = steering.plan.limited_by, True
            unless = "" if self._setup.planned_batches() else ", unless the run lasts for thousands of batches"
            say(
                f"warning: training is starved by the {limit}. It needs at least {note.value:.0f} times the bytes that "
                f"it is sent, so the model will probably end well behind DDP's{unless}. To mend that, "
                f"{_REMEDIES[limit]}"
            )
        elif note.kind == "unlike" and not self._has_said_unlike:
            self._say_unlike(steering)
        elif note.kind == "held back" and note.site not in self._held_back and not note.value:
            kept = "" if self._held_back else self._keep_the_model()
            self._held_back.add(note.site)
            say(
                f"warning: the updates of {self._hub.name_of(note.site)} are far larger than any data explains, so "
                f"they are left out for as long as that lasts. Check its learning rate and its units{kept}"
            )

    def name_early_finishers(self) -> None:
        """A model forgets what it is no longer shown, so a site that stops long before the others is named."""
        config, members = self._hub.config, self._hub.members
        if config.model.sums_exactly or not config.sites_may_differ:
            return
        for site in members.those(Status.DONE) - self._named:
            at = self._finished_at.setdefault(site, members.batches)
            if members.batches - at >= max(_LATE_BATCHES, _LATE_SHARE * at):
                self._named |= members.those(Status.DONE)
                remedy = "give join total_steps" if config.is_for_a_script else "use fgm, with no sync.quorum"
                say(
                    f"warning: {self._hub.name_of(site)} finished after {members.site_batches[site]:,} batches, and "
                    f"the others have trained {members.batches - at:,} since. If its data is unlike theirs, the "
                    f"model is forgetting it; to make the sites finish together, {remedy}"
                )
                return

    def take_first_batch(self, site: int, digest: bytes) -> None:
        """Scripts may train on the very same batches at several sites."""
        if self._has_said_same or not digest or len(self._first_with) > 2 * self._hub.sites:
            return
        if (other := self._first_with.setdefault(digest, site)) != site:
            self._has_said_same = True
            say(
                f"warning: sites {min(site, other)} and {max(site, other)} train on the same data in the same order, "
                "so together they learn no more than one would. Give each its own batches, with a DistributedSampler. "
                "Under mpifgm.join, that needs num_replicas=me.shards, rank=me.shard"
            )

    def _say_unlike(self, steering: Steering) -> None:
        self._has_said_unlike = True
        finding = "the sites' data differs"
        if not differ_from_the_start(steering.state.batches, steering.state.agreement):
            finding = (
                "each site has begun to pull its own way, as it does on new data or once it knows its rows by heart"
            )
        if steering.limits.sync.densest:
            say(f"warning: {finding}, so the model may end well behind DDP's. Remove sync.budget and sync.density")
            return
        waits = " and wait for each step (sync.max_lag overrides that)" if steering.limits.sync.may_wait else ""
        say(f"{finding}. While that lasts, the sites exchange more often{waits}")

    def _keep_the_model(self) -> str:
        merger = self._setup.merger
        if not merger.anchor:
            return ""
        self._setup.write_model(merger.anchor, path := self._setup.out / GOOD_MODEL_FILE)
        return f". The model as it is now has been kept as {path}, for model.init"


def verdict(results: Mapping[str, Mapping[str, float]]) -> list[str]:
    gains = {name: gain for name, own in results.items() if (gain := gain_of(own))}
    if not gains:
        return []
    worst_first = sorted(gains, key=lambda name: gains[name].verdict == "gained")
    lines = [
        f"{name}: {gains[name].verdict}, with {gains[name].measure} {gains[name].together:#.4g} together and "
        f"{gains[name].alone:#.4g} alone"
        for name in worst_first[:_MOST_LINES]
    ]
    gained = sum(gain.verdict == "gained" for gain in gains.values())
    return [f"{gained} of {len(gains)} sites gained by training together, on their own held-out data", *lines]


def waiting_share(sites: dict[int, Seconds]) -> float:
    return 1 - sum(own[0] for own in sites.values()) / max(1e-9, sum(map(sum, sites.values())))


def advice(hub: Hub, sites: dict[int, Seconds], chose_to_wait: bool = False) -> str | None:
    """Names whichever accounts for the most of an average site's lost time."""
    if (share := waiting_share(sites)) <= _WORTH_SAYING:
        return None
    computing, synchronising, waiting = (sum(column) / len(sites) for column in zip(*sites.values(), strict=True))
    slowest = max(sites, key=lambda site: sites[site][0])
    others = median([own[0] for site, own in sites.items() if site != slowest] or [computing])
    stalled = min(waiting, hub.seconds_given_up)
    waiting -= stalled
    behind = min(waiting, sites[slowest][0] - computing)
    merging = min(waiting - behind, hub.times["transfer"])
    batches, less_work = {site: hub.members.site_batches.get(site, 0) for site in sites}, hub.loops.less_work
    straggler = _HAS_THE_MOST if batches[slowest] > 1.2 * median(batches.values()) else _IS_SLOW
    causes = {straggler.format(site=slowest, own=sites[slowest][0], others=others, less_work=less_work): behind}
    if chose_to_wait:
        causes[_ARE_UNLIKE] = synchronising + waiting - behind
    else:
        causes |= {_IS_BUSY: merging, _IS_CROWDED: waiting - behind - merging, _ARE_SHORT: synchronising}
    causes[_WAS_LOST] = stalled
    return f"the sites spent {share:.0%} of their time not training: {max(causes, key=causes.__getitem__)}"
