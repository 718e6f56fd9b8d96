"""Sites of several ranks, under mpirun. groups.py has the scripts, and checks of its own."""

import subprocess
import sys

import pytest
import torch
from allpairspy import AllPairs
from safetensors.torch import load_file
from support import PROGRAM, SMALL, TESTS, cli, mpirun, python, same_model, simulate, weights

import mpifgm
from mpifgm.runtime.drivers.launch import mpirun_command

pytestmark = pytest.mark.slow

COMPARED = [f"training-{how}-{setting}" for how in ("ddp", "fsdp") for setting in ("exact", "sparsely", "factored")]
FREE = [f"training-{how}-{setting}" for how in ("ddp", "fsdp") for setting in ("default", "sparse")]


FEATURES = [
    ["auto", "dense", "factored", "sparse"],
    ["batchnorm", "embedding", "bf16", "frozen"],
    ["free", "lockstep", "serial"],
    ["ddp", "fsdp"],
    ["early", "away"],
]
PAIRS = [f"pair-{how}-{codec}-{kind}-{timing}-{event}" for codec, kind, timing, how, event in AllPairs(FEATURES)]


def launch(root, ranks, size, *scenarios, status=0):
    root.mkdir(exist_ok=True)
    done = mpirun(ranks, sys.executable, TESTS / "groups.py", root, size, *scenarios)
    assert done.returncode == status, done.stderr[-4000:]
    return done.stderr


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("groups")
    launch(root / "1", 3, 1, *(name.replace("ddp", "plain") for name in COMPARED[:3]))
    launch(root / "2", 5, 2, *COMPARED, *FREE, *PAIRS, "stopping", "restoring_the_best", "resuming-ddp", status=75)
    launch(root / "2", 5, 2, "resumed-ddp", "resuming-fsdp", status=75)
    launch(root / "2", 5, 2, "resumed-fsdp")
    return root


def plain(runs, name):
    return runs / "1" / name.replace("fsdp", "plain").replace("ddp", "plain")


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_two_ranks_with_half_the_batch_each_match_one(runs, how):
    ours, theirs = weights(runs / f"2/training-{how}-exact"), weights(runs / "1/training-plain-exact")
    assert ours.keys() == theirs.keys() and all(torch.allclose(ours[key], theirs[key], atol=1e-5) for key in ours)


@pytest.mark.parametrize("name", [*COMPARED, *FREE, *PAIRS, "stopping"])
def test_every_rank_ends_with_the_saved_model(runs, name):
    saved = weights(runs / "2" / name)
    for shard in range(4):
        own = load_file(runs / f"2/{name}-{shard}.safetensors")
        assert own.keys() <= saved.keys() and len(own) >= 5 and all(torch.equal(own[key], saved[key]) for key in own)


@pytest.mark.parametrize("name", COMPARED)
def test_the_bytes_between_sites_do_not_grow_with_their_ranks(runs, name):
    ours, theirs = (mpifgm.Run(path).summary()["bytes_total"] for path in (runs / "2" / name, plain(runs, name)))
    assert ours < 1.1 * theirs


def test_each_rank_has_a_log_and_the_summary_and_report_are_by_site(runs, tmp_path):
    run = mpifgm.Run(runs / "2/training-fsdp-default")
    assert (run.summary()["sites"], run.summary()["batches"], run.summary()["metrics"]) == (2, 48, {"step": 23})
    assert [run.about(rank)["site"] for rank in range(1, 5)] == [1, 1, 2, 2] and run.rank_of(2) == 3
    assert run.table("batches").groupby("rank").size().tolist() == [24] * 4
    assert cli("report", run.path, "--out", tmp_path / "a.html").returncode == 0


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_a_resumed_run_equals_an_unbroken_one(runs, how):
    assert same_model(runs / f"2/resuming-{how}", runs / f"2/resuming-{how}-unbroken")
    assert mpifgm.Run(runs / f"2/resuming-{how}").table("batches", 2)["batch"].tolist() == list(range(1, 17))


def test_sharded_weights_that_are_loaded_last_are_the_final_ones(runs):
    first, second = (load_file(runs / f"2/best-{shard}.safetensors") for shard in (0, 2))
    final = weights(runs / "2/restoring_the_best")
    assert all(torch.allclose(final[key], (first[key] + second[key]) / 2, atol=1e-6) for key in final)


def test_the_ranks_of_a_host_are_a_site_which_weighs_by_its_size(tmp_path):
    launch(tmp_path, 5, "host", "weighing", "training-fsdp-sparse", "training-fsdp-factored")
    assert weights(tmp_path / "weighing")["weight"].item() == pytest.approx((3 * 4 + 12) / 4)


@pytest.mark.parametrize(("fault", "words"), [("raising", "rank 4 failed: KeyError"), ("unwrapped", "Wrap the model")])
def test_a_fault_in_one_rank_ends_all_and_is_named(tmp_path, fault, words):
    assert launch(tmp_path, 5, 2, f"failing-{fault}", status=1).count(words) == 1
    assert not (tmp_path / f"failing-{fault}/model.safetensors").exists()


@pytest.mark.parametrize("timing", ["free", "lockstep"])
def test_ranks_with_different_numbers_of_batches_are_told_so(tmp_path, timing):
    assert "the loop has ended at 1 of its site's 2 ranks" in launch(tmp_path, 3, 2, f"uneven-{timing}", status=1)


def test_the_run_goes_on_without_the_site_of_a_killed_rank(tmp_path):
    command, environment = mpirun_command(5, fault_tolerant=True)
    command += python(TESTS / "groups.py", tmp_path, 2, "failing-tolerated")
    environment["PYTHONPATH"] = str(TESTS)
    said = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120).stderr
    summary = mpifgm.Run(tmp_path / "failing-tolerated").summary()
    assert (summary["status"], summary["lost_sites"]) == ("finished", [2]) and "site 2 has lost its rank" in said, said


def test_the_command_line_with_two_ranks_a_site_matches_one_with_twice_the_batch(tmp_path):
    words = "timing=lockstep sync.bits=32 optimizer.name=sgd optimizer.lr=0.1"
    done = mpirun(5, *PROGRAM, "run", "demo", *f"{SMALL} {words} ranks_per_site=2".split(), "--out", tmp_path / "a")
    assert done.returncode == 0, done.stderr
    ours, theirs = weights(tmp_path / "a"), weights(simulate(tmp_path / "b", f"{words} data.batch_size=32", 2).path)
    assert all(torch.allclose(ours[key], theirs[key], atol=1e-5) for key in ours)


def test_ranks_that_make_no_whole_sites_are_refused_once(tmp_path):
    assert launch(tmp_path, 4, 2, status=2).count("Start 3 or 5") == 1
