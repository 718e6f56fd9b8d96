"""Who may be in a run, and the roster of a launch whose ranks are all there from the start. See also `invited.py`."""

import contextlib
import time
import tomllib
from collections.abc import Collection, Mapping

from mpifgm import config as configs
from mpifgm.compression import workers
from mpifgm.compression.segments import Layout, Segment
from mpifgm.config import RunConfig
from mpifgm.errors import FAILED, RankFailed
from mpifgm.messages import Message
from mpifgm.runtime import messages as m
from mpifgm.runtime import placement
from mpifgm.runtime.coordinator.hub import Hub, Lost, Status
from mpifgm.runtime.coordinator.stalls import sites_named
from mpifgm.runtime.node import Work, fingerprint, say


class SiteLost(RankFailed):
    """The run cannot go on without the site that the text names."""


class Roster:
    """The ranks of one launcher, or of the simulator. They are trusted, so a fault in one is the run's."""

    is_served = False

    def __init__(self, hub: Hub) -> None:
        self.hub, self.wanted, self._sites = hub, hub.sites, range(1, hub.sites + 1)
        self._places: dict[int, tuple[int, int]] = {}
        self._default_out = time.strftime("runs/%Y%m%d-%H%M%S")

        for site in self._sites:
            hub.members.set_status(site, Status.JOINING)

    def gather(self, present: Collection[int], act: str, one_will_do: bool = False) -> Work[None]:
        """Waits until enough sites are `present` to go on."""

        def doing() -> str:
            return f"the start waits for {sites_named(set(self._sites) - set(present))} to {act}"

        yield from self.hub.wait(lambda: len(present) == len(self._sites), doing)

    def place(self, site: int, arrivals: Mapping[int, m.Arrival]) -> m.Placement | None:
        """None until enough is known."""
        hub = self.hub
        if len(arrivals) < len(self._sites):
            return None
        if not self._places:
            self._places = placement.share_hosts({0: placement.arrival()} | dict(sorted(arrivals.items())))
            hub.about["threads"] = placement.use_threads(hub.config.threads, self._places[0][1])
            workers.use(hub.about["threads"])
        return m.Placement(*self._places[site], hub.config.data.drift_at, self._default_out, hub.sites, "")

    def scripts_config(self, ready: m.Ready) -> RunConfig:
        return configs.validate(tomllib.loads(str(ready.config)))

    def has_our_config(self, ready: m.Ready) -> bool:
        return ready.fingerprint == fingerprint(self.hub.config)

    def checked(self, message: Message) -> Message:
        return message

    def blame(self, site: int, faults: type[Exception]) -> contextlib.AbstractContextManager[None]:
        """Surrounds the handling of a site's message. `faults` are the errors that may be the site's doing."""
        return contextlib.nullcontext()

    def let_go(self, lost: Lost, has_begun: bool) -> None:
        """Raises `SiteLost` if the run cannot go on without the site."""
        hub, site = self.hub, lost.site
        if not (has_begun and hub.config.fault_tolerance and hub.live):
            # It may still be alive, and must hear that the run has halted.
            hub.members.set_status(site, Status.JOINING)
            raise SiteLost(f"site {site} {lost.why}. Run the same command again to resume.")
        say(f"site {site} {lost.why}; going on without it, and without what it learnt since its last round")
        hub.send(site, m.Halt(FAILED, "rank 0 gave up waiting for this site"))
        hub.wire.transport.lost.add(site)

    def watch(self) -> Collection[int]:
        """Drops the sites that the transport has given up on. Returns those that must not be silent."""
        return self.hub.present

    def expect(self, sites: Collection[int]) -> None:
        """These sites were in the run that is being resumed."""

    def trust_the_sites(self) -> None:
        """They are one job, whose script may exchange anything."""

    def learn_model(self, layout: Layout, sent: Mapping[int, Segment]) -> None:
        """`sent` is what a site's drift may hold."""
