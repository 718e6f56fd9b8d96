"""Dividing a launch into sites, and into runs. Only rank 0 and each site's leader use MPI afterwards."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from mpi4py import MPI

from mpifgm import serial
from mpifgm.errors import FAILED, Refusal
from mpifgm.messages import COORDINATOR
from mpifgm.records.live import say
from mpifgm.runtime import placement
from mpifgm.runtime.messages import Arrival
from mpifgm.runtime.site.group.collectives import RankInfo, SiteGroup, open_store, start_default_group
from mpifgm.transport.mpi import MpiTransport


@dataclass
class Grouped:
    leaders: MPI.Intracomm  # with rank 0; null at the other ranks
    site_group: SiteGroup | None  # none at rank 0
    device: torch.device
    bytes: int  # that rank 0 exchanged


def check_division(ranks: int, ranks_per_site: int | str) -> None:
    if isinstance(ranks_per_site, int) and (ranks - 1) % ranks_per_site:
        fitting = max(1, (ranks - 1) // ranks_per_site) * ranks_per_site + 1
        raise Refusal(
            f"{ranks} ranks do not make rank 0 and sites of {ranks_per_site}. "
            f"Start {fitting} or {fitting + ranks_per_site}, or change ranks_per_site."
        )


class Values(MpiTransport):
    """Plain values between ranks, for what they agree before a run."""

    def __init__(self, comm: MPI.Intracomm | None = None) -> None:
        super().__init__(comm)
        self.bytes, self._heard = 0, defaultdict[int, deque[Any]](deque)

    def tell(self, to: int, value: object) -> None:
        self.send(to, frame := serial.dumps(value))
        self.bytes += len(frame)

    def hear(self, sender: int) -> Any:
        while not self._heard[sender]:
            self.wait(1)
            if arrival := self.receive():
                self._heard[arrival[0]].append(serial.loads(arrival[1]))
                self.bytes += len(arrival[1])
        return self._heard[sender].popleft()

    def gather_arrivals(self) -> dict[int, Arrival]:
        """The first rank gets every rank's, and the others get none."""
        if self.rank:
            self.tell(0, placement.arrival())
            return {}
        return {rank: Arrival(*self.hear(rank)) if rank else placement.arrival() for rank in range(self.size)}


def group_ranks(comm: MPI.Intracomm, ranks_per_site: int | str, device: str) -> Grouped:
    values = Values(comm)
    if arrivals := values.gather_arrivals():
        sites = _divide(arrivals, ranks_per_site)
        leaders = [COORDINATOR, *(site[0] for site in sites)]
        for rank, info in describe_ranks(sites, arrivals).items():
            values.tell(rank, (info, sites[info.site - 1], leaders * (not info.rank)))
        values.close()
        return Grouped(_among(comm, leaders), None, torch.device("cpu"), values.bytes)
    fields, ranks, leaders = values.hear(COORDINATOR)
    site_group, chosen = _form_site_group(values, RankInfo(*fields), ranks, device)
    return Grouped(_among(comm, list(leaders)) if leaders else MPI.Intracomm(), site_group, chosen, 0)


def group_one_site(comm: MPI.Intracomm, site: int, device: str) -> SiteGroup:
    """For a site that dials in, which has no coordinator among its ranks."""
    values = Values(comm)
    if arrivals := {rank + 1: arrival for rank, arrival in values.gather_arrivals().items()}:
        info, *others = describe_ranks([list(arrivals)], arrivals).values()
        for other in others:
            values.tell(other.rank, other)
    else:
        info = RankInfo(*values.hear(0))
    return _form_site_group(values, info.dialling(site), range(values.size), device)[0]


def describe_ranks(sites: list[list[int]], arrivals: dict[int, Arrival]) -> dict[int, RankInfo]:
    places, found = placement.share_hosts(arrivals), dict[int, RankInfo]()
    for number, ranks in enumerate(sites, 1):
        on_host, seen = Counter(arrivals[rank].host for rank in ranks), Counter[str]()
        for member, rank in enumerate(ranks):
            host, among_all = arrivals[rank].host, (len(found), sum(map(len, sites)))
            on_its_host = seen[host], on_host[host], *places[rank]
            found[rank] = RankInfo(number, len(sites), member, len(ranks), *among_all, rank, *on_its_host)
            seen[host] += 1
    return found


def _divide(arrivals: dict[int, Arrival], ranks_per_site: int | str) -> list[list[int]]:
    sites: dict[int | str, list[int]] = {}
    for rank in sorted(arrivals.keys() - {COORDINATOR}):
        key = (rank - 1) // ranks_per_site if isinstance(ranks_per_site, int) else arrivals[rank].host
        sites.setdefault(key, []).append(rank)
    return list(sites.values())


def _form_site_group(
    values: Values, info: RankInfo, ranks: Sequence[int], device: str
) -> tuple[SiteGroup, torch.device]:
    store = None
    if info.rank:
        host, port = values.hear(ranks[0])
    else:
        store, host, port = open_store(info)
        for rank in ranks[1:]:
            values.tell(rank, (host, port))
    values.close()
    placement.use_threads(None, info.threads)
    # Where the others could not be hidden, the GPU goes by the rank's number among all on its host.
    number = info.gpu if torch.cuda.device_count() > info.local_ranks else info.local_rank
    chosen = placement.choose_device("auto" if device == "cuda" else device, number)
    info = info._replace(gpu=number)
    start_default_group(info, chosen, host, port, store)
    return SiteGroup(info), chosen


def _among(comm: MPI.Intracomm, ranks: list[int]) -> MPI.Intracomm:
    return comm.Create_group(comm.Get_group().Incl(ranks))


class Series:
    """After each run, rank 0 waits to hear whether the sites' script begins another."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm, self._transport, self._ended = comm, MpiTransport(comm), False

    def another_is_wanted(self, lost: set[int]) -> bool:
        transport, wishes = self._transport, dict[int, bool]()
        while set(range(1, transport.size)) - lost - transport.lost - wishes.keys():
            transport.wait(1)
            if arrival := transport.receive():
                wishes[arrival[0]] = bool(arrival[1])
        if any(wishes.values()) and sum(wishes.values()) < transport.size - 1:
            say("only some sites began another mpifgm.join(). Every site must enter each block.")
            transport.abort(FAILED)
        return any(wishes.values())

    def ask_for_another(self) -> MPI.Intracomm:
        self._transport.send(COORDINATOR, bytearray(1))
        self._transport.flush(60)
        return self._comm

    def end(self) -> None:
        if not self._ended:
            self._ended = True
            self._transport.send(COORDINATOR, bytearray())
            self._transport.flush(60)

    def before_finalizing(self, function: Callable[[], None]) -> None:
        """For a script that calls MPI.Finalize itself, which first deletes the attributes of COMM_SELF."""
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: function()), None)
