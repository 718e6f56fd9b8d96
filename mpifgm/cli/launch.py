"""`mpifgm launch`, and its restarts."""

import argparse
import contextlib
import os
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from mpifgm.cli import summed_up
from mpifgm.cli.parser import LAUNCH_EXAMPLE, OF_TORCHRUN
from mpifgm.errors import FAILED, FINISHED, Refusal
from mpifgm.launch.options import Program, run_site
from mpifgm.records.live import say
from mpifgm.runtime import signals
from mpifgm.runtime.drivers import launch


def launch_command(options: argparse.Namespace) -> int:
    if not options.words:
        raise Refusal(f"Name the script after the options, as in: {LAUNCH_EXAMPLE}")
    program = Program(options.words, options.is_module, options.set, options.nproc_per_node)
    out = options.out or Path("runs", options.words[0] if options.is_module else Path(options.words[0]).stem)
    is_under_mpi = launch.launched_ranks(starts_its_own=bool(options.sites or options.hosts)) > 1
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
        signals.restore({signal.SIGINT: options.on_interrupt})
        return _be_a_rank(program, out, options)
    if options.invite:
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
    for count in range(most + 1):
        if count:
            say(f"starting the script again (restart {count} of {most})")
        try:
            exit_status = start({"TORCHELASTIC_RESTART_COUNT": str(count), "TORCHELASTIC_MAX_RESTARTS": str(most)})
        except Refusal as refusal:
            if not count:
                raise
            say(str(refusal))
            return FAILED
        if exit_status != FAILED or signals.received:
            break
    return exit_status


def _variable(text: str) -> tuple[str, str]:
    """No message quotes the text, which may be a secret."""
    name, has_a_value, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise Refusal("--env takes a variable's name, as in --env HF_TOKEN or --env WANDB_MODE=offline.")
    if not has_a_value and name not in os.environ:
        raise Refusal("--env names a variable that is not set here. Export it first, or write --env NAME=VALUE.")
    return name, value if has_a_value else os.environ[name]


def _check_the_place(options: argparse.Namespace, is_under_mpi: bool) -> None:
    for flag, remedy in OF_TORCHRUN.items():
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


def _be_a_rank(program: Program, out: Path, options: argparse.Namespace) -> int:
    from mpifgm.api.process import INVITATION_VARIABLE
    from mpifgm.launch.rank import LaunchedRank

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
