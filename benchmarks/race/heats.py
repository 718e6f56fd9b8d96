"""One run of a script on the two hosts, under a peer's own code or under `mpifgm launch`."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

import psutil
from harness import HERE, Result

import mpifgm
from race.network import ADDRESSES, DEVICE, Hosts, Link, two_hosts

_HUB = f"{ADDRESSES[0]}:7700"


class Heat:
    """Its processes print a line of JSON each, and are killed with their children when it is closed."""

    def __init__(self, hosts: Hosts, folder: Path, exits: contextlib.ExitStack) -> None:
        self.hosts, self.folder, self._exits = hosts, folder, exits
        self._errors: IO[bytes] = exits.enter_context((folder / "errors").open("wb"))

    def start(self, host: int, words: Sequence[object], **variables: object) -> subprocess.Popen[bytes]:
        variables |= {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": DEVICE, "HF_HUB_OFFLINE": 1, "no_proxy": "*"}
        process = subprocess.Popen(
            [*self.hosts.on(host), sys.executable, *map(str, words)], cwd=HERE, stdout=subprocess.PIPE,
            stderr=self._errors, env=os.environ | {name: str(value) for name, value in variables.items()},
            start_new_session=True,
        )  # fmt: skip
        self._exits.callback(_kill, process)
        return process

    def as_peers(self, script: Sequence[str], sites: int) -> list[subprocess.Popen[bytes]]:
        world = {"WORLD_SIZE": sites, "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": 29500}
        return [self.start(host, script, RANK=host, **world) for host in range(sites)]

    def invite(self) -> None:
        for host in range(2):
            inviting = self.start(0, ["-m", "mpifgm", "invite", self.folder / "hub", f"site{host}", "--address", _HUB])
            (self.folder / f"{host}.invite").write_bytes(inviting.communicate()[0])

    def under_mpifgm(self, script: Sequence[str]) -> list[subprocess.Popen[bytes]]:
        """The coordinator shares the first host with a site, and comes last in the list."""
        hub = self.start(0, ["-m", "mpifgm", "serve", "--out", self.folder / "hub", "--listen", _HUB])
        places = [["--invite", self.folder / f"{host}.invite", "--out", self.folder / str(host)] for host in range(2)]
        return [*(self.start(host, ["-m", "mpifgm", "launch", *places[host], *script]) for host in range(2)), hub]

    def printed(self, process: subprocess.Popen[bytes]) -> Result:
        assert process.stdout
        line = next((line for line in process.stdout if line.startswith(b'{"')), None)
        if line is None:
            sys.exit(f"{process.args} failed:\n{(self.folder / 'errors').read_text()[-4000:]}")
        return json.loads(line)


def run(
    script: Sequence[str], link: Link, sites: int, is_ours: bool, meanwhile: Callable[[Heat], None] | None = None
) -> tuple[list[Result], Result]:
    """What each site printed; and when the run started, its bytes, and mpifgm's own times."""
    with tempfile.TemporaryDirectory() as folder, two_hosts(link) as hosts, contextlib.ExitStack() as exits:
        heat = Heat(hosts, Path(folder), exits)
        if is_ours:
            heat.invite()
        facts: Result = {"start": time.time()}
        processes = heat.under_mpifgm(script) if is_ours else heat.as_peers(script, sites)
        if meanwhile:
            meanwhile(heat)
        printed = [heat.printed(process) for process in processes[:sites]]
        if is_ours:
            facts["coordinator_seconds"] = sum(psutil.Process(processes[-1].pid).cpu_times()[:2])
            for process in processes:
                process.communicate()
            facts |= _from_the_logs(heat.folder)
        return printed, facts | {"bytes": hosts.bytes_sent()}


def _from_the_logs(folder: Path) -> Result:
    summary = mpifgm.Run(folder / "hub").summary()
    runs = [mpifgm.Run(folder / str(host)) for host in range(2)]
    spent = sum(run.table("batches").filter(like="_seconds").iloc[-1] for run in runs) / len(runs)
    return {key: summary[key] for key in ("time", "rounds", "sync", "warnings")} | {"spent": spent.round(2).to_dict()}


def _kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
