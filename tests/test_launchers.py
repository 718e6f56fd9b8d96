"""Launchers that are not here, by what their own documentation says that they do."""

import os
import subprocess
import sys

import pytest

from mpifgm import cli
from mpifgm.runtime.drivers import launch


@pytest.fixture
def launched(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "PMI_", "OMPI_COMM"))]:
        monkeypatch.delenv(name)
    return lambda **variables: [monkeypatch.setenv(name, value) for name, value in variables.items()]


def test_ranks_that_mpich_started_with_a_port_do_not_train_alone(launched, monkeypatch):
    launched(PMI_PORT="host:1", PMI_ID="2", MPI_LOCALNRANKS="3")
    world = type("World", (), {"Get_size": lambda: 1})
    monkeypatch.setattr(launch, "_mpi", lambda: type("Mpi", (), {"world": lambda: world, "library": lambda: "X"}))
    with pytest.raises(launch.Refusal, match="started 3 ranks"):
        launch.start_mpi()


def test_a_shell_from_srun_may_simulate(launched, out):
    launched(SLURM_STEP_NUM_TASKS="4", SLURM_PTY_PORT="1")
    assert cli.main(["run", "demo", "stop.batches=8", "threads=1", "--sites=2", "--simulate", f"--out={out}"]) == 0


def test_a_signal_gets_past_an_mpirun_that_is_a_shell_script():
    rank = "import signal, time; signal.signal(signal.SIGUSR1, lambda *_: exit(75)); print(flush=True); time.sleep(20)"
    with subprocess.Popen(["sh", "-c", '"$0" -c "$1"; exit $?', sys.executable, rank], stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        launch._ask_for_a_checkpoint(job)
        assert job.wait() == 75
