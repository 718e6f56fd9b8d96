"""Seeded faults on real processes, under `lockstep`, under `free` timing, and in a `join` script. After each, no
process may remain, the logs must open, and the same command must finish with every batch logged once. Under `lockstep`
its model must be an unbroken run's, and otherwise within 3 points of that. Every trial is recorded, whatever its
outcome.

The full-disk trials mount a small tmpfs, which takes root; they are skipped otherwise.
"""

import argparse
import contextlib
import functools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from harness import Ledger, Result, in_parallel, parser
from safetensors.torch import load_file

import mpifgm
from mpifgm.data.base import Reader
from mpifgm.data.config import DataConfig
from mpifgm.data.source import Source
from mpifgm.runtime.drivers.launch import mpirun_command

SITES, BATCHES = 2, 600
EVERY = 0.03  # seconds between checkpoints, so that a good share of the faults strike during one
RUN = f"demo model.name=passive-aggressive stop.batches={BATCHES} threads=1 site_timeout=3"
MODES = ("lockstep", "free", "join")
FAULTS = ("kill-site", "kill-coordinator", "kill-launcher", "kill-mpirun", "stop-site", "stop-coordinator", "full-disk")
PATIENCE = 120


def loop(out: str, every: float) -> None:
    me = mpifgm.init(device="cpu")
    torch.manual_seed(0)
    x, y = digits()
    model = torch.nn.Linear(64, 10)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, 0.5)
    with mpifgm.join(model, optimizer, out=out, checkpoint={"every": every}, site_timeout=3, threads=1) as site:
        for step in range(site.steps, BATCHES // SITES):
            rows = torch.arange(step * 64 + me.index, (step + 1) * 64, SITES) % len(y)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
            time.sleep(0.005)


def digits() -> tuple[torch.Tensor, torch.Tensor]:
    source = Source(config := DataConfig(batch_size=2000), 0, 1, 1)
    x, y = source.stream(Reader.agree({1: source.summary()}, config)).batch(0)
    return x.flatten(1), y


def start(mode: str, out: Path, every: float) -> subprocess.Popen:
    words, environment = f"{RUN} timing={mode} checkpoint.every={every} --sites {SITES}".split(), None
    command = [sys.executable, "-m", "mpifgm", "run", *words, "--out", str(out)]
    if mode == "join":
        mpirun, environment = mpirun_command(SITES + 1)
        command = [*mpirun, sys.executable, __file__, "--loop", str(out), str(every)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)


def finish(mode: str, out: Path) -> bytes | float:
    """The weights under `lockstep`, and otherwise the accuracy."""
    with start(mode, out, 60) as job:
        said = job.communicate(timeout=PATIENCE)[1]
    assert job.returncode == 0, said.decode()
    weights = load_file(out / "model.safetensors")
    if mode == "join":
        x, y = digits()
        return float(((x @ weights["weight"].T + weights["bias"]).argmax(1) == y).float().mean())
    return weights["weight"].numpy().tobytes() if mode == "lockstep" else mpifgm.Run(out).summary()["accuracy"]


@contextlib.contextmanager
def disk(small: bool) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        if small:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", scratch], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", scratch])
        yield Path(scratch)


def strike(fault: str, job: subprocess.Popen, members: list[psutil.Process], folder: Path, site: int) -> None:
    if fault == "full-disk":
        with contextlib.suppress(OSError):
            (folder / "filler").write_bytes(bytes(8 << 20))
        return
    action, target = fault.split("-")
    ranks = {member.environ().get("OMPI_COMM_WORLD_RANK"): member for member in members}
    victims = {"site": ranks[str(site)], "coordinator": ranks["0"], "mpirun": ranks.get(None, job), "launcher": job}
    victims[target].send_signal(signal.SIGKILL if action == "kill" else signal.SIGSTOP)


def trial(seed: int, mode: str, fault: str) -> Result:
    chance, expected = random.Random(seed), unbroken(mode)
    with disk(fault == "full-disk") as folder, start(mode, out := folder / "run", EVERY) as job:
        moment, deadline = chance.randrange(20 if mode == "lockstep" else 8), time.monotonic() + PATIENCE
        while not (out / "rank-0.h5").exists() or _newest_checkpoint(out) < moment:
            assert job.poll() is None and time.monotonic() < deadline, "it ended before the fault"
            time.sleep(0.005)
        time.sleep(chance.uniform(0, 0.04))
        members = psutil.Process(job.pid).children(recursive=True)
        strike(fault, job, members, folder, chance.randint(1, SITES))
        struck = time.monotonic()
        psutil.wait_procs(members, PATIENCE / 2)
        alive = [member for member in members if member.is_running() and member.status() != psutil.STATUS_ZOMBIE]
        for member in alive:
            member.kill()
        status, seconds = job.wait(PATIENCE), time.monotonic() - struck
        assert status != 0 and not alive, f"status {status}, left behind {len(alive)} processes"
        assert mpifgm.Run(out).summary()["status"] != "finished" and len(mpifgm.Run(out).table("batches")) <= BATCHES
        (folder / "filler").unlink(missing_ok=True)
        result = finish(mode, out)
        assert result == expected if mode == "lockstep" else result > expected - 0.03, "it ends unlike an unbroken run"
        logged = mpifgm.Run(out).table("batches")["batch"].tolist()
        assert logged == SITES * list(range(1, BATCHES // SITES + 1)), "a batch was not logged once"
    return {"after_checkpoint": moment, "seconds_to_end": seconds}


def recorded(seed: int) -> Result:
    mode, fault = MODES[seed % len(MODES)], FAULTS[seed % len(FAULTS)]
    try:
        return {"mode": mode, "fault": fault, "passed": True} | trial(seed, mode, fault)
    except Exception as failure:
        return {"mode": mode, "fault": fault, "passed": False, "why": repr(failure)[-500:]}


def _newest_checkpoint(out: Path) -> int:
    return max((int(path.name.split(".")[0]) for path in out.glob("checkpoints/*.rank-0.ckpt")), default=0)


@functools.cache
def unbroken(mode: str) -> bytes | float:
    with disk(False) as folder:
        return finish(mode, folder)


if __name__ == "__main__":
    command_line = parser(__doc__)
    command_line.add_argument("--trials", type=int, default=len(MODES) * len(FAULTS), help="21 try each pair once")
    command_line.add_argument("--check", action="store_true", help="run only the trials, and keep no results")
    command_line.add_argument("--loop", nargs=2, help=argparse.SUPPRESS)
    chosen, ledger = command_line.parse_args(), Ledger("faults")
    if chosen.loop:
        sys.exit(loop(chosen.loop[0], float(chosen.loop[1])))
    seeds = [seed for seed in range(chosen.trials) if os.geteuid() == 0 or FAULTS[seed % len(FAULTS)] != "full-disk"]
    if chosen.check:
        print(*(outcomes := in_parallel(chosen.jobs, recorded, seeds)), sep="\n")
        sys.exit(not all(outcome["passed"] for outcome in outcomes))
    in_parallel(chosen.jobs, lambda seed: ledger.measure(f"seed={seed}", lambda: recorded(seed)), seeds)
