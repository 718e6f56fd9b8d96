"""What rank 0 says about single sites: who gained, who finished early, and whose updates were held back."""

from collections.abc import Mapping

from mpifgm.records.gains import gain_of
from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.coordinator.membership import Status
from mpifgm.runtime.node import say

_MOST_LINES = 20
_LATE_BATCHES, _LATE_SHARE = 32, 0.25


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


class EarlyFinishers:
    """A model forgets what it is no longer shown, so a site that stops long before the others is named."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._finished_at: dict[int, int] = {}
        self._named: set[int] = set()

    def look(self) -> None:
        config, members = self._hub.config, self._hub.members
        if config.model.sums_exactly or not (config.is_for_a_script or config.data.may_differ_by_site):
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
