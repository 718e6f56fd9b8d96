"""A simulator whose sites dial in, die, leave and return. The coordinator and the sites run their real code."""

from pathlib import Path

from support import at_each_turn, configure

from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.coordinator.roster import InvitedRoster
from mpifgm.runtime.coordinator.run import Coordinator
from mpifgm.runtime.drivers.simulator import Conditions, Simulator
from mpifgm.runtime.site.dialling import DiallingNode
from mpifgm.runtime.site.worker import work
from mpifgm.transport.base import MemoryTransport


class Listener:
    def __init__(self, churn):
        self.churn, self.hung_up = churn, set()

    def names(self):
        return {site: f"site-{site}" for site in range(1, len(self.churn.sites) + 1)}

    def limit_frames(self, size):
        pass

    def hang_up(self, site):
        self.hung_up.add(site)

    def trouble(self, site, patience):
        return None


class Churn(Simulator):
    """`events` lists (batches of the run, what, site), where what is "start", "kill" or "signal"."""

    def __init__(self, out, words, sites, events=(), conditions=None, first=None):
        self.config, self.out, self.events = configure(words), Path(out), sorted(events)
        super().__init__(self.config, self.out, sites, conditions or Conditions(lambda site: 1.0))
        self.hub = Hub(self._ends[0], simulated=True)
        self.listener, first = Listener(self), first or range(1, sites + 1)
        roster = InvitedRoster(self.hub, self.listener, len(first), None)
        self.running = {0: Coordinator(roster, self.config, self.out).run()}
        for site in first:
            self.start(site)
        at_each_turn(self, self._let_things_happen)

    def start(self, site):
        self._drop_frames(site)
        self._ends[site] = MemoryTransport(site, len(self._ends), self._post)
        self.sites[site - 1] = node = DiallingNode(self._ends[site], "a run")
        node.simulated = True
        self.listener.hung_up.discard(site)
        self._ends[0].inbox.append((site, bytearray()))
        self.running[site] = work(node, self.config, self.out / f"site-{site}")
        self._wake(site, self.now)

    def kill(self, site):
        if site in self.running:
            self.running.pop(site).close()
            self.sites[site - 1].close("failed", "killed")
            self._drop_frames(site)
            self.hub.drop(site, "is disconnected")

    def signal(self, site):
        self.sites[site - 1].request_end("SIGUSR1", interrupt=True)
        self._wake(site, self.now)

    def _let_things_happen(self):
        while self.events and self.hub.log and self._is_due(*self.events[0]):
            _, what, site = self.events.pop(0)
            getattr(self, what)(site)

    def _is_due(self, batches, what, site):
        if what == "start" and (site in self.running or site in self.hub.present):
            return False
        return self.hub.members.batches >= batches or self.hub.members.all_done

    def _drop_frames(self, site):
        kept = [event for event in self._events if not (event[3] and site in (event[2], event[3][0]))]
        self._events[:] = sorted(kept)
        for arrival in [arrival for arrival in self._ends[0].inbox if arrival[0] == site]:
            self._ends[0].inbox.remove(arrival)
