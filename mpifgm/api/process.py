"""`init` and `coordinate`: where this process stands among those that the launcher started."""

import atexit
import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import torch

from mpifgm import config as configs
from mpifgm.errors import FINISHED, REFUSED, Refusal, RunError
from mpifgm.messages import COORDINATOR
from mpifgm.records.live import say
from mpifgm.runtime import placement, signals
from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.coordinator.roster import Roster
from mpifgm.runtime.coordinator.run import Coordinator
from mpifgm.runtime.drivers import launch
from mpifgm.runtime.drivers.launch import Launcher
from mpifgm.runtime.drivers.rank import Rank
from mpifgm.runtime.node import Ended
from mpifgm.runtime.site import consent
from mpifgm.runtime.site.group.collectives import RankInfo, SiteGroup, start_alone
from mpifgm.runtime.site.group.meetings import FollowerLink
from mpifgm.runtime.site.node import SiteNode
from mpifgm.transport.invitations import Invitation

if TYPE_CHECKING:  # importing these starts MPI
    from mpi4py.MPI import Intracomm

    from mpifgm.runtime.drivers.grouping import Grouped, Series

INVITATION_VARIABLE = "MPIFGM_INVITE"
NO_INIT = "Call mpifgm.init() before each mpifgm.join()."
# Libraries such as Hugging Face's Trainer start a distributed mode of their own when they see these.
_LAUNCHER_VARIABLES = [f"OMPI_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK")]
_LAUNCHER_VARIABLES += ["PMI_SIZE", "PMI_RANK", "PMI_PORT", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"]
_LAUNCHER_VARIABLES += ["MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"]


@dataclass(frozen=True)
class Me:
    index: int  # of this site, from 0
    count: int
    device: torch.device
    rank: int = 0  # within the site
    ranks: int = 1
    shard: int = 0  # among all processes that train
    shards: int = 1


class Connection:
    """A site's link to rank 0, for one run."""

    def __init__(self, rank: Rank, node: SiteNode) -> None:
        self.rank, self.node, self.joined = rank, node, False
        with failing(rank):
            self.placement = rank.drive(node.arrive())
        node.about["threads"] = placement.use_threads(None, self.placement.threads)


@dataclass
class Place:
    me: Me
    connection: Connection | FollowerLink | None = None  # A script that runs alone has none.
    series: "Series | None" = None  # A site's leader has one, unless the script brought its own communicator.
    site_group: SiteGroup | None = None
    served_config: str | None = None  # The coordinator sets this, where the site has dialled in.
    folders: set[Path] = field(default_factory=set)

    def __post_init__(self) -> None:
        if self.connection:
            for name in _LAUNCHER_VARIABLES:
                os.environ.pop(name, None)
            atexit.register(self._sign_off)
        if self.series:
            self.series.before_finalizing(self._sign_off)

    def take_connection(self) -> Connection | FollowerLink | None:
        """For one `join` block."""
        connection = self.connection
        if isinstance(connection, FollowerLink):
            connection.site_group.watchdog.hold()
        elif connection and connection.joined:
            if self.served_config is not None:
                raise Refusal("An invitation is for one run, so its script has one mpifgm.join(). Start the next anew.")
            if not self.series:
                raise Refusal(NO_INIT)
            if connection.rank.exit_status != FINISHED:
                raise Refusal("The last mpifgm.join() has not finished, so no other can begin. Start the script again.")
            self.connection = _connect(self.series.ask_for_another(), self.site_group)
        if isinstance(self.connection, Connection):
            self.connection.joined = True
        return self.connection

    def use_once(self, out: Path) -> None:
        """A second block would find the first one's run finished, and train nothing."""
        if out in self.folders:
            raise Refusal(f"An earlier mpifgm.join() of this script has used {out}. Give each block an out of its own.")
        self.folders.add(out)

    def _sign_off(self) -> None:
        """Rank 0 would otherwise wait for ever: for a run that the script never ended, or for its next one."""
        connection, error = self.connection, getattr(sys, "last_value", None)
        if isinstance(connection, FollowerLink) and connection.site_group.watchdog.is_held:
            cause = f": {error!r}" if error else ""
            connection.fail(RunError(f"the script ended before its site's run did{cause}"))
        if isinstance(connection, Connection):
            if connection.rank.exit_status is None:
                fault = "in the middle of the run" if connection.joined else "without calling mpifgm.join"
                connection.rank.leave(connection.rank.fail(error or RunError(f"the script ended {fault}"), show=False))
            if self.series and connection.rank.exit_status == FINISHED:
                self.series.end()


current: Place | None = None


_pretended_sites = 0


def coordinate(comm: "Intracomm | None" = None, ranks_per_site: int | str | None = None) -> int:
    """Be rank 0 for the sites that call `init(comm)`. Returns the run's exit status."""
    if ranks_per_site is None:
        return _coordinate(comm)[0]
    grouped = _group_ranks(launch.start_mpi() if comm is None else comm, ranks_per_site, "cpu")
    return _coordinate(grouped.leaders, grouped.bytes)[0]


def init(comm: "Intracomm | None" = None, device: str = "auto", ranks_per_site: int | str | None = None) -> Me:
    """Find this process's place. Rank 0 coordinates inside this call, and exits when the script's runs have ended.

    With `ranks_per_site`, a number or "host", a site's ranks become torch.distributed's default group.
    """
    return find_place(comm, device, ranks_per_site, only_own_gpu=False)


def for_a_job(ranks_per_site: int, launcher: Launcher | None) -> Place:
    """The place of a rank of `mpifgm launch`. It leaves CUDA for the script to start. Rank 0 coordinates, and exits."""
    global current
    if path := os.environ.get(INVITATION_VARIABLE):
        current = _invited(Path(path), "cpu", wants_a_group=True, may_return=False)
    else:
        current = _under_mpi(launch.start_mpi(), "cpu", ranks_per_site, several_runs=False, launcher=launcher)
    return current


def find_place(comm: "Intracomm | None", device: str, ranks_per_site: int | str | None, only_own_gpu: bool) -> Me:
    global current
    if comm is None and current and (current.series or current.site_group or current.served_config is not None):
        return current.me
    with refusing():
        if ranks_per_site is not None:
            ranks_per_site = configs.validate({"ranks_per_site": ranks_per_site}).ranks_per_site
        if path := os.environ.get(INVITATION_VARIABLE):
            current = _invited(Path(path), device, ranks_per_site is not None)
            return current.me
        if is_ours := comm is None and launch.launched_ranks() > 1:
            if ranks_per_site != "host" and (only_own_gpu or ranks_per_site):
                placement.hide_others(launch.launched_rank(), int(ranks_per_site or 1))
            comm = launch.start_mpi()
        if comm is None or comm.Get_size() == 1:
            current = _alone(device, ranks_per_site)
            return current.me
    current = _under_mpi(comm, device, ranks_per_site, several_runs=is_ours, launcher=None)
    return current.me


def pretend_sites(count: int) -> None:
    """The script will train alone, but takes itself for the first of that many sites."""
    global _pretended_sites
    _pretended_sites = count


def end(rank: Rank, error: BaseException) -> NoReturn:
    sys.exit(rank.leave(rank.fail(error)))


@contextlib.contextmanager
def failing(rank: Rank) -> Iterator[None]:
    """An error inside ends the whole run, and this process with the run's status."""
    try:
        yield
    except (Exception, Ended) as error:
        end(rank, error)


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        say(str(refusal))
        sys.exit(REFUSED)


def _invited(path: Path, device: str, wants_a_group: bool, may_return: bool = True) -> Place:
    from mpifgm.runtime.drivers import dial

    invitation = Invitation.to_dial(path)
    signals.listen((signal.SIGUSR1,))
    site_group, link = dial.form_site_group(invitation.site, device, even_alone=wants_a_group)
    connection = None
    if link:
        try:
            count, told = link.site_group.hear()
        except RuntimeError as error:
            link.fail(error)
        placement.use_threads(None, link.site_group.info.threads)
    else:
        rank, node = dial.dial(invitation, site_group)
        node.may_return = may_return
        connection = Connection(rank, node)
        count, told = connection.placement.sites, connection.placement.served_config
        with failing(rank):
            consent.read_settings(told, for_a_script=True)
        node.tell_followers(count, told)
    index = invitation.site - 1
    member, ranks, gpu = (site_group.rank, site_group.size, site_group.info.gpu) if site_group else (0, 1, 0)
    # Dealt by site first, so that shards never overlap, whatever the other sites' sizes.
    me = Me(index, count, placement.choose_device(device, gpu), member, ranks, index + count * member, count * ranks)
    return Place(me, link or connection, None, site_group, told)


def _alone(device: str, ranks_per_site: int | str | None) -> Place:
    if _pretended_sites:
        return Place(Me(0, _pretended_sites, placement.choose_device(device, 0), shards=_pretended_sites))
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise Refusal("Under torchrun each process would train alone. Use mpirun -n k+1, or set MPIFGM_INVITE.")
    say("training alone; start this script with mpirun -n k+1 to train on k sites")
    chosen = placement.choose_device(device, 0)
    if ranks_per_site is not None:
        start_alone(1, chosen)
    return Place(Me(0, 1, chosen))


def _under_mpi(
    comm: "Intracomm", device: str, ranks_per_site: int | str | None, several_runs: bool, launcher: Launcher | None
) -> Place:
    from mpifgm.runtime.drivers.grouping import Series
    from mpifgm.transport import mpi

    site_group, grouping_bytes = None, 0
    if ranks_per_site is not None:
        signals.listen((signal.SIGUSR1,))
        grouped = _group_ranks(comm, ranks_per_site, device)
        comm, site_group, grouping_bytes = grouped.leaders, grouped.site_group, grouped.bytes
        if site_group and site_group.rank:
            link = FollowerLink(site_group, mpi.finalize, status_is_reported=bool(launcher))
            return Place(_me(site_group.info, grouped.device), link, None, site_group)
    series = Series(comm) if several_runs else None
    if comm.Get_rank() == COORDINATOR:
        exit_status, lost = _coordinate(comm, grouping_bytes, launcher)
        while series and exit_status == FINISHED and series.another_is_wanted(lost):
            exit_status, lost = _coordinate(comm)
        sys.exit(exit_status)

    connection = _connect(comm, site_group, launcher)
    with failing(connection.rank):
        chosen = placement.choose_device(device, connection.placement.local_rank)
    index, count = connection.node.rank - 1, connection.node.sites
    me = _me(site_group.info, chosen) if site_group else Me(index, count, chosen, shard=index, shards=count)
    return Place(me, connection, series, site_group)


def _me(info: RankInfo, device: torch.device) -> Me:
    return Me(info.site - 1, info.sites, device, info.rank, info.ranks, info.shard, info.shards)


def _group_ranks(comm: "Intracomm", ranks_per_site: int | str, device: str) -> "Grouped":
    from mpifgm.runtime.drivers import grouping

    try:
        grouping.check_division(comm.Get_size(), ranks_per_site)
    except Refusal as refusal:
        if comm.Get_rank() == COORDINATOR:
            say(str(refusal))
        sys.exit(REFUSED)
    return grouping.group_ranks(comm, ranks_per_site, device)


def _coordinate(
    comm: "Intracomm | None", grouping_bytes: int = 0, launcher: Launcher | None = None
) -> tuple[int, set[int]]:
    """The exit status, and the sites that were lost."""
    from mpifgm.transport.mpi import MpiTransport

    handlers = signals.listen()
    try:
        hub = Hub(transport := MpiTransport(comm))
        hub.unseen_bytes["bytes_runtime"] += grouping_bytes
        return Rank(hub, transport, launcher).run(Coordinator(Roster(hub), None, None).run()), transport.lost
    finally:
        signals.restore(handlers)


def _connect(comm: "Intracomm", site_group: SiteGroup | None, launcher: Launcher | None = None) -> Connection:
    from mpifgm.transport.mpi import MpiTransport

    signals.listen((signal.SIGUSR1,))
    node = SiteNode(transport := MpiTransport(comm), site_group=site_group)
    return Connection(Rank(node, transport, launcher), node)
