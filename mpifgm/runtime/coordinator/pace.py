"""Keeping the sites in step, so that they finish together and none is forgotten by a long run without it.

A site's progress is measured by how long it still has to go: its remaining batches, over its share of all batches.
A site that is ahead of the slowest by more than the slack waits. The slowest is never limited, so no run can lock up.
"""

import math

from mpifgm.messages import Send
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.coordinator.membership import Status
from mpifgm.runtime.coordinator.quotas import Quotas

_SLACK = 0.08  # This is a share of the site's run. Sites report their progress about every 2% of it.
_LEAST_CHANGE = 0.01


class Pace:
    def __init__(self, hub: Hub, quotas: Quotas, max_lag: int) -> None:
        self._hub, self._quotas, self._max_lag = hub, quotas, max_lag
        config = hub.config
        # The other timings and protocols deal the batches out themselves, and a quorum means not to wait.
        self._is_on = (
            config.timing == "free"
            and config.definition.can_be_paced
            and config.sync.quorum == 1
            and config.data.rates != "uniform"
            and (config.is_for_a_script or config.data.may_differ_by_site)
        )
        self._limits: dict[int, int] = {}
        self._seen: object = None

    def look(self) -> None:
        members, plans = self._hub.members, self._quotas.plans()
        training = members.those(Status.TRAINING)
        if not self._is_on or self._seen == (members.batches, training, plans):
            return
        if not training <= plans.keys():  # A site has come whose length is not known, so none can be held to it.
            self._hub.mail.post([Send(site, m.Limit(0)) for site in sorted(members.live) if self._limits.get(site)])
            self._limits = {}
            return
        self._seen, shares = (members.batches, set(training), dict(plans)), self._quotas.shares()
        to_go = {site: (plans[site] - members.site_batches[site]) / shares[site - 1] for site in training}
        longest, sends = max(to_go.values(), default=0.0), []
        self._limits = {site: limit for site, limit in self._limits.items() if site in members.live}
        for site in sorted(training):
            slack = max(_SLACK * plans[site], self._max_lag, 2)
            limit = math.ceil(plans[site] - longest * shares[site - 1] + slack)
            limit = 0 if limit >= plans[site] else limit
            before = self._limits.get(site, -1)
            is_stuck = members.site_batches[site] + slack / 2 >= before
            if limit != before and (is_stuck or not limit or abs(limit - before) >= _LEAST_CHANGE * plans[site]):
                self._limits[site] = limit
                sends.append(Send(site, m.Limit(limit)))
        self._hub.mail.post(sends)
