"""Seeded faults on real processes. After each, no process may remain, the logs must open, and the same
command must finish with the model of an unbroken run.

The full-disk trials mount a small tmpfs, which takes root; they are skipped otherwise.
"""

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
from harness import SEEDS, Ledger, Result, in_parallel, parser, train

import mpifgm

SITES, BATCHES = 2, 600
# Checkpoints are so frequent that a good share of the faults strike during one.
RUN = f"demo model.name=passive-aggressive timing=lockstep stop.batches={BATCHES} threads=1 checkpoint.every=0.03"
FAULTS = ("kill-site", "kill-coordinator", "kill-launcher", "kill-mpirun", "stop-site", "stop-coordinator", "full-disk")
PATIENCE = 120


def start(out: Path, *more: str) -> subprocess.Popen:
    command = [sys.executable, "-m", "mpifgm", "run", *RUN.split(), "site_timeout=3", *more]
    return subprocess.Popen(
        [*command, "--sites", str(SITES), "--out", out], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )


def finish(out: Path, *more: str) -> bytes:
    with start(out, *more) as job:
        said = job.communicate(timeout=PATIENCE)[1]
    assert job.returncode == 0, said.decode()
    return mpifgm.load(out).model.weight.detach().numpy().tobytes()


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
    victim = {"site": ranks[str(site)], "coordinator": ranks["0"], "mpirun": ranks[None], "launcher": job}[target]
    victim.send_signal(signal.SIGKILL if action == "kill" else signal.SIGSTOP)


def trial(seed: int, expected: bytes) -> Result:
    chance, fault = random.Random(seed), FAULTS[seed % len(FAULTS)]
    with disk(fault == "full-disk") as folder, start(out := folder / "run") as job:
        moment, deadline = chance.randrange(20), time.monotonic() + PATIENCE
        while not (out / "rank-0.h5").exists() or _newest_checkpoint(out) < moment:
            assert job.poll() is None and time.monotonic() < deadline, "it ended before the fault"
            time.sleep(0.005)
        time.sleep(chance.uniform(0, 0.04))
        members = psutil.Process(job.pid).children(recursive=True)
        strike(fault, job, members, folder, chance.randint(1, SITES))
        struck = time.monotonic()
        status = job.wait(PATIENCE)
        alive = [member for member in psutil.wait_procs(members, 15)[1] if member.status() != psutil.STATUS_ZOMBIE]
        seconds = time.monotonic() - struck
        assert status != 0 and not alive, f"status {status}, left behind {alive}"
        assert mpifgm.Run(out).summary()["status"] != "finished" and len(mpifgm.Run(out).table("batches")) <= BATCHES
        (folder / "filler").unlink(missing_ok=True)
        assert finish(out, "checkpoint.every=60") == expected, "the model differs from an unbroken run's"
        assert mpifgm.Run(out).table("batches")["batch"].tolist() == SITES * list(range(1, BATCHES // SITES + 1))
    return {"fault": fault, "after_checkpoint": moment, "seconds_to_end": seconds}


def lose_one_of_four(seed: int) -> Result:
    """The demo under `fault_tolerance`, whole and then with a site killed half-way through its batches."""
    words = f"demo seed={seed} fault_tolerance=true --sites 4"
    killed = train(
        f"{words} model.name={Path(__file__).with_name('troubled_sites.py')}:doomed_mlp model.args.batch=250"
    )
    assert killed["lost_sites"] == [2]
    return {"batches": killed["batches"], "accuracy": killed["accuracy"], "usual_accuracy": train(words)["accuracy"]}


def _newest_checkpoint(out: Path) -> int:
    return max((int(path.name.split(".")[0]) for path in out.glob("checkpoints/*.rank-0.ckpt")), default=0)


def unbroken_model() -> bytes:
    with disk(False) as folder:
        return finish(folder, "--simulate")


if __name__ == "__main__":
    command_line = parser(__doc__)
    command_line.add_argument("--trials", type=int, default=100)
    command_line.add_argument("--check", action="store_true", help="run only the trials, and keep no results")
    chosen, model, ledger = command_line.parse_args(), unbroken_model(), Ledger("faults")
    seeds = [seed for seed in range(chosen.trials) if os.geteuid() == 0 or FAULTS[seed % len(FAULTS)] != "full-disk"]
    if chosen.check:
        print(*in_parallel(chosen.jobs, lambda seed: trial(seed, model), seeds), sep="\n")
        sys.exit()
    for seed in SEEDS:
        ledger.measure(f"one of four killed seed={seed}", functools.partial(lose_one_of_four, seed))
    in_parallel(chosen.jobs, lambda seed: ledger.measure(f"seed={seed}", lambda: trial(seed, model)), seeds)
