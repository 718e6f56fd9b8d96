"""Runs under a real mpirun. Most share one launch."""

import json
import os
import subprocess
import sys
import time
from collections import defaultdict

import contract
import pytest
from support import PACED, PROGRAM, PROTOCOLS, TESTS, TOYS, cli, mpirun, python, same_model, simulate, weights

import mpifgm
from mpifgm.runtime.drivers.launch import mpirun_command
from mpifgm.transport.base import instant_network

pytestmark = pytest.mark.slow

SITES = 3
REPEATABLE = {
    f"{name}-{timing}": f"{words} timing={timing} stop.batches=60"
    for name, words in PROTOCOLS.items()
    for timing in ("lockstep", "serial")
    if timing == "lockstep" or name in ("fgm-safe", "fgm-sparse", "dms", "async", "consensus", "elm-exact")
}
REPEATABLE["delayed"] = "timing=lockstep network.delay=4 data.rates=skewed data.warmup=50"
FREE = {f"{name}-free": f"{words} checkpoint.every=0.05" for name, words in PROTOCOLS.items()}
BALLAST = f"model.name={TOYS}:ballast optimizer.name=sgd sync.bits=32 sync.low_rank=0"
MEBIBYTES = defaultdict(lambda: 4, fgm=64)
LARGE = {
    name: f"{BALLAST} protocol.name={name} protocol.{key} stop.batches={SITES} checkpoint.every=0 "
    f"model.args.values={(MEBIBYTES[name] << 20) // 4}"
    for name, key in {
        **dict.fromkeys(("fgm", "dms", "gm", "fda"), "threshold=1e-12"),
        **dict.fromkeys(("periodic", "async", "consensus"), "period=1"),
    }.items()
}
STREAM = f"data.name={TOYS}:stream"
OTHERS = {
    "growing": f"model.name=elm stop.batches=600 data.name={TOYS}:widening "
    "data.args.changes=[[1,3,6,2],[2,3,5,4],[3,40,9,3]]",
    "slow": f"{STREAM} data.args.pause=0.05 data.args.slow_site=2 stop.batches=480 site_timeout=3 protocol.name=async",
}


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    root = tmp_path_factory.mktemp("mpi")
    jobs = [{"out": f"{root}/{name}/{{rank}}", "words": words} for name, words in (REPEATABLE | FREE | OTHERS).items()]
    jobs += [{"out": f"{root}/large-{name}", "words": words, "synchronous": True} for name, words in LARGE.items()]
    jobs += [{"out": f"{root}/preset", "preset": "consensus"}]
    (root / "jobs.json").write_text(json.dumps(jobs))
    counting = {
        "OMPI_MCA_pml": "ob1,monitoring",
        "OMPI_MCA_pml_monitoring_enable": "2",
        "OMPI_MCA_pml_monitoring_enable_output": "3",
        "OMPI_MCA_pml_monitoring_filename": f"{root}/counted",
    }
    done = mpirun(
        SITES + 1,
        sys.executable,
        "-m",
        "mpi4py",
        TESTS / "many_runs.py",
        root / "jobs.json",
        environment=counting,
        timeout=500,
    )
    assert done.returncode == 0 and "MPI_ABORT" not in done.stderr, done.stderr[-3000:]
    return root


@pytest.mark.parametrize("name", REPEATABLE)
def test_mpi_with_a_folder_for_each_rank_equals_the_simulator_bit_for_bit(launched, out, name):
    simulated, real = (
        simulate(out, REPEATABLE[name], SITES).summary(),
        mpifgm.Run(launched / name / "0").summary(),
    )
    assert same_model(out, launched / name / "0")
    for field in ("rounds", "subrounds", "bytes_up", "bytes_down", "bytes_peer", "bytes_control", "accuracy"):
        assert simulated[field] == real[field]


@pytest.mark.parametrize("name", FREE)
def test_free_runs_finish_with_every_message_drained_and_counted(launched, name):
    for log in (launched / name).glob("[1-9]/rank-*.h5"):
        os.link(log, launched / name / "0" / log.name)
    run = mpifgm.Run(launched / name / "0")
    messages, summary = run.table("messages"), run.summary()
    assert (
        set(run.table("outcome")["status"]) == {"finished"} and summary["batches"] == len(run.table("batches")) == 120
    )
    assert messages.query("sent")["bytes"].sum() == messages.query("not sent")["bytes"].sum() == summary["bytes_total"]
    last = run.table("batches", 1).iloc[-1]
    assert last["compute_seconds"] > 0 and last["transfer_seconds"] > 0
    assert last.filter(like="_seconds").sum() <= last["seconds"]


@pytest.mark.parametrize("name", LARGE)
def test_large_payloads_with_every_send_synchronous(launched, name):
    summary = mpifgm.Run(launched / f"large-{name}").summary()
    assert (
        summary["status"] == "finished" and summary["bytes_up"] + summary["bytes_peer"] > SITES * MEBIBYTES[name] << 20
    )


def test_bytes_total_is_open_mpis_own_count(launched):
    lines = [line.split() for path in launched.glob("counted*") for line in path.read_text().splitlines()]
    if not lines:
        pytest.skip("this MPI does not count its bytes")
    runs = [mpifgm.Run(log.parent) for log in launched.rglob("rank-0.h5")]
    # To the byte, so that the large runs cannot hide a miscount in the small ones.
    assert sum(run.summary()["bytes_total"] for run in runs) == sum(int(line[3]) for line in lines if line[0] == "E")


def test_sites_grow_together(launched):
    final = weights(launched / "growing/0")
    assert (final["A"].shape, final["beta"].shape) == ((9, 8), (8, 4))


def test_a_slow_site_finishes_and_under_async_holds_nobody_up(launched):
    assert mpifgm.Run(launched / "slow/0").summary()["batches"] == 480
    pushes = mpifgm.Run(launched / "slow/0").table("events").query("kind == 'staleness'")
    assert pushes["site"].iloc[-1] == 2


def test_the_consensus_preset(launched):
    assert mpifgm.Run(launched / "preset").summary()["accuracy"] >= 0.95


def test_the_transport_contract_in_memory():
    parts = [contract.everyone_sends_at_once(end) for end in instant_network(3)]
    while parts:
        parts = [part for part in parts if next(part, "done") != "done"]


def test_the_transport_contract_under_mpi():
    pytest_command = [
        sys.executable,
        "-m",
        "mpi4py",
        "-m",
        "pytest",
        "--only-mpi",
        "-x",
        "-p",
        "no:cacheprovider",
    ]
    done = mpirun(3, *pytest_command, TESTS / "mpi")
    assert done.returncode == 0 and done.stdout.count(" passed") == 3, done.stdout[-3000:]


def test_the_demo_from_the_command_line(out):
    done = cli("run", "demo", "--sites", 2, "--out", out)
    assert done.returncode == 0 and "accuracy" in done.stdout and "\r" not in done.stderr
    (summary,) = json.loads(cli("summary", out, "--json").stdout)
    assert summary["accuracy"] >= 0.95 and summary["sites"] == 2
    about = mpifgm.Run(out).about(1)
    assert about["threads"] >= 1 and about["device"] and about["versions"]["torch"]


def test_a_foreign_launcher_or_a_single_rank_is_refused(out):
    done = cli("run", "demo", "--out", out, env=os.environ | {"SLURM_STEP_NUM_TASKS": "3"})
    assert done.returncode == 2 and "do not match" in done.stderr
    done = mpirun(1, *PROGRAM, "run", "demo", "--out", out)
    assert done.returncode == 2 and "mpirun -n k+1" in done.stderr and not out.exists()


def test_bad_data_under_mpirun_is_one_message_and_status_2(out):
    done = mpirun(3, *PROGRAM, "run", "demo", "data.name=table", f"data.path={out}-{{site}}.csv", "--out", out)
    assert done.returncode == 2 and done.stderr.count("mpifgm:") == 1 and "does not exist" in done.stderr
    assert "Traceback" not in done.stderr and not out.exists()


@pytest.mark.parametrize(("batch", "where"), [(0, "in set-up"), (140, "at its batch 141")])
def test_one_rank_raises_and_all_end(out, batch, where):
    command, environment = mpirun_command(3)
    words = f"run demo {PACED} data.args.fail_at={batch} stop.batches=100000 --out {out}"
    command += python("-m", "mpifgm", *words.split())
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        assert any(f"rank 2 failed {where}: ValueError: the sensor is unplugged" in line for line in process.stderr)
        said = time.monotonic()
        process.communicate(timeout=10)
    assert process.returncode == 1 and time.monotonic() - said < 10
    assert not batch or mpifgm.Run(out).summary()["status"] == "failed"


def test_mpirun_starts_where_a_killed_one_had_its_process_id(tmp_path):
    command, environment = mpirun_command(1)
    leftovers = 'mkdir "$TMPDIR/ompi.$$" && cd "$_" && for end in "" .$$; do echo old > pmix.$HOSTNAME.tool$end; done'
    script = f'{leftovers} && exec "$@"'
    done = subprocess.run(["bash", "-c", script, "-", *command, "true"], env=environment | {"TMPDIR": str(tmp_path)})
    assert done.returncode == 0
