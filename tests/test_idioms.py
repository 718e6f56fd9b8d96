"""A script either trains correctly or is told why it cannot. idioms.py has the scripts, and checks of its own."""

import os
import subprocess
import sys

import pytest
import torch
import toys
from safetensors.torch import load_file
from support import ROOT, TESTS, TOYS, cli, mpirun, python, same_model, simulate, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mpifgm
from mpifgm.api.watch import FinalCheck
from mpifgm.sync.replica import TensorReplica
from mpifgm.tensors.module import Tensors

pytestmark = pytest.mark.slow

SWAPPING = [f"swapping-{name}" for name in ("fgm", "fgm-sparse", "dms", "consensus", "periodic-sparse")]
PLAIN = [
    *SWAPPING,
    "autocasting",
    "restoring_the_best-all",
    "restoring_the_best-one",
    "stopped_while_showing",
    "scheduled_by_numpy",
    "sharpness_aware",
    "compiled-method",
    "compiled-wrapper",
    "compiled-script",
    "loading_between-all",
    "loading_between-one",
    "run_again",
    "copying",
    "taking_means-free",
    "taking_means-lockstep",
    "taking_means-serial",
    "own_checkpoint",
    "mixed_precision-broken",
    "constraining",
    "constraining-sparse",
    "new_optimisers-same",
    "new_optimisers-others",
]
OTHERS = ["adding_parameters-free", "adding_parameters-lockstep", "several_optimisers", "odd_tensors", "frozen_base"]
OTHERS += ["pruning", "pruning-sparse", "folding-inside", "folding-before"]
OTHERS += ["frozen_but_moved", "loading_last-head", "loading_last-clipping"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("idioms")
    done = mpirun(3, sys.executable, "-m", "mpi4py", TESTS / "idioms.py", root, timeout=400)
    (root / "stderr").write_text(done.stderr)
    assert done.returncode == 0, done.stderr[-4000:]
    return root


def equal(ours, theirs):
    return ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


@pytest.mark.parametrize("name", PLAIN + OTHERS)
def test_the_sites_end_with_the_same_weights(runs, name):
    assert equal(*(load_file(runs / f"{name}-{index}.safetensors") for index in range(2)))


@pytest.mark.parametrize("name", PLAIN)
def test_those_are_the_saved_ones_and_have_learnt(runs, name):
    saved, (x, y) = weights(runs / name), toys.blobs(9)[:]
    output = (x @ saved["0.weight"].T + saved["0.bias"]).relu() @ saved["2.weight"].T + saved["2.bias"]
    assert equal(saved, load_file(runs / f"{name}-1.safetensors")) and (output.argmax(1) == y).float().mean() > 0.9


@pytest.mark.parametrize(
    ("words", "times"),
    [
        ("The optimiser Slow keeps a second copy", 1),
        ("different values of extra", 1),
        ("call site.step()", 1),
        ("wrapped in DistributedDataParallel", 1),
        ("has replaced the script's weights", 4),
        ("such as teacher.0.weight", 1),
        ("has replaced its weights, which go whole", 3),
        ("keeps a constraint on 0.weight, 2.weight", 2),
        ("end with one site's values (the key statistics names buffers to average): 0.weight_mask", 2),
        ("changed the frozen", 1),
        ("Traceback", 0),
    ],
)
def test_what_cannot_work_is_named_and_nothing_else_is(runs, words, times):
    assert (runs / "stderr").read_text().count(words) == times


def test_a_final_model_that_is_far_from_a_sites_own_is_named_and_no_other_is(runs):
    parts = (runs / "stderr").read_text().split("== ")
    named = {part.split()[0] for part in parts if "far from this site's own" in part}
    assert named - {"loading_between-one"} == {"meaning_different_things"}  # There, site 1 may end before the load.


@pytest.mark.parametrize(("final", "is_named"), [(-0.02, False), (-2.0, True)])
def test_a_short_bias_is_not_called_far_only_because_it_is_near_zero(capsys, final, is_named):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 32), torch.nn.Linear(32, 3))
    torch.nn.init.constant_(model[1].bias, 0.01)
    look = FinalCheck(TensorReplica(Tensors(model)), [], speaks=True)
    torch.nn.init.constant_(model[1].bias, final)
    look.compare()
    assert ("1.bias" in capsys.readouterr().err) == is_named


def test_a_run_whose_sites_differ_leaves_no_model(runs):
    assert mpifgm.Run(runs / "stranger").summary()["status"] == "failed"
    assert not (runs / "stranger/model.safetensors").exists()


def test_the_best_weights_cost_no_bytes_if_every_site_loads_them(runs):
    sent = lambda name: set(mpifgm.Run(runs / name).table("messages", 0)["message"])  # noqa: E731
    assert not {"Weights", "Snapshot"} & sent("restoring_the_best-all") and "Weights" in sent("restoring_the_best-one")


def test_a_loop_with_mixed_precision_and_an_average_resumes_to_the_bit(runs):
    assert same_model(runs / "mixed_precision-broken", runs / "mixed_precision-unbroken")
    assert equal(*(load_file(runs / f"average-{name}-1.safetensors") for name in ("broken", "unbroken")))


def test_the_logs_go_on_after_a_scripts_own_checkpoint(runs):
    run = mpifgm.Run(runs / "own_checkpoint")
    assert set(run.table("batches")["attempt"]) == {0, 1} and run.summary()["batches"] == len(run.table("batches"))


def test_logged_values_reach_the_logs_the_summary_the_report_and_tensorboard(runs, tmp_path):
    run = mpifgm.Run(runs / "taking_means-free")
    assert run.table("metrics", 2).query("name == 'number'")["value"].tolist() == list(range(60))
    assert run.summary()["metrics"]["number"] == (19 + 59) / 2
    assert "logged-number.png" in cli("report", run.path, "--out", tmp_path / "a.png").stdout
    assert EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("number")[-1].value == (19 + 59) / 2


def test_a_straggler_is_named(runs):
    said = (runs / "stderr").read_text().partition("== straggling")[2]
    assert "site 2 is a straggler" in said and mpifgm.Run(runs / "straggling").summary()["waiting_share"] > 0.3


@pytest.mark.parametrize("ending", ["", "from mpi4py import MPI; MPI.Finalize()"], ids=["exit", "finalize"])
def test_a_script_may_have_a_second_block_with_or_without_another_init(tmp_path, ending):
    (tmp_path / "phases.py").write_text(f"""
import mpifgm, torch
me, model = mpifgm.init(), torch.nn.Linear(1, 1)
for phase in range(3):
    me = mpifgm.init() if phase == 2 else me
    with mpifgm.join(model, out=str(phase)) as site:
        model.bias.data += me.index
        site.step()
    print(f"{{phase}} {{model.bias.item()}}\\n", end="")
{ending}
""")
    done = mpirun(3, sys.executable, "phases.py", cwd=tmp_path)
    biases = [float(line.split()[1]) for line in sorted(set(done.stdout.splitlines()))]
    assert done.returncode == 0 and torch.tensor(biases).diff().tolist() == pytest.approx([1, 1], abs=1e-5), done.stderr


def test_torchrun_is_refused():
    command = python(ROOT / "examples/joined.py")
    done = subprocess.run(command, env=os.environ | {"WORLD_SIZE": "2"}, capture_output=True, text=True)
    assert done.returncode == 2 and "torchrun" in done.stderr and "Traceback" not in done.stderr


def test_a_compiled_model_with_a_frozen_layer_is_saved_under_plain_names_and_loads(out):
    simulate(out, f"data.name={TOYS}:blobs model.name={TOYS}:compiled_adapter save=trained")
    x, y = toys.blobs(9)[:]
    assert weights(out).keys() == {"1.weight", "1.bias"}
    assert (mpifgm.load(out).predict(x.numpy())["prediction"].astype(int) == y.numpy()).mean() > 0.85


@pytest.mark.parametrize("who", ["all", "one"])
def test_weights_that_are_loaded_between_two_batches_become_the_shared_ones(runs, who):
    loaded, final = load_file(runs / f"loading_between-{who}.safetensors"), weights(runs / f"loading_between-{who}")
    assert all(torch.allclose(final[name], values, atol=1e-3) for name, values in loaded.items())


def test_a_finished_script_goes_on_after_its_block_when_it_is_run_again(runs):
    assert [(runs / f"run_again.steps-{index}").read_text() for index in range(2)] == ["0 40\n40 40\n"] * 2
