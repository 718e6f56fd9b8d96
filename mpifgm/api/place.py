"""`init` and `coordinate`: where this process stands among those that the launcher started."""

import atexit
import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

import torch

from mpifgm.errors import FINISHED, REFUSED, Refusal, RunError
from mpifgm.runtime import placement, signals
from mpifgm.runtime.coordinator import run
from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.drivers import launch
from mpifgm.runtime.node import Ended, say
from mpifgm.runtime.site.node import SiteNode

if TYPE_CHECKING:  # importing these starts MPI
    from mpi4py.MPI import Intracomm

    from mpifgm.runtime.drivers.rank import Rank
    from mpifgm.runtime.drivers.series import Series

# Libraries such as Hugging Face's Trainer start a distributed mode of their own when they see these.
_LAUNCHER_VARIABLES = (
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "PMI_SIZE",
    "PMI_RANK",
    "MPI_LOCALNRANKS",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_RANK",
)


@dataclass(frozen=True)
class Me:
    index: int  # from 0, like a DDP rank
    count: int
    device: torch.device


@dataclass
class Connection:
    """A site's link to rank 0, for one run."""

    rank: "Rank"
    node: SiteNode
    local_rank: int
    default_out: str
    joined: bool = False


@dataclass
class _Process:
    me: Me
    connection: Connection | None = None  # none in a script that runs alone
    series: "Series | None" = None  # none if the script brought its own communicator


_process: _Process | None = None


def coordinate(comm: "Intracomm | None" = None) -> int:
    """Be rank 0 for the sites that call `init(comm)`. Returns the run's exit status."""
    return _coordinate(comm)[0]


def init(comm: "Intracomm | None" = None, device: str = "auto") -> Me:
    """Find this process's place. Rank 0 coordinates inside this call, and exits when the script's runs have ended."""
    return find_place(comm, device, only_own_gpu=False)


def find_place(comm: "Intracomm | None", device: str, only_own_gpu: bool) -> Me:
    global _process
    if comm is None and _process and _process.series:
        return _process.me
    series = None
    with refusing():
        launched = launch.launched_size()
        if comm is None and launched and launched[1] > 1:
            comm = launch.start_mpi()
            from mpifgm.runtime.drivers.series import Series

            series = Series(comm)
        if comm is None or comm.Get_size() == 1:
            if int(os.environ.get("WORLD_SIZE", 1)) > 1:
                raise Refusal("Under torchrun each process would train alone. Start this script with mpirun -n k+1.")
            say("training alone; start this script with mpirun -n k+1 to train on k sites")
            _process = _Process(Me(0, 1, placement.choose_device(device, 0)))
            return _process.me
    if comm.Get_rank() == 0:
        exit_status, lost = _coordinate(comm)
        while series and exit_status == FINISHED and series.another_is_wanted(lost):
            exit_status, lost = _coordinate(comm)
        sys.exit(exit_status)

    connection = _connect(comm)
    with failing(connection.rank):
        if only_own_gpu:
            placement.hide_other_gpus(connection.local_rank)
        chosen = placement.choose_device(device, connection.local_rank)
    for name in _LAUNCHER_VARIABLES:
        os.environ.pop(name, None)
    _process = _Process(Me(connection.node.rank - 1, connection.node.sites, chosen), connection, series)
    atexit.register(_sign_off)
    if series:
        series.before_finalizing(_sign_off)
    return _process.me


def known_place() -> Me | None:
    return _process.me if _process else None


def take_connection() -> Connection | None:
    """For one `join` block."""
    if not _process or (_process.connection and _process.connection.joined and not _process.series):
        raise Refusal("Call mpifgm.init() before each mpifgm.join().")
    if _process.connection and _process.connection.joined and _process.series:
        if _process.connection.rank.exit_status != FINISHED:
            raise Refusal("The last mpifgm.join() has not finished, so no other can begin. Start the script again.")
        _process.connection = _connect(_process.series.ask_for_another())
    if _process.connection:
        _process.connection.joined = True
    return _process.connection


def end(rank: "Rank", error: BaseException) -> NoReturn:
    sys.exit(rank.leave(rank.fail(error)))


@contextlib.contextmanager
def failing(rank: "Rank") -> Iterator[None]:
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


def _coordinate(comm: "Intracomm | None") -> tuple[int, set[int]]:
    """The exit status, and the sites that were lost."""
    from mpifgm.runtime.drivers.rank import Rank
    from mpifgm.transport.mpi import MpiTransport

    handlers = signals.listen()
    try:
        hub = Hub(transport := MpiTransport(comm))
        return Rank(hub, transport).run(run.coordinate(hub, None, None)), transport.lost
    finally:
        signals.restore(handlers)


def _connect(comm: "Intracomm") -> Connection:
    from mpifgm.runtime.drivers.rank import Rank
    from mpifgm.transport.mpi import MpiTransport

    signals.listen((signal.SIGUSR1,))
    node = SiteNode(transport := MpiTransport(comm))
    rank = Rank(node, transport)
    with failing(rank):
        place = rank.drive(node.arrive())
    node.about |= {"host": placement.arrival().host, "threads": placement.use_threads(None, place.threads)}
    return Connection(rank, node, place.local_rank, place.default_out)


def _sign_off() -> None:
    """Rank 0 would otherwise wait for ever: for a run that the script never ended, or for its next one."""
    if _process and (connection := _process.connection):
        if connection.rank.exit_status is None:
            fault = "in the middle of the run" if connection.joined else "without calling mpifgm.join"
            cause = getattr(sys, "last_value", None) or RunError(f"the script ended {fault}")
            connection.rank.leave(connection.rank.fail(cause, show=False))
        if _process.series and connection.rank.exit_status == FINISHED:
            _process.series.end()
