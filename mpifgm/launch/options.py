"""What `mpifgm launch` has been asked to run, and starting that for one site that is invited or only rehearsed."""

import dataclasses
import importlib.util
import json
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from mpifgm import config as configs
from mpifgm.errors import FAILED, FINISHED, INTERRUPTED, Refusal
from mpifgm.runtime import signals
from mpifgm.runtime.signals import Process, Supervisor
from mpifgm.settings import flatten
from mpifgm.transport.invitations import Invitation

_DEFAULTS = {"checkpoint.every": 0, "save": "trained"}
_THE_SCRIPTS_OWN = ("stop.", "checkpoint.", "data.", "model.", "optimizer.", "privacy.", "evaluation.")
# In place of a file, the invitation and the variables come on standard input, and the site ends when that closes.
FROM_THE_INPUT = "-"


@dataclass(frozen=True)
class Program:
    words: Sequence[str]  # These are the script or the module, and its arguments.
    is_module: bool
    settings: Sequence[str]
    ranks_per_site: int | str  # It may be "gpu", until a host has counted those.

    def check(self) -> None:
        self.check_the_name()
        check_config(configs.for_a_script(self.table()))

    def check_the_name(self) -> None:
        name = self.words[0]
        if self.is_module and not (Path(name.partition(".")[0]).exists() or _is_importable(name)):
            raise Refusal(f"There is no module named {name!r}. Install it, or start this in its folder.")
        if not self.is_module and not Path(name).is_file():
            raise Refusal(f"{name} is no file. Name the script, after mpifgm's own options.")

    def for_this_host(self, sites: int) -> "Program":
        if isinstance(self.ranks_per_site, int):
            return self
        from mpifgm.runtime import placement

        if not (count := placement.count_gpus()):
            raise Refusal(f"--nproc-per-node gpu finds no GPU on {socket.gethostname()}. Run nvidia-smi there.")
        return replace(self, ranks_per_site=max(1, count // sites))

    def overrides(self) -> dict[str, object]:
        chosen = dict(map(configs.parse_override, self.settings))
        if key := next((key for key in chosen if key.startswith(_THE_SCRIPTS_OWN)), None):
            raise Refusal(f"A launched script has its own data, model, checkpoints and end. Remove {key}.")
        if "ranks_per_site" in chosen:
            raise Refusal("Under mpifgm launch, --nproc-per-node gives a site's ranks. Remove ranks_per_site.")
        return _DEFAULTS | chosen

    def table(self) -> configs.Table:
        return configs.overridden({}, self.overrides())

    def command(self, out: Path, *options: str) -> list[str]:
        """The arguments of `mpifgm` that run it again, in one of its own processes."""
        words = ["launch", "--out", str(out), "--nproc-per-node", str(self.ranks_per_site), *options]
        words += [f"--set={setting}" for setting in self.settings]
        return [*words, *["-m"] * self.is_module, *self.words]


def check_config(config: configs.RunConfig) -> None:
    """The sites are one job, in which each waits for every other."""
    if not config.definition.can_be_paced:
        raise Refusal(f"mpifgm launch runs fgm, gm or dms. For {config.protocol.name}, call mpifgm.join in the script.")
    keys = dict(flatten(config.table()))
    needed: dict[str, object] = {"fault_tolerance": False, "sync.quorum": 1}
    needed |= {"checkpoint.every": 0, "stop.batches": None, "stop.seconds": None, "sync.budget": None}
    needed |= {"network.delay": 0, "timing": "lockstep" if config.timing == "lockstep" else "free"}
    for key, value in needed.items():
        if keys.get(key, value) != value:
            raise Refusal(f"mpifgm launch cannot keep to {key} = {keys[key]!r}. Remove it, or call mpifgm.join.")


def _is_importable(module: str) -> bool:
    top = module.partition(".")[0]
    return Path(f"{top}.py").exists() or bool(top and importlib.util.find_spec(top))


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
