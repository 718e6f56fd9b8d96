"""Starting the ranks of one site that has an invitation or is only rehearsed."""

import dataclasses
import json
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from mpifgm.errors import FAILED, FINISHED, INTERRUPTED, Refusal
from mpifgm.launch.options import Program
from mpifgm.runtime import signals
from mpifgm.runtime.processes import Process, Supervisor
from mpifgm.transport.invitations import Invitation

# In place of a file, the invitation and the variables come on standard input, and the site ends when that closes.
FROM_THE_INPUT = "-"


def run_site(program: Program, out: Path, invitation: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(invitation)
        if invitation == FROM_THE_INPUT:
            file = Path(folder, "site.invite")
            text, variables = json.loads(sys.stdin.readline())
            file.write_text(text, "utf-8")
            os.environ.update(variables)
        Invitation.read(file)
        program = program.for_this_host(sites=1)
        command = [sys.executable, "-m", "mpifgm", *program.command(out, "--invite", str(file))]

        def pass_on(rank: Process, number: int) -> None:
            if rank is supervisor.children[0]:
                rank.send_signal(signal.SIGUSR1)

        def end_with_the_input() -> None:
            while os.read(sys.stdin.fileno(), 1):
                pass
            supervisor.end()

        with Supervisor(pass_on) as supervisor:
            ranks = _start(supervisor, command, int(program.ranks_per_site))
            if invitation == FROM_THE_INPUT:
                threading.Thread(target=end_with_the_input, daemon=True).start()
            exit_status = next(filter(None, (rank.wait() for rank in ranks)), FINISHED)
    return FAILED if exit_status < 0 else exit_status


def rehearsed(program: Program, sites: int, steps: int) -> dict[str, float]:
    """What `rehearsal.py` measures. The script's output goes to standard error."""
    program.check_the_name()
    with tempfile.TemporaryDirectory() as folder:
        result, began = Path(folder, "result.json"), time.time()
        task = json.dumps([dataclasses.astuple(program), sites, steps, str(result)])
        with Supervisor(lambda rank, number: rank.kill()) as supervisor:
            (rank,) = _start(supervisor, [sys.executable, "-m", "mpifgm.launch.rehearsal", task], 1, output=2)
            exit_status = rank.wait()
        if signals.received:
            sys.exit(INTERRUPTED)
        if not result.exists():
            how = f"failed with status {exit_status}" if exit_status else "ended"
            raise Refusal(
                f"The script has {how} before ten steps of a torch optimiser, so it could not be timed. Give it the "
                "arguments of a real run, or give --parameters and --step-seconds in its place."
            )
        measured = json.loads(result.read_text())
    return measured | {"start_seconds": max(0.0, measured["started_at"] - began)}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _start(supervisor: Supervisor, command: list[str], count: int, output: int | None = None) -> list[Process]:
    common = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    if "lo" in psutil.net_if_addrs() and "GLOO_SOCKET_IFNAME" not in os.environ:
        common["GLOO_SOCKET_IFNAME"] = "lo"
    for rank in range(count):
        variables = {name: str(value) for name, value in (common | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        supervisor.start(command, env=os.environ | variables, stdout=output)
    return supervisor.children
