"""How many batches each site is to train, how far ahead it may get, and when training is over."""

import math
import time
from collections.abc import Callable, Mapping

from mpifgm.data.config import deal
from mpifgm.messages import Send
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.hub import Hub, Status
from mpifgm.runtime.phases import RunPhase

_WORTH_DEALING = 0.15  # Batches are dealt by speed once a site's would change by this share. Less would follow noise.
# A quota changes only while this much of it is left, so that the site hears of that before it gets there.
_NOTICE_SECONDS, _NOTICE_SHARE = 2.0, 0.05
_SLACK = 0.08  # This is a share of the site's run. Sites report their progress about every 2% of it.
_LEAST_CHANGE = 0.125  # This is a share of the slack.


class Quotas:
    """With `redeals`, the batches that remain are dealt anew whenever a site comes or goes."""

    def __init__(self, hub: Hub, redeals: bool) -> None:
        self._hub, self._redeals = hub, redeals
        self._follows_churn = redeals and hub.config.timing == "free"
        self.current: dict[int, int] = {}
        self._waiting_since: float | None = None
        self.examples: dict[int, int] = {}
        self._sizes: dict[int, float] = {}
        self._total_steps: dict[int, int] = {}
        self._shares: list[float] = []
        self.speeds: Mapping[int, float] = {}  # The batches were last dealt by these, or else by the shares.

    def enrol(self, site: int, ready: m.Ready) -> None:
        config, self._shares = self._hub.config, []
        self.examples[site] = ready.examples
        if ready.total_steps:
            self._total_steps[site] = ready.total_steps
        # Under a drift, or consensus, each site must know the others' shares from the config alone.
        if config.sites_may_differ and config.data.drift == "none" and config.protocol.name != "consensus":
            self._sizes[site] = ready.total_steps or ready.examples / ready.ranks

    def shares(self) -> list[float]:
        """A site whose size is not known counts as an average one."""
        data = self._hub.config.data
        sites = len(data.rates) if isinstance(data.rates, list) else self._hub.sites
        if len(self._shares) != sites:
            known = [size for size in self._sizes.values() if size]
            usual = sum(known) / max(1, len(known))
            sizes = [self._sizes.get(site) or usual for site in range(1, sites + 1)] if len(set(known)) > 1 else []
            self._shares = data.shares(sites, sizes)
        return self._shares

    def plans(self) -> Mapping[int, int]:
        """The batches that each site means to train, where that is known."""
        if not self.current:
            return self._total_steps
        return {site: min(quota, self._total_steps.get(site, quota)) for site, quota in self.current.items()}

    def total(self) -> int | None:
        is_known = len(self._total_steps) >= self._hub.sites
        return self._hub.config.stop.batches or (sum(self._total_steps.values()) if is_known else None)

    def dealt(self) -> Mapping[int, m.Quota | None]:
        """A quota for each site that can still train, or None for each where the run has no set length."""
        members, total, shares = self._hub.members, self._hub.config.stop.batches, self.shares()
        sites = sorted(members.live - members.those(Status.DONE))
        if not (total and sites):
            return dict.fromkeys(sites)
        self.current, self.speeds = dict(enumerate(deal(total, shares), 1)), {}
        if not self._redeals and all(members.site_batches[site] <= self.current[site] for site in sites):
            return {site: m.Quota(self.current[site]) for site in sites}
        return self._give(self._rest_by({site: shares[site - 1] for site in sites}))

    def follow_speeds(self, batch_seconds: Mapping[int, float], are_unlike: bool) -> None:
        """Fast scripts take batches over from slow ones. Unlike data keeps its shares, or the model would lean."""
        hub, config, members = self._hub, self._hub.config, self._hub.members
        sites = sorted(members.live - members.those(Status.DONE))
        is_free = config.is_for_a_script and config.data.rates == "auto" and not self._total_steps
        is_known = sites and all(site in self.current and site in batch_seconds for site in sites)
        if not (is_free and is_known and hub.phase.now is RunPhase.TRAINING) or (are_unlike and not self.speeds):
            return
        speeds = {site: 1.0 if are_unlike else 1 / batch_seconds[site] for site in sites}
        wanted, left = self._rest_by(speeds), {site: self.current[site] - members.site_batches[site] for site in sites}
        least = _NOTICE_SHARE * (config.stop.batches or 0) / len(sites)
        is_in_time = all(min(wanted[s], left[s]) > max(least, _NOTICE_SECONDS / batch_seconds[s]) for s in sites)
        only_adds = self.speeds and all(wanted[site] >= left[site] for site in sites)  # A loop has ended early.
        is_worth_it = any(abs(wanted[site] - left[site]) > _WORTH_DEALING * left[site] for site in sites)
        if is_worth_it and (is_in_time or only_adds):
            self.speeds = speeds
            hub.mail.post([Send(site, quota) for site, quota in self._give(wanted).items()])

    def _rest_by(self, weights: Mapping[int, float]) -> dict[int, int]:
        rest, whole = max(0, (self._hub.config.stop.batches or 0) - self._hub.members.batches), sum(weights.values())
        return dict(zip(weights, deal(rest, [weight / whole for weight in weights.values()]), strict=True))

    def _give(self, further: Mapping[int, int]) -> dict[int, m.Quota]:
        members = self._hub.members
        self.current = {site: members.site_batches[site] + batches for site, batches in further.items()}
        progress = members.batches / (self._hub.config.stop.batches or 1)
        return {site: m.Quota(self.current[site], members.site_batches[site], progress) for site in further}

    def deal_anew(self) -> None:
        hub = self._hub
        if self._follows_churn and hub.phase.now is RunPhase.TRAINING:
            hub.mail.post([Send(site, quota) for site, quota in self.dealt().items() if quota])

    def is_over(self) -> bool:
        return self._hub.members.all_done and not self.awaited()

    def awaited(self) -> set[int]:
        """The sites that have gone with batches that nobody else will train, and that may yet come back."""
        hub, members, total = self._hub, self._hub.members, self._hub.config.stop.batches
        if not self._follows_churn or hub.phase.now is not RunPhase.TRAINING:
            return set()
        if total and members.batches >= total:
            return set()
        # A site that was cut off is waited for only if the others stopped because their quotas were met.
        quotas_are_met = all(members.site_batches[s] >= self.current.get(s, float("inf")) for s in members.live)
        return {site for site, has_said_so in members.returning.items() if has_said_so or quotas_are_met}

    def has_waited_in_vain(self) -> bool:
        if not (self._hub.members.all_done and self.awaited()) or self._hub.members.those(Status.JOINING):
            self._waiting_since = None
            return False
        self._waiting_since = self._waiting_since or time.monotonic()
        return time.monotonic() - self._waiting_since > self._hub.config.site_timeout


class Pace:
    """It keeps the sites in step, so that they finish together and the model forgets none.

    A site's progress is measured by how long it still has to go: its remaining batches, over its share of all batches.
    A site that is ahead of the slowest by more than the slack waits. The slowest never does, so no run can lock up.

    Scripts that do not say how long they are most likely run the same loop. So they are kept at the same batch, where
    their data is unlike.
    """

    def __init__(self, hub: Hub, quotas: Quotas, max_lag: int) -> None:
        self._hub, self._quotas, self._max_lag = hub, quotas, max_lag
        config = hub.config
        # The other timings and protocols deal the batches out themselves, and a quorum means not to wait.
        can_wait = config.timing == "free" and config.definition.can_be_paced and config.sync.quorum == 1
        self._is_on = can_wait and hub.loops.need_pacing and config.sites_may_differ
        self._limits: dict[int, int] = {}
        self._seen: object = None

    def update(self, batch_seconds: Callable[[], Mapping[int, float]], are_unlike: bool) -> None:
        members, training = self._hub.members, self._hub.members.those(Status.TRAINING)
        if not self._is_on or self._seen == (members.batches, training, self._quotas.plans()):
            return
        self._quotas.follow_speeds(batch_seconds(), are_unlike)
        plans, sends = self._quotas.plans(), []
        self._seen = members.batches, set(training), dict(plans)
        self._limits = {site: limit for site, limit in self._limits.items() if site in members.live}
        are_planned = training <= plans.keys()
        wanted = self._by_their_plans(training, plans) if are_planned else self._in_step(training, are_unlike)
        for site, (limit, slack) in sorted(wanted.items()):
            before = self._limits.get(site, 0)
            is_stuck = members.site_batches[site] + slack / 2 >= before
            if limit != before and (is_stuck or not limit or abs(limit - before) >= _LEAST_CHANGE * slack):
                self._limits[site] = limit
                sends.append(Send(site, m.Limit(limit)))
        self._hub.mail.post(sends)

    def _by_their_plans(self, training: set[int], plans: Mapping[int, int]) -> dict[int, tuple[int, float]]:
        """Each site's limit, or zero for none, and its slack."""
        batches, wanted = self._hub.members.site_batches, {}
        shares = dict(enumerate(self._quotas.shares(), 1)) | dict(self._quotas.speeds)
        longest = max(((plans[site] - batches[site]) / shares[site] for site in training), default=0.0)
        for site in training:
            slack = max(_SLACK * plans[site], self._max_lag, 2)
            limit = math.ceil(plans[site] - longest * shares[site] + slack)
            wanted[site] = 0 if limit >= plans[site] else limit, slack
        return wanted

    def _in_step(self, training: set[int], are_unlike: bool) -> dict[int, tuple[int, float]]:
        slowest = min(self._hub.members.site_batches[site] for site in training)
        slack = max(_SLACK * slowest, self._max_lag, 2)
        # A site that dials in may come late, and the others must not stand still until it has caught up.
        is_wanted = are_unlike and not self._hub.about["served"]
        return dict.fromkeys(training, (math.ceil(slowest + slack) if is_wanted else 0, slack))
