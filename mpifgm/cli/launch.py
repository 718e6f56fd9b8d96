"""Run a script that is written for torchrun, with no line changed."""

import argparse
import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from mpifgm.cli import summary
from mpifgm.cli.arguments import STATUSES, positive
from mpifgm.errors import FINISHED, Refusal

if TYPE_CHECKING:
    from mpifgm.launch.options import Program

EXAMPLE = "mpifgm launch --sites 4 --out runs/a train.py --epochs 3"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = STATUSES
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ITS ARGUMENTS ...]"
    parser.add_argument("--out", metavar="DIR", type=Path, help="the folder for logs and models (default: under runs/)")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--sites", metavar="K", type=positive, help="K sites on this host; not under mpirun or srun")
    where.add_argument("--hosts", metavar="A,B,C", help="one site on each host, started over ssh")
    where.add_argument("--invite", metavar="FILE", help="this host is one site of a run that mpifgm serve coordinates")
    parser.add_argument(
        "--nproc-per-node", "--nproc_per_node", metavar="N", type=positive, default=1, help="the ranks of each site"
    )
    parser.add_argument("--set", metavar="KEY=VALUE", action="append", default=[], help="a key of the config")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("--launcher", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def main(options: argparse.Namespace) -> int:
    from mpifgm.runtime import signals

    handlers = signals.listen()  # This comes first, as loading torch takes seconds.
    from mpifgm.launch.options import Program
    from mpifgm.runtime.drivers import launch

    if not options.words:
        raise Refusal(f"Name the script after the options, as in: {EXAMPLE}")
    program = Program(options.words, options.is_module, options.set, options.nproc_per_node)
    out = options.out or Path("runs", options.words[0] if options.is_module else Path(options.words[0]).stem)
    launched = launch.launched_size(starts_its_own=bool(options.sites or options.hosts))
    is_under_mpi = bool(launched and launched[1] > 1)
    try:
        program.check()
        _check_the_place(options, is_under_mpi)
    except Refusal:
        if is_under_mpi and launch.launched_rank():  # Rank 0 says it, for all.
            return FINISHED
        raise
    if is_under_mpi or (options.invite and "RANK" in os.environ):
        signals.restore({signal.SIGINT: handlers[signal.SIGINT]})
        return _be_a_rank(program, out, options)
    if options.invite:
        from mpifgm.launch.site import run_site

        return run_site(program, out, options.invite)
    if options.hosts:
        from mpifgm.launch.hosts import run_on_hosts

        return _summed_up(run_on_hosts(program, out, [host.strip() for host in options.hosts.split(",")]), out)
    return _summed_up(launch.launch(program.command(out), 1 + options.sites * program.ranks_per_site, False, True), out)


def _check_the_place(options: argparse.Namespace, is_under_mpi: bool) -> None:
    if is_under_mpi and (options.sites or options.hosts):
        raise Refusal("A launcher has started the ranks already. Drop --sites and --hosts, or the launcher.")
    if not (is_under_mpi or options.sites or options.hosts or options.invite):
        raise Refusal("Say where the sites are, with --sites K, --hosts A,B,C or --invite FILE. Or use mpirun -n k+1.")


def _be_a_rank(program: "Program", out: Path, options: argparse.Namespace) -> int:
    from mpifgm.api.process import INVITATION_VARIABLE
    from mpifgm.launch.rank import LaunchedRank
    from mpifgm.runtime.drivers import launch

    os.environ.pop(INVITATION_VARIABLE, None)
    os.environ.update({INVITATION_VARIABLE: options.invite} if options.invite else {})
    launcher = options.launcher and launch.Launcher(options.launcher[0], int(options.launcher[1]))
    coordinates = not (options.invite or launch.launched_rank())
    try:
        exit_status = LaunchedRank(program, out, launcher).run()
    except SystemExit as exit:
        exit_status = int(exit.code or FINISHED)
    if launcher:  # It has the status, and mpirun stays quiet.
        return FINISHED
    return _summed_up(exit_status, out) if coordinates else exit_status


def _summed_up(exit_status: int, out: Path) -> int:
    """Standard output is the script's."""
    if exit_status == FINISHED:
        with contextlib.suppress(Refusal), contextlib.redirect_stdout(sys.stderr):
            summary.main(argparse.Namespace(folders=[out], form="text"))
    return exit_status
