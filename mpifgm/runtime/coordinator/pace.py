"""Keeping the sites in step, so that they finish together and none is forgotten by a long run without it.

A site's progress is measured by how long it still has to go: its remaining batches, over its share of all batches.
A site that is ahead of the slowest by more than the slack waits. The slowest is never limited, so no run can lock up.

Scripts that do not say how long they are most likely run the same loop. So they are kept at the same batch, where
their data is unlike.
"""

import math
from collections.abc import Callable, Mapping

from mpifgm.messages import Send
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.coordinator.membership import Status
from mpifgm.runtime.coordinator.quotas import Quotas

_SLACK = 0.08  # This is a share of the site's run. Sites report their progress about every 2% of it.
_LEAST_CHANGE = 0.125  # This is a share of the slack.


class Pace:
    def __init__(self, hub: Hub, quotas: Quotas, max_lag: int) -> None:
        self._hub, self._quotas, self._max_lag = hub, quotas, max_lag
        config = hub.config
        # The other timings and protocols deal the batches out themselves, and a quorum means not to wait.
        self._is_on = (
            config.timing == "free"
            and not hub.job
            and config.definition.can_be_paced
            and config.sync.quorum == 1
            and (config.is_for_a_script or config.data.may_differ_by_site)
        )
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
