"""Driving the two ends of a run whose sites dial in."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import distributed

from mpifgm.config import RunConfig
from mpifgm.errors import Refusal
from mpifgm.runtime import placement
from mpifgm.runtime.coordinator.serving import opening
from mpifgm.runtime.coordinator.serving.hub import OpenHub
from mpifgm.runtime.drivers import launch
from mpifgm.runtime.drivers.rank import Rank, run_member
from mpifgm.runtime.node import Steps, say
from mpifgm.runtime.site.crew.group import Crew, Post, backend_for, start_alone
from mpifgm.runtime.site.crew.member import Exit
from mpifgm.runtime.site.visiting import consent
from mpifgm.runtime.site.visiting.node import Visitor
from mpifgm.runtime.site.worker import work
from mpifgm.transport.invitations import MOST_SITES, Invitation, Invitations


def serve(config: RunConfig | None, overrides: Mapping[str, Any], out: Path, address: str, sites: int | None) -> int:
    from mpifgm.transport.grpc.server import Server

    invitations = Invitations(out)
    wanted = sites or sum(bool(guest.token_digest) for guest in invitations.all().values())
    if not 0 < wanted <= MOST_SITES:
        raise Refusal(
            f"A run needs 1 to {MOST_SITES} sites. Give --sites, or run: mpifgm invite {out} NAME --address …"
        )
    server = Server(invitations, address)
    hub = OpenHub(server, invitations, wanted)
    say(f"listening on {address}; training starts when {wanted} sites are there")
    return Rank(hub, server).run(opening.serve(hub, config, overrides, out, wanted))


def connect(invitation: Invitation, own: Mapping[str, Any], out: Path) -> int:
    team = gather_crew(invitation.site, own.get("device", "auto"))
    if team and team.exit:
        return run_member(team.crew, out, team.exit)
    rank, node = dial(invitation, team.crew if team else None)

    def steps() -> Steps[int]:
        place = yield from node.arrive()
        return (yield from work(node, consent.for_a_worker(place.brief, own, node.rank, node.sites), out))

    return rank.run(steps())


def dial(invitation: Invitation, crew: Crew | None) -> tuple[Rank, Visitor]:
    from mpifgm.transport.grpc.client import Client

    client = Client(invitation, say)
    node = Visitor(client, invitation.run, crew)
    client.patience = lambda: 2 * node.config.site_timeout
    return Rank(node, client), node


@dataclass
class Team:
    crew: Crew
    exit: Exit | None  # none at the speaker


def gather_crew(site: int, device: str, even_alone: bool = False) -> Team | None:
    """All that one launcher started are one site."""
    launched = launch.launched_size()
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_PORT" in os.environ:
        crew = _under_torchrun(site, device)
        return Team(crew, Exit(crew, lambda: None) if crew.rank else None)
    if launched and launched[1] > 1:
        comm = launch.start_mpi()
        from mpifgm.runtime.drivers.muster import muster_one_site
        from mpifgm.transport.mpi import finalize

        crew = muster_one_site(comm, site, device)
        return Team(crew, Exit(crew, finalize) if crew.rank else None)
    return Team(Crew(start_alone(site, placement.choose_device(device, 0))), None) if even_alone else None


def _under_torchrun(site: int, device: str) -> Crew:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    local_rank, local_ranks = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    threads = max(1, len(placement.arrival().cores) // local_ranks)
    post = Post(site, site, rank, ranks, rank, ranks, site, local_rank, local_ranks, local_rank, threads)
    chosen = placement.choose_device(device, local_rank)
    if not distributed.is_initialized():
        distributed.init_process_group(backend_for(post, chosen))
    return Crew(post.dialling(site))
