"""Signals and kills, on real processes."""

import signal
import subprocess

import psutil
import pytest
from support import PACED, SMALL, cli, python, ranks_of, same_model, simulate, wait_until, weights

import mpifgm
from mpifgm.runtime.drivers.launch import mpirun_command

pytestmark = pytest.mark.slow

LONG = f"{PACED} timing=lockstep stop.batches=700 checkpoint.every=0.2 sync.bits=4"


def start(out, words, sites=2):
    command = python("-m", "mpifgm", "run", "demo", *f"{SMALL} {words}".split(), "--sites", sites, "--out", out)
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_for_a_checkpoint(out, attempt=0):
    wait_until(
        lambda: any(int(path.name.split(".")[0]) > attempt * 10**6 for path in out.glob("checkpoints/*.rank-0.ckpt"))
    )


def test_signals_and_kills_lose_nothing(tmp_path):
    out = tmp_path / "run"
    with start(out, LONG) as job:
        wait_for_a_checkpoint(out)
        assert mpifgm.Run(out).summary()["status"] == "incomplete"  # read while it is being written
        ranks_of(job)[2].send_signal(signal.SIGTERM)
        assert job.wait(60) == 75 and "stopped by SIGTERM" in job.stderr.read()
    with start(out, LONG) as job:
        wait_for_a_checkpoint(out, 1)
        ranks = ranks_of(job)
        ranks[0].kill()
        assert job.wait(60) == 1 and not psutil.wait_procs(ranks.values(), 10)[1]
    killed = mpifgm.Run(out)
    assert killed.summary()["status"] == "incomplete" and len(killed.table("batches")) > 0
    with start(out, LONG) as job:
        assert job.wait(90) == 0
    assert same_model(out, simulate(tmp_path / "unbroken", f"{LONG} checkpoint.every=0 data.args.pause=0", 2).path)
    assert mpifgm.Run(out).table("batches")["batch"].tolist() == 2 * list(range(1, 351))


def test_a_stuck_site_is_named_and_ends_the_run_with_a_checkpoint(out):
    done = cli(
        "run",
        "demo",
        *PACED.split(),
        "data.args.hang_at=130",
        "site_timeout=3",
        "--sites",
        2,
        "--out",
        out,
    )
    assert done.returncode == 1 and "waiting for site 2" in done.stderr and "site 2 has been silent" in done.stderr
    hangs = [(out / f"hang-rank-{rank}.txt").read_text() for rank in range(3)]
    assert all("in the phase" in hang for hang in hangs) and "toys.py" in hangs[2]
    assert list(out.glob("checkpoints/*.rank-0.ckpt")) and mpifgm.Run(out).summary()["status"] == "failed"


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_the_run_goes_on_without_a_lost_site(out, how):
    words = f"{PACED} stop.batches=1050 checkpoint.every=0.3 fault_tolerance=true site_timeout=4"
    with start(out, words, sites=3) as job:
        wait_for_a_checkpoint(out)
        ranks = ranks_of(job)
        ranks[2].send_signal(how)
        assert job.wait(90) == 0 and "going on without it" in job.stderr.read()
    summary = mpifgm.Run(out).summary()
    assert (summary["status"], summary["lost_sites"]) == ("finished", [2]) and summary["accuracy"] > 0.9
    assert not psutil.wait_procs(ranks.values(), 10)[1]


def test_a_stopped_site_does_not_keep_the_users_own_mpirun_alive(out):
    command, environment = mpirun_command(3, fault_tolerant=True)
    words = f"{SMALL} {PACED} stop.batches=600 checkpoint.every=0.3 fault_tolerance=true site_timeout=3"
    command += python("-m", "mpifgm", "run", "demo", *words.split(), "--out", out)
    with subprocess.Popen([command[0], "--timeout", "100", *command[1:]], env=environment) as job:
        wait_for_a_checkpoint(out)
        ranks_of(job)[2].send_signal(signal.SIGSTOP)
        assert job.wait(90) == 0
    assert mpifgm.Run(out).summary()["lost_sites"] == [2]


OUTLASTS_RANK_0 = """
import atexit, os, time, psutil
atexit.register(lambda: time.sleep(1.5) or print("ended", rank))  # It takes longer than the alarm gives.
from mpifgm.transport import mpi
mpi._FINALIZING_SECONDS, world = 1, mpi.world()
first, rank = world.bcast(os.getpid()), world.rank
transport = mpi.MpiTransport()
if world.rank == 2:
    time.sleep(0.5)
    os.kill(os.getpid(), 9)
while not transport.lost:
    transport.wait(0.1)
while world.rank and psutil.pid_exists(first):
    time.sleep(0.1)
"""


def test_a_survivor_runs_its_exit_handlers_and_does_not_wait_for_ever_to_finalise():
    command, environment = mpirun_command(3, fault_tolerant=True)
    command += python("-c", OUTLASTS_RANK_0)
    said = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60).stdout
    assert "ended 0" in said and "ended 1" in said


SAVER_DIES = """
import os, torch, mpifgm
from mpifgm.runtime.site.closing import Closing
me, model = mpifgm.init(device="cpu"), torch.nn.Linear(1, 1)
if me.index == 0:
    Closing.save_model = lambda *_: os.kill(os.getpid(), 9)
with mpifgm.join(model, out="run", fault_tolerance=True) as site:
    model.bias.data += 1
    site.step()
"""


def test_another_site_saves_the_model_if_the_first_is_lost_in_the_farewell(tmp_path):
    command, environment = mpirun_command(3, fault_tolerant=True)
    subprocess.run([*command, *python("-c", SAVER_DIES)], env=environment, cwd=tmp_path, timeout=90)
    assert mpifgm.Run(tmp_path / "run").summary()["lost_sites"] == [1] and "bias" in weights(tmp_path / "run")
