"""`mpifgm launch`, and its restarts."""

import argparse
import contextlib
import os
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from mpifgm.cli.arguments import STATUSES, AddCommand, positive, summed_up
from mpifgm.errors import FAILED, FINISHED, Refusal
from mpifgm.escaping import printable

if TYPE_CHECKING:
    from mpifgm.launch.options import Program

EXAMPLE = "mpifgm launch --sites 4 --out runs/a train.py --epochs 3"
_MEETING = "mpifgm finds its own way to the ranks. Leave it out, and run one command with --hosts a,b,c"
_OF_TORCHRUN = {
    "nnodes": "Name the nodes with --hosts a,b,c. For a range, add --min-sites",
    **dict.fromkeys(("node-rank", "master-addr", "master-port", "local-addr"), _MEETING),
    **dict.fromkeys(("rdzv-backend", "rdzv-endpoint", "rdzv-id", "rdzv-conf"), _MEETING),
    **dict.fromkeys(("log-dir", "redirects", "tee"), "Leave it out, and redirect the command's own output"),
    **dict.fromkeys(("monitor-interval", "start-method", "role"), "Leave it out"),
}


def configure(add: AddCommand) -> None:
    parser = add(launch_command, EXAMPLE, STATUSES)
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ITS ARGUMENTS ...]"
    parser.add_argument("--out", metavar="DIR", type=Path, help="the folder for logs and models (default: under runs/)")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--sites", metavar="K", type=positive, help="K sites on this host; not under mpirun or srun")
    where.add_argument("--hosts", metavar="A,B,C", help="one site on each host, started over ssh")
    where.add_argument("--invite", metavar="FILE", help="this host is one site of a run that mpifgm serve coordinates")
    option = parser.add_argument
    option("--nproc-per-node", "--nproc_per_node", metavar="N", type=_ranks, default=1, help="a site's ranks, or gpu")
    option(
        "--max-restarts", "--max_restarts", metavar="N", type=_natural, default=0, help="further starts after a failure"
    )
    option("--min-sites", metavar="M", type=positive, help="go on if this many of the hosts answer (default: all)")
    option("--copy", metavar="PATH", type=Path, action="append", default=[], help="from the first host to the others")
    option("--env", metavar="NAME[=VALUE]", action="append", default=[], help="a variable for every rank")
    option("--set", metavar="KEY=VALUE", action="append", default=[], help="a key of the config")
    option("-m", "--module", dest="is_module", action="store_true", help="run a module, as python -m does")
    option("--standalone", action="store_true", help=argparse.SUPPRESS)
    for flag in _OF_TORCHRUN:
        option(*{f"--{flag}", f"--{flag.replace('-', '_')}"}, dest=flag, help=argparse.SUPPRESS)
    parser.add_argument("--launcher", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def launch_command(options: argparse.Namespace) -> int:
    """Run a script that is written for torchrun, with no line changed."""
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
        variables = dict(map(_variable, options.env))
    except Refusal:
        if is_under_mpi and launch.launched_rank():  # Rank 0 says it, for all.
            return FINISHED
        raise
    if not options.hosts:
        os.environ.update(variables)
    if is_under_mpi or (options.invite and "RANK" in os.environ):
        signals.restore({signal.SIGINT: handlers[signal.SIGINT]})
        return _be_a_rank(program, out, options)
    if options.invite:
        from mpifgm.launch.options import run_site

        return run_site(program, out, options.invite)
    if options.hosts:
        from mpifgm.launch.hosts import Hosts

        names = [host.strip() for host in options.hosts.split(",")]
        with Hosts(program, out, names, options.min_sites or len(names), options.copy) as hosts:
            return _summed_up(_with_restarts(lambda own: hosts.start(variables | own), options.max_restarts), out)
    program = program.for_this_host(options.sites)

    def start(own: dict[str, str]) -> int:
        os.environ.update(own)
        return launch.launch(program.command(out), 1 + options.sites * int(program.ranks_per_site), False, True)

    return _summed_up(_with_restarts(start, options.max_restarts), out)


def _with_restarts(start: Callable[[dict[str, str]], int], most: int) -> int:
    from mpifgm.runtime import signals

    for count in range(most + 1):
        if count:
            print(f"mpifgm: starting the script again (restart {count} of {most})", file=sys.stderr)
        try:
            exit_status = start({"TORCHELASTIC_RESTART_COUNT": str(count), "TORCHELASTIC_MAX_RESTARTS": str(most)})
        except Refusal as refusal:
            if not count:
                raise
            print(printable(f"mpifgm: {refusal}"), file=sys.stderr)
            exit_status = FAILED
            break
        if exit_status != FAILED or signals.received:
            break
    return exit_status


def _ranks(text: str) -> int | str:
    return text if text == "gpu" else positive(text)


def _natural(text: str) -> int:
    return 0 if text == "0" else positive(text)


def _variable(text: str) -> tuple[str, str]:
    """No message quotes the text, which may be a secret."""
    name, has_a_value, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise Refusal("--env takes a variable's name, as in --env HF_TOKEN or --env WANDB_MODE=offline.")
    if not has_a_value and name not in os.environ:
        raise Refusal("--env names a variable that is not set here. Export it first, or write --env NAME=VALUE.")
    return name, value if has_a_value else os.environ[name]


def _check_the_place(options: argparse.Namespace, is_under_mpi: bool) -> None:
    for flag, remedy in _OF_TORCHRUN.items():
        if getattr(options, flag) is not None and (flag, getattr(options, flag)) != ("nnodes", "1"):
            raise Refusal(f"--{flag} is torchrun's. {remedy}.")
    if options.max_restarts and not (options.sites or options.hosts):
        raise Refusal("--max-restarts needs --sites or --hosts, so that mpifgm starts the ranks. Or leave it out.")
    if (options.min_sites or 0) > (options.hosts.count(",") + 1 if options.hosts else options.sites or 0):
        raise Refusal("--min-sites should be at most the number of --hosts. Lower it, or leave it out.")
    if options.copy and not (options.sites or options.hosts):
        raise Refusal("--copy needs --hosts, as it goes over ssh. Leave it out, and copy the files yourself.")
    if is_under_mpi and options.nproc_per_node == "gpu":
        raise Refusal("A launcher has started the ranks already. Give --nproc-per-node their number at each site.")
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
    with contextlib.redirect_stdout(sys.stderr):
        return summed_up(exit_status, out)
