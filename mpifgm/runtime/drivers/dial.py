"""Driving the two ends of a run whose sites dial in."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

from torch import distributed

from mpifgm.config import RunConfig, Table
from mpifgm.data.config import FILES
from mpifgm.errors import FINISHED, INTERRUPTED, Refusal, RunError
from mpifgm.escaping import printable
from mpifgm.messages import COORDINATOR
from mpifgm.records.live import say
from mpifgm.runtime import messages as m
from mpifgm.runtime import placement
from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.coordinator.roster import InvitedRoster
from mpifgm.runtime.coordinator.run import Coordinator
from mpifgm.runtime.drivers import launch
from mpifgm.runtime.drivers.rank import Rank, run_follower
from mpifgm.runtime.node import Ended, Work
from mpifgm.runtime.site import consent
from mpifgm.runtime.site.dialling import DiallingNode
from mpifgm.runtime.site.disclosure import in_words
from mpifgm.runtime.site.group.collectives import RankInfo, SiteGroup, init_group, open_store, start_alone
from mpifgm.runtime.site.group.meetings import FollowerLink
from mpifgm.runtime.site.node import SiteNode
from mpifgm.runtime.site.worker import ledger_of, offer_of, open_source, work
from mpifgm.transport.invitations import MOST_SITES, Invitation, Invitations

_DRY_RUN_SECONDS = 3.0
Gone = Callable[[], str | None]  # Whoever has started the sites tells by it if one's process has ended badly.


class DialledRank(Rank):
    """No launcher owns either end, and the transport knows when to give up."""

    def _tell_rank_0(self, node: SiteNode, error: BaseException, ended: Ended, grace: float) -> int:
        """The site's user sees only this side. The cause might quote its data, so it is not sent."""
        say(ended.text)
        if node.is_in_a_job and not isinstance(error, Ended):
            node.send(COORDINATOR, m.Trouble(ended.exit_status, node.that_it_has_ended(ended)))
            with contextlib.suppress(RunError):
                self._await(m.Halt, {COORDINATOR}, grace)
        elif not isinstance(error, Ended) or ended.exit_status == INTERRUPTED:
            node.send(COORDINATOR, m.Leaving(f"has ended with status {ended.exit_status}"))
        return ended.exit_status

    def _outlast_the_sites(self, ended: Ended, grace: float) -> None: ...
    def _never_outlive_the_job(self) -> None: ...
    def _finalize(self, exit_status: int) -> None: ...


def serve(
    config: RunConfig | None, overrides: Table, out: Path, address: str, sites: int | None, gone: Gone | None = None
) -> int:
    from mpifgm.transport.grpc.server import Server

    invitations = Invitations(out)
    wanted = sites or sum(bool(invitee.token_digest) for invitee in invitations.all().values())
    if not 0 < wanted <= MOST_SITES:
        raise Refusal(
            f"A run needs 1 to {MOST_SITES} sites. Give --sites, or run: mpifgm invite {out} NAME --address …"
        )
    server = Server(invitations, address)
    roster = InvitedRoster(hub := Hub(server), server, wanted, None if config else overrides)
    if gone:
        roster.gone = gone
    else:
        say(f"listening on {address}; training starts when {wanted} sites are there")
    return DialledRank(hub, server).run(Coordinator(roster, config, out).run())


def connect(invitation: Invitation, own: Mapping[str, Any], out: Path) -> int:
    site_group, link = form_site_group(invitation.site, own.get("device", "auto"))
    if link:
        return run_follower(link, out)
    rank, node = dial(invitation, site_group)

    def steps() -> Work[int]:
        place = yield from node.arrive()
        return (yield from work(node, consent.for_a_worker(place.served_config, own, node.rank, node.sites), out))

    return rank.run(steps())


def dry_run(invitation: Invitation, own: Mapping[str, Any], out: Path | None) -> int:
    """Prints what the site would tell. It dials only to read the coordinator's config, which decides that."""
    from mpifgm.transport.grpc.client import Client

    client = Client(invitation, say)
    node, deadline = DiallingNode(client, invitation.run), time.monotonic() + _DRY_RUN_SECONDS
    node.send(COORDINATOR, m.Arrival("", (0,)))
    while not node.orders and time.monotonic() < deadline:
        client.wait(0.1)
        node.take_in()
    node.send(COORDINATOR, m.Leaving("has made a dry run, and may connect later"))
    client.close()
    if node.orders and isinstance(place := node.orders[0], m.Placement):
        config, sites = consent.for_a_worker(place.served_config, own, node.rank, place.sites), place.sites
    else:
        say("the coordinator does not answer, so this goes by your own keys, and by defaults for the rest")
        config, sites = consent.without_a_coordinator(own), node.rank
    epsilon = (ledger_of(node, config, out).limits if out else config.privacy).epsilon
    node.gate.epsilon = epsilon
    offer = node.gate(offer_of(open_source(config, node.rank, sites, config.data.name in FILES), bool(epsilon)))
    print(printable("\n".join(in_words(cast(m.Offer, offer).summary, epsilon))))
    return FINISHED


def dial(invitation: Invitation, site_group: SiteGroup | None) -> tuple[Rank, DiallingNode]:
    from mpifgm.transport.grpc.client import Client

    client = Client(invitation, say)
    node = DiallingNode(client, invitation.run, site_group)
    client.patience = lambda: 2 * node.config.site_timeout
    return DialledRank(node, client), node


def form_site_group(site: int, device: str, even_alone: bool = False) -> tuple[SiteGroup | None, FollowerLink | None]:
    """All that one launcher started are one site."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_PORT" in os.environ:
        site_group = _under_torchrun(site, device)
        return site_group, FollowerLink(site_group, lambda: None) if site_group.rank else None
    if launch.launched_ranks() > 1:
        comm = launch.start_mpi()
        from mpifgm.runtime.drivers.grouping import group_one_site
        from mpifgm.transport.mpi import finalize

        site_group = group_one_site(comm, site, device)
        return site_group, FollowerLink(site_group, finalize) if site_group.rank else None
    return SiteGroup(start_alone(site, placement.choose_device(device, 0))) if even_alone else None, None


def _under_torchrun(site: int, device: str) -> SiteGroup:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    local_rank, local_ranks = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    threads = max(1, len(placement.arrival().cores) // local_ranks)
    info = RankInfo(site, site, rank, ranks, rank, ranks, site, local_rank, local_ranks, local_rank, threads)
    chosen = placement.choose_device(device, local_rank)
    if not distributed.is_initialized():
        has_an_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if rank or has_an_agent or os.environ.get("MASTER_ADDR") != "127.0.0.1":
            store = next(distributed.rendezvous("env://"))[0]
        else:
            store = open_store(info, int(os.environ["MASTER_PORT"]))[0]
        store = distributed.PrefixStore("default_pg", store)
        init_group(info, chosen, store)
    return SiteGroup(info.dialling(site))
