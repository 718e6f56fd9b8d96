"""The sites of `mpifgm launch`, whose scripts take themselves for the ranks of one job.

Rank 0 does two things for them. It relays their own collectives: once every site has given its part, each is sent the
others'. And it *settles* the model for a script that is about to read it. That waits until every site has trained as
many batches since the last collective as the reader has, or is held up in the next. A round then ends as the last one
of a run would.
"""

from mpifgm.errors import FAILED, FINISHED, ProtocolError, Refusal
from mpifgm.messages import Send
from mpifgm.protocols.base import CoordinatorMachine
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.membership import Status
from mpifgm.runtime.coordinator.roster import Roster
from mpifgm.runtime.node import Ended

_NO_TRAINING = "the script has ended, and it trained no model through DistributedDataParallel"


class Job:
    def __init__(self, roster: Roster) -> None:
        self._roster, self._hub = roster, roster.hub
        self.given: dict[int, m.Given] = {}
        self._readers: dict[int, int] = {}
        self._being_served: list[int] = []
        self._met_at: dict[int, int] = {}  # These are each site's batches at the last collective,
        self._settled_at: dict[int, int] = {}  # and when the model was last settled.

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
        self._met_at = {site: each.batches for site, each in parts.items()} if has_joined else {}
        for receiver in parts:
            hub.send(receiver, m.Gathered({other: each.parts for other, each in parts.items() if other != receiver}))

    def awaited(self) -> set[int]:
        return self._hub.job - self.given.keys() if self.given else set()

    def read(self, site: int, batches: int) -> None:
        if site not in self._hub.job:
            raise ProtocolError("it reads the model as a launched script, and is none")
        self._readers[site] = batches
        self._hub.members.count_batches(site, batches)
        self._hub.mail.post([Send(other, m.Awaited(due)) for other, due in self._behind(site).items()])

    def settle(self, machine: CoordinatorMachine) -> None:
        """Call this whenever something has come."""
        if machine.is_flushing:
            return
        served, ready = self._being_served, [site for site in sorted(self._readers) if not self._behind(site)]
        self._readers = {site: batches for site, batches in self._readers.items() if site not in ready}
        is_stale = bool(ready) and self._batches() != self._settled_at
        served, self._being_served = (served, ready) if is_stale else (served + ready, [])
        self._hub.mail.post([Send(site, m.Settled()) for site in served])
        if is_stale:
            self._settled_at = self._batches()
            self._hub.mail.post(machine.flush())

    def _batches(self) -> dict[int, int]:
        counted = self._hub.members.site_batches
        given = self._met_at | {site: each.batches for site, each in self.given.items()}
        return {site: max(counted[site], given.get(site, 0)) for site in sorted(self._hub.job)}

    def _behind(self, reader: int) -> dict[int, int]:
        """The sites that the reader must wait for, and the batch that each must reach."""
        since = self._readers[reader] - self._met_at.get(reader, 0)
        at_rest, batches = self.given.keys() | self._hub.members.those(Status.DONE), self._batches()
        due = {site: self._met_at.get(site, 0) + since for site in batches if site not in at_rest}
        return {site: count for site, count in due.items() if batches[site] < count}
