"""What rank 0 tells the user: how the run begins, what goes wrong with it, who has gained, and why it was slow."""

from collections.abc import Mapping
from statistics import median

from mpifgm.learning.score import gain_of
from mpifgm.protocols.base import Note
from mpifgm.records.live import say
from mpifgm.runtime.coordinator.hub import Status
from mpifgm.runtime.coordinator.setup import Setup
from mpifgm.sync.config import Sync, SyncConfig
from mpifgm.sync.heterogeneity import differ_from_the_start
from mpifgm.sync.steering import Steering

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


def advice(
    sites: dict[int, Seconds],
    coordinator_busy: float,
    given_up: float = 0.0,
    batches: dict[int, int] | None = None,
    chose_to_wait: bool = False,
    less_work: str = "smaller batches",
) -> str | None:
    """Names whichever accounts for the most of an average site's lost time."""
    if (share := waiting_share(sites)) <= _WORTH_SAYING:
        return None
    computing, synchronising, waiting = (sum(column) / len(sites) for column in zip(*sites.values(), strict=True))
    slowest = max(sites, key=lambda site: sites[site][0])
    others = median([own[0] for site, own in sites.items() if site != slowest] or [computing])
    stalled = min(waiting, given_up)
    waiting -= stalled
    behind = min(waiting, sites[slowest][0] - computing)
    merging = min(waiting - behind, coordinator_busy)
    counts = [(batches or {}).get(site, 0) for site in sites]
    straggler = _HAS_THE_MOST if batches and batches.get(slowest, 0) > 1.2 * median(counts) else _IS_SLOW
    causes = {straggler.format(site=slowest, own=sites[slowest][0], others=others, less_work=less_work): behind}
    if chose_to_wait:
        causes[_ARE_UNLIKE] = synchronising + waiting - behind
    else:
        causes |= {_IS_BUSY: merging, _IS_CROWDED: waiting - behind - merging, _ARE_SHORT: synchronising}
    causes[_WAS_LOST] = stalled
    return f"the sites spent {share:.0%} of their time not training: {max(causes, key=causes.__getitem__)}"
