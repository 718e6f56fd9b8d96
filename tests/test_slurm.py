"""The shipped job scripts, against whichever Slurm answers."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import PACED, ROOT, SMALL, cli, same_model, simulate, wait_until
from test_walkthroughs import commands_of, follow

import mpifgm


def slurm_answers():
    try:
        return bool(shutil.which("sbatch")) and not subprocess.run(["sinfo"], capture_output=True, timeout=5).returncode
    except subprocess.TimeoutExpired:
        return False


pytestmark = pytest.mark.skipif(not slurm_answers(), reason="no Slurm is running")


def submit(folder, options, script, words, **variables):
    """From a folder that holds neither the script nor the package."""
    environment = os.environ | variables | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = ["sbatch", "--parsable", "--cpus-per-task=1", *options.split(), script, *words.split()]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=True
    ).stdout.strip()


def wait_for(job):
    wait_until(lambda: not subprocess.run(["squeue", "-h", "-j", job], capture_output=True).stdout, 240)


@pytest.mark.parametrize("launcher", ["mpirun", "srun"])
def test_a_signalled_job_requeues_itself_and_loses_no_batch(tmp_path, launcher):
    words = f"{PACED} timing=lockstep checkpoint.every=0.3 stop.batches=700"
    job = submit(
        tmp_path,
        "--ntasks=3",
        ROOT / "slurm/cpu.sbatch",
        f"demo --out run {SMALL} {words}",
        LAUNCHER=launcher,
    )
    wait_until(lambda: list(tmp_path.glob("run/checkpoints/*.rank-0.ckpt")))
    subprocess.run(["scancel", "--batch", "--signal=USR1", job], check=True)
    wait_for(job)
    run = mpifgm.Run(tmp_path / "run")
    assert run.table("outcome", 0)["status"].tolist() == ["interrupted", "finished"]
    assert run.table("batches")["batch"].tolist() == 2 * list(range(1, 351))
    assert same_model(
        run.path, simulate(tmp_path / "unbroken", f"{words} checkpoint.every=0 data.args.pause=0", 2).path
    )


def test_the_gpu_scripts_placement_on_cpus(tmp_path):
    script = tmp_path / "job.sbatch"
    script.write_text((ROOT / "slurm/gpu.sbatch").read_text().replace("#SBATCH --gpus-per-node=4\n", ""))
    wait_for(submit(tmp_path, "--nodes=1 --ntasks-per-node=3", script, f"demo --out run {SMALL}", DEVICE="cpu"))
    summary = mpifgm.Run(tmp_path / "run").summary()
    assert (summary["status"], summary["sites"]) == ("finished", 1) and (tmp_path / "run/rank-2.h5").exists()


def test_a_job_of_two_tasks_dials_in_as_one_site(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    (tmp_path / "a.invite").write_text(cli("invite", tmp_path / "run", "a", "--address", address).stdout)
    job = submit(tmp_path, "--ntasks=2", ROOT / "slurm/site.sbatch", "a.invite device=cpu --out site")
    served = cli("serve", "demo", *SMALL.split(), "--out", tmp_path / "run", "--listen", address)
    wait_for(job)
    assert served.returncode == 0 and mpifgm.Run(tmp_path / "run").summary()["batches"] == 120
    # Beside each rank's log, the site keeps a record of the run, for summary and report.
    assert {log.name for log in tmp_path.glob("site/rank-*.h5")} == {"rank-0.h5", "rank-1.h5", "rank-1001.h5"}
    assert mpifgm.Run(tmp_path / "site").summary()["status"] == "finished"


def test_a_sweep_as_a_job_array(tmp_path):
    wait_for(
        submit(
            tmp_path,
            "--array=0-1",
            ROOT / "slurm/sweep.sbatch",
            f"demo seed=0,1 --simulate --out grid {SMALL}",
        )
    )
    assert [run.summary()["status"] for run in mpifgm.read_runs([tmp_path / "grid"])] == ["finished"] * 2


def test_the_walkthrough_of_your_own_script(tmp_path):
    blocks = [block for block in commands_of("walkthrough-script.md") if "sbatch" in block or "cp " in block]
    follow([block.replace("sbatch --wait", "sbatch --wait --ntasks=2") for block in blocks], tmp_path)
    assert mpifgm.Run(tmp_path / "runs/joined").summary()["status"] == "finished"
