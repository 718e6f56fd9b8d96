"""Scripts for torchrun under `mpifgm launch`, with no line changed."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from ddp_script import accuracy, build
from relay import free_port
from safetensors.torch import load_file
from support import PROGRAM, TESTS, cli, mpirun, python, wait_until, weights
from test_serving import Cluster

import mpifgm

SCRIPT = TESTS / "ddp_script.py"
OPENING = """
import torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
dist.init_process_group("gloo")
rank, model = dist.get_rank(), torch.nn.Linear(4, 1, bias=False)
"""


def launch(folder, *words, sites=2, ranks=1):
    options = "--out", folder / "run", "--nproc-per-node", ranks
    return mpirun(1 + sites * ranks, sys.executable, "-m", "mpifgm", "launch", *options, *words, cwd=folder)


def launch_text(folder, text, **how):
    (folder / "script.py").write_text(text)
    return launch(folder, "script.py", **how)


def told(folder, size):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]


def saved(folder):
    return torch.load(folder / "own.pt")["model"]


def score(state):
    (model := build()).load_state_dict(state)
    return accuracy(model)


def is_the_runs_model(folder):
    return all(torch.equal(value, weights(folder / "run")[name]) for name, value in saved(folder).items())


def test_one_command_takes_the_place_of_torchrun_and_the_scripts_own_checkpoint_resumes_it(tmp_path):
    command = python("-m", "mpifgm", "launch", "--sites", 2, "--out", "run", SCRIPT, ".", "--epochs", 4)
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, b"done\rand no end of line"), done.stderr
    first, second = told(tmp_path, 2)
    assert [second[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")] == [1, 2, 1, 2]
    assert first["scores"] == second["scores"] and is_the_runs_model(tmp_path)
    assert b"warning" not in done.stderr

    assert launch(tmp_path, SCRIPT, ".", "--epochs", 8).returncode == 0
    assert told(tmp_path, 2)[1]["first"] == 4 and score(saved(tmp_path)) > 0.89
    assert mpifgm.Run(tmp_path / "run").summary()["batches"] == 2 * 8 * 44


@pytest.mark.parametrize(
    ("ranks", "does"),
    [(1, "alone,average,in a batch,workers"), (2, "alone,hook"), pytest.param(2, "in a batch", marks=pytest.mark.slow)],
)
def test_the_habits_of_real_scripts_work_and_cost_little(tmp_path, ranks, does):
    done = launch(tmp_path, SCRIPT, ".", "--does", does, ranks=ranks)
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr[-3000:]
    assert score(saved(tmp_path)) > 0.86 and is_the_runs_model(tmp_path)
    assert len({json.dumps(each["scores"]) for each in told(tmp_path, 2 * ranks)}) == 1
    summary = mpifgm.Run(tmp_path / "run").summary()
    assert summary["rounds"] < 0.6 * summary["batches"] / 2, "a read at every batch makes no round of its own"


@pytest.mark.parametrize("then", ["", "dist.barrier()"])
def test_what_rank_0_alone_saves_holds_the_last_batch_of_a_slow_site(tmp_path, then):
    text = f"""{OPENING}
import time
torch.nn.init.zeros_(model.weight)
wrapped, optimizer = DDP(model), torch.optim.SGD(model.parameters(), 1.0)
for step in range(3):
    time.sleep(0.4 * rank)
    optimizer.zero_grad()
    wrapped(-torch.eye(4)[step if rank else 3]).backward()
    optimizer.step()
if rank == 0:
    torch.save(model.state_dict(), "own.pt")
{then}
"""
    assert launch_text(tmp_path, text).returncode == 0
    assert torch.load(tmp_path / "own.pt")["weight"].tolist() == [[0.5, 0.5, 0.5, 1.5]]


def test_weights_that_the_script_has_put_there_are_what_it_saves(tmp_path):
    text = f"""{OPENING}
wrapped, optimizer = DDP(model), torch.optim.SGD(model.parameters(), 0.1)
for step in range(12):
    wrapped(torch.ones(4) * rank).backward()
    optimizer.step()
model.weight.data.fill_(7)
dist.barrier()
model.eval()
torch.save(model.state_dict(), f"{{rank}}.pt")
"""
    assert launch_text(tmp_path, text).returncode == 0
    assert all(torch.load(tmp_path / f"{rank}.pt")["weight"].eq(7).all() for rank in range(2))


STEPPING = """
torch.nn.init.zeros_(model.weight)
wrapped, optimizer = DDP(model), torch.optim.SGD(model.parameters(), 1.0)
def step(count=1, wrapped=wrapped, optimizer=optimizer):
    for _ in range(count):
        optimizer.zero_grad()
        wrapped(-torch.eye(4)[rank]).backward()
        optimizer.step()
def keep(weight):
    torch.save(weight.detach().flatten()[:2].tolist(), f"{rank}.pt")
"""
READS = {
    "uneven inputs": (
        "for _ in range(2):\n with wrapped.join(): step(1 + rank)\n model.eval()\n model.train()\nkeep(model.weight)",
        [1, 2],
    ),
    "uneven inputs, read by one": (
        "with wrapped.join(): step(1 + 2 * rank)\nrank or keep(model.state_dict()['weight'])",
        [0.5, 1.5],
    ),
    "a copy": ("import copy\nstep(3)\nkeep(copy.deepcopy(model).weight)", [1.5, 1.5]),
    "a compiled forward pass": (
        "step(3)\nwith torch.no_grad(): keep(torch.compile(wrapped, backend='eager')(torch.eye(4)))",
        [1.5, 1.5],
    ),
    "a save at every batch": (
        "for _ in range(6):\n step()\n rank or torch.save(model.state_dict(), 'a.pt')\n dist.barrier()\n"
        "keep(torch.load('a.pt')['weight'])",
        [3, 3],
    ),
    "a second wrapping": (
        "step(3)\ntorch.nn.init.constant_(model.weight, 5 + rank)\nDDP(model)\nkeep(model.weight)",
        [5, 5],
    ),
    "a network that is frozen between batches": (
        "other = torch.nn.Linear(4, 1, bias=False)\ntorch.nn.init.zeros_(other.weight)\n"
        "second = DDP(other), torch.optim.SGD(other.parameters(), 1.0)\nother.requires_grad_(False)\n"
        "for _ in range(3):\n step()\n other.requires_grad_(True)\n step(1, *second)\n other.requires_grad_(False)\n"
        "step()\nkeep(other.state_dict()['weight'])",
        [1.5, 1.5],
    ),
}


@pytest.mark.parametrize("name", READS)
def test_each_way_of_reading_gives_the_mean_of_all_training(tmp_path, name):
    text, expected = READS[name]
    done = launch_text(tmp_path, OPENING + STEPPING + text)
    assert done.returncode == 0, done.stderr[-3000:]
    assert [torch.load(file) for file in tmp_path.glob("[01].pt")] in ([expected], [expected] * 2)


def test_a_small_edit_stays_while_the_rest_is_shared_and_a_site_has_a_barrier_of_its_own(tmp_path):
    text = f"""{OPENING.replace("bias=False", "bias=True")}{STEPPING}
groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
step(3)
model.bias.data.fill_(7)
rank or torch.save(model.state_dict(), "own.pt")
dist.barrier(groups[rank // 2])
"""
    assert launch_text(tmp_path, text, ranks=2).returncode == 0
    own = torch.load(tmp_path / "own.pt")
    assert (own["weight"].tolist(), own["bias"].item()) == ([[0.75] * 4], 7)


def test_the_collectives_give_what_they_give_under_torchrun(tmp_path):
    script = TESTS / "collectives_script.py"
    (real := tmp_path / "real").mkdir()
    port = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "4", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen(python(script, real), env=os.environ | port | {"RANK": str(n)}) for n in range(4)]
    assert [rank.wait(60) for rank in ranks] == [0] * 4
    done = launch(tmp_path, script, ".", ranks=2)
    assert done.returncode == 0, done.stderr[-3000:]
    assert told(tmp_path, 4) == told(real, 4)


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        (f"{OPENING}from torch.distributed.fsdp import fully_shard; fully_shard(model)", 2, "FSDP"),
        ("import torch; torch.multiprocessing.spawn(print)", 2, "starts its own ranks"),
        (f"{OPENING}dist.send(torch.ones(1), 1 - rank)", 2, "rank to rank"),
        (f"{OPENING}dist.barrier() if rank else dist.all_reduce(torch.ones(1))", 1, "same collectives"),
        (f"{OPENING}dist.all_reduce(torch.ones(1))", 0, "trained no model"),
        ("import torch; torch.optim.SGD([torch.ones(1)], 1).step()", 2, "each site would train alone"),
        (f"{OPENING}wrapped = DDP(model)\nwhile True: wrapped(torch.ones(4)); model.weight.data += 1", 2, "Optimizer"),
    ],
)
def test_what_cannot_work_gets_one_message(tmp_path, text, status, words):
    done = launch_text(tmp_path, text)
    assert (done.returncode, done.stderr.count(words)) == (status, 1) and "Traceback" not in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--sites 2 absent.py", "absent.py is no file"),
        (f"{SCRIPT}", "Say where the sites are"),
        (f"--sites 2 --set timing=serial {SCRIPT}", "timing"),
        (f"--sites 2 --set stop.batches=5 {SCRIPT}", "Remove stop.batches"),
        (f"--nnodes 2 --node_rank 0 {SCRIPT}", "Name the nodes with --hosts"),
        (f"--sites 2 --env NOT_SET_HERE {SCRIPT}", "not set here"),
        (f"--hosts a,b --min-sites 3 {SCRIPT}", "at most the number of --hosts"),
        (f"--hosts=-oProxyCommand=x {SCRIPT}", "ssh"),
    ],
)
def test_a_command_that_cannot_work_is_refused(words, said):
    done = cli("launch", *words.split())
    assert done.returncode == 2 and said in done.stderr


def test_the_scripts_own_error_ends_every_rank_and_is_shown_as_python_shows_it(tmp_path):
    done = launch(tmp_path, SCRIPT, ".", "--does", "fail")
    assert done.returncode == 1 and done.stderr.count("Traceback") == 1 and "runpy" not in done.stderr
    assert "rank 2 failed at its batch" in done.stderr and "a slip of the script's own" in done.stderr


@pytest.mark.slow
def test_dear_collectives_and_the_same_data_at_every_site_are_named(tmp_path):
    done = launch(tmp_path, SCRIPT, ".", "--epochs", 1, "--does", "dear,same data")
    line = next(n for n, text in enumerate(SCRIPT.read_text().splitlines(), 1) if "the dear line" in text)
    warnings = mpifgm.Run(tmp_path / "run").summary()["warnings"]
    assert done.returncode == 0 and len(warnings) == 2
    assert "same data" in warnings[0] and f"ddp_script.py:{line}," in warnings[1]

    for log in (tmp_path / "run").glob("rank-[12].h5"):
        log.unlink()
    assert cli("report", tmp_path / "run", "--out", tmp_path / "a.html").returncode == 0
    page = (tmp_path / "a.html").read_text()
    assert page.index("same data") < page.index("would take one site") < page.index("time went") and "ψ" not in page


@pytest.mark.slow
def test_a_live_job_is_exported_and_ctrl_c_keeps_its_model_and_leaves_no_process(tmp_path):
    command = [*PROGRAM, "launch", "--sites", "2", "--out", "run", SCRIPT, ".", "--epochs", "999", "--pause", "0.005"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as job:
        try:
            wait_until((tmp_path / "own.pt").exists)
            members = psutil.Process(job.pid).children(recursive=True)
            assert cli("export", "run", "live.safetensors", cwd=tmp_path).returncode == 0
        finally:
            job.send_signal(signal.SIGINT)
        said = job.communicate(timeout=60)[1]
    assert job.returncode == 75 and not psutil.wait_procs(members, 5)[1], said
    assert all(line.startswith(("mpifgm: ", "batches ")) for line in said.splitlines()), said
    assert cli("export", "run", "stopped.safetensors", cwd=tmp_path).returncode == 0
    assert min(score(load_file(tmp_path / f"{name}.safetensors")) for name in ("live", "stopped")) > 0.7
    assert "interrupted" in cli("status", tmp_path / "run").stdout


@pytest.mark.slow
def test_sites_with_invitations_are_one_job_of_any_sizes(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.invite("a", "b")
        words = "-m mpifgm launch --invite {0}.invite --out {0} --nproc-per-node {1} {2} . --does workers"
        sites = [
            cluster.start(name, python(*words.format(name, n, SCRIPT).split())) for name, n in (("a", 2), ("b", 1))
        ]
        cluster.finish(cluster.serve(""), *sites)
    places = [(each["RANK"], each["LOCAL_RANK"], each["LOCAL_WORLD_SIZE"]) for each in told(tmp_path, 3)]
    assert places == [(0, 0, 2), (1, 1, 2), (2, 0, 1)]
    assert score(saved(tmp_path)) > 0.87 and is_the_runs_model(tmp_path)
