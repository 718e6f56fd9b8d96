"""Starting the ranks of one site that has an invitation or is only rehearsed, and leaving none of them behind."""

import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from mpifgm.errors import FAILED, Refusal
from mpifgm.launch.options import Program
from mpifgm.runtime import signals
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
        ranks = _start(command, int(program.ranks_per_site))
        try:
            return _watch(ranks, ends_with_the_input=invitation == FROM_THE_INPUT)
        finally:
            _kill(ranks)


def rehearsed(program: Program, sites: int, steps: int) -> dict[str, float]:
    """What `rehearsal.py` measures. The script's output goes to standard error."""
    program.check_the_name()
    with tempfile.TemporaryDirectory() as folder:
        result, began = Path(folder, "result.json"), time.time()
        task = json.dumps([dataclasses.astuple(program), sites, steps, str(result)])
        (rank,) = _start([sys.executable, "-m", "mpifgm.launch.rehearsal", task], 1, output=2)
        try:
            exit_status = rank.wait()
        finally:
            _kill([rank])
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


def _start(command: list[str], count: int, output: int | None = None) -> list[subprocess.Popen[bytes]]:
    """Each is in a session of its own, so that Ctrl-C reaches it only as a request to stop."""
    common = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    if "lo" in psutil.net_if_addrs() and "GLOO_SOCKET_IFNAME" not in os.environ:
        common["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = []
    for rank in range(count):
        variables = {name: str(value) for name, value in (common | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        environment = os.environ | variables
        ranks.append(
            subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, start_new_session=True)
        )
    return ranks


def _watch(ranks: list[subprocess.Popen[bytes]], ends_with_the_input: bool) -> int:
    asked = []

    def pass_on(number: int, frame: Any) -> None:
        asked.append(number)
        if asked.count(signal.SIGINT) > 1:
            _kill(ranks)
        else:
            ranks[0].send_signal(signal.SIGUSR1)

    def end_with_the_input() -> None:
        while os.read(sys.stdin.fileno(), 1):
            pass
        _kill(ranks)

    for number in signals.STOPPING:
        signal.signal(number, pass_on)
    if ends_with_the_input:
        threading.Thread(target=end_with_the_input, daemon=True).start()
    exit_status = ranks[0].wait()
    for rank in ranks[1:]:
        exit_status = exit_status or rank.wait()
    return FAILED if exit_status < 0 else exit_status


def _kill(ranks: list[subprocess.Popen[bytes]]) -> None:
    """With their own children, such as a DataLoader's workers."""
    for rank in ranks:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(rank.pid, signal.SIGKILL)
