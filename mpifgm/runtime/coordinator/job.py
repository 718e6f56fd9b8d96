"""The sites of `mpifgm launch`, whose scripts take themselves for the ranks of one job.

Rank 0 does two things for them. It relays their own collectives: once every site has given its part, each is sent the
others'. And it *settles* the model for a script that is about to read it. That waits until every site has trained as
many batches as the reader, or is held up in a collective, and then ends a round as the last one of a run would end.
"""

from mpifgm.errors import FAILED, FINISHED, ProtocolError, Refusal
from mpifgm.messages import Send
from mpifgm.protocols.base import CoordinatorMachine
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.roster import Roster
from mpifgm.runtime.node import Ended

_NO_TRAINING = "the script has ended, and it trained no model through DistributedDataParallel"


class Job:
    def __init__(self, roster: Roster) -> None:
        self._roster, self._hub = roster, roster.hub
        self.given: dict[int, m.Given] = {}
        self._readers: dict[int, int] = {}
        self._being_served: list[int] = []
        self._settled = -1  # The last such round held every site's batches up to this one.

    def relay(self, site: int, given: m.Given, has_joined: bool) -> None:
        hub = self._hub
        if site not in hub.job and (hub.job or has_joined or given.operation != m.START):
            raise Refusal("This run has begun, or is for scripts that call join. Start every site in the same way.")
        self.given[site] = given
        if len(self.given) < self._roster.wanted:
            return
        if not hub.job:
            hub.job = set(self.given)
            self._roster.trust_the_sites()
        parts, self.given = dict(sorted(self.given.items())), {}
        if other := next((other for other in parts if parts[other].operation != given.operation), None):
            raise Ended(
                FAILED,
                f"the script is at {given.operation[:40]} at site {site}, and at {parts[other].operation[:40]} at site "
                f"{other}. Every rank must call the same collectives in the same order, as under torchrun.",
            )
        if given.operation == m.END and not has_joined:
            raise Ended(FINISHED, _NO_TRAINING)
        for receiver in parts:
            hub.send(receiver, m.Gathered({other: each.parts for other, each in parts.items() if other != receiver}))

    def awaited(self) -> set[int]:
        return self._hub.job - self.given.keys() if self.given else set()

    def read(self, site: int, batches: int) -> None:
        if site not in self._hub.job:
            raise ProtocolError("it reads the model as a launched script, and is none")
        self._readers[site] = batches
        self._hub.members.count_batches(site, batches)
        self._hub.mail.post([Send(other, m.Awaited(batches)) for other in sorted(self._behind(batches))])

    def settle(self, machine: CoordinatorMachine) -> None:
        """Call this whenever something has come."""
        hub = self._hub
        if machine.is_flushing:
            return
        served, self._being_served = self._being_served, []
        for site, batches in sorted(self._readers.items()):
            if batches <= self._settled:
                served.append(site)
            elif not self._behind(batches):
                self._being_served.append(site)
        hub.mail.post([Send(site, m.Settled()) for site in served])
        ready = [self._readers.pop(site) for site in self._being_served]
        self._readers = {site: batches for site, batches in self._readers.items() if site not in served}
        if ready:
            self._settled = max(ready)
            hub.mail.post(machine.flush())

    def _behind(self, batches: int) -> set[int]:
        members = self._hub.members
        return {site for site in members.live - self.given.keys() if members.site_batches[site] < batches}
