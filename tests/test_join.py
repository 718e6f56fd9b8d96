import difflib
import subprocess
import sys

import pytest
import torch
import toys
from safetensors.torch import load_file
from support import ROOT, TESTS, mpirun, python, same_model, weights

import mpifgm
from mpifgm.api.loop import Metrics


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    root = tmp_path_factory.mktemp("loops")
    done = mpirun(4, sys.executable, "-m", "mpi4py", TESTS / "loops.py", root)
    assert done.returncode == 0, done.stderr[-4000:]
    (root / "stderr").write_text(done.stderr)
    return root


@pytest.mark.parametrize("name", ["uneven", "fgm", "periodic", "consensus", "by-hand"])
def test_every_site_ends_with_the_saved_model(loops, name):
    saved = weights(loops / name)
    for index in range(2):
        own = load_file(loops / f"{name}-{index}.safetensors")
        assert own.keys() == saved.keys() and all(torch.equal(own[key], saved[key]) for key in own)


def test_unequal_loops_learn(loops):
    model, (x, y) = toys.Awkward().eval(), toys.blobs(9)[:]
    model.load_state_dict(weights(loops / "uneven"))
    assert (model(x).argmax(1) == y).float().mean() > 0.9 and mpifgm.Run(loops / "uneven").summary()["batches"] == 85


def test_one_site_stops_all(loops):
    assert mpifgm.Run(loops / "by-hand").summary()["stop_reason"] == "site.stop()"
    assert 0.9 < weights(loops / "by-hand")["bias"].item() < 2


def test_a_resumed_loop_equals_an_unbroken_one(loops):
    assert same_model(loops / "broken", loops / "unbroken")


def test_failures_are_named(loops):
    said = (loops / "stderr").read_text()
    assert "rank 1 has weight float32[2, 3] where rank 2 has weight float32[3, 3]" in said
    assert "rank 2 failed at its batch 6: KeyError: 'a bug'" in said and not (loops / "mismatched").exists()


@pytest.mark.slow
def test_the_example_differs_in_five_lines_and_runs_either_way(tmp_path):
    plain, joined = ((ROOT / "examples" / name).read_text().splitlines()[1:] for name in ("plain.py", "joined.py"))
    assert sum(line.startswith("+ ") and len(line) > 2 for line in difflib.ndiff(plain, joined)) == 5
    alone, single = (
        subprocess.run(python(ROOT / "examples" / name), cwd=tmp_path, capture_output=True, text=True)
        for name in ("joined.py", "plain.py")
    )
    assert alone.stdout == single.stdout and "training alone" in alone.stderr
    together = mpirun(3, sys.executable, ROOT / "examples/joined.py", cwd=tmp_path)
    first, second = together.stdout.splitlines()
    assert together.returncode == 0 and first == second and float(first.split()[1]) > 0.95


@pytest.mark.parametrize(("last", "is_doubted"), [(0.9, False), (3.0, True), (float("nan"), True)])
def test_a_logged_loss_that_ends_far_above_its_start_is_doubted(last, is_doubted, capsys):
    metrics = Metrics(lambda *_: None)
    for batch in range(20):
        metrics.add({"train_loss": 1.0 if batch < 10 else last, "lr": 10.0**batch}, batch)
    metrics.write(everything=True)
    metrics.say_doubts(1)
    assert capsys.readouterr().err.count("warning") == is_doubted


def test_a_model_that_is_given_another_type_inside_the_block_ends_as_the_shared_one(tmp_path):
    text = """
import mpifgm, torch
from ddp_script import build, digits
me, (x, y) = mpifgm.init(), digits()
optimizer = torch.optim.Adam((model := build()).parameters(), 3e-3)
with mpifgm.join(model, optimizer, out="run"):
    for rows in torch.randint(1400, (21, 32)):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    model.double()
torch.save(model.state_dict(), f"{me.index}.pt")
"""
    done = mpirun(3, sys.executable, "-c", text, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    final = {name: values.double() for name, values in weights(tmp_path / "run").items()}
    torch.testing.assert_close(
        [torch.load(tmp_path / f"{index}.pt") for index in range(2)], [final] * 2, rtol=0, atol=0
    )


OF_TWO_SPEEDS = """
import sys, time, torch, mpifgm
me = mpifgm.init()
torch.manual_seed(0)
model = torch.nn.Linear(64, 64)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
torch.manual_seed(me.index)
with mpifgm.join(model, optimizer, out=sys.argv[1], stop={"batches": 800}, data={"rates": sys.argv[2]}):
    for _ in range(int(sys.argv[3])):
        optimizer.zero_grad()
        (model(x := torch.randn(8, 64)) - x).square().mean().backward()
        optimizer.step()
        time.sleep(0.04 if me.index else 0.01)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rates", "loop", "least", "most"), [("auto", 800, 500, 700), ("auto", 500, 500, 500), ("uniform", 800, 400, 400)]
)
def test_a_fast_script_takes_batches_over_from_a_slow_one_unless_the_rates_are_set(out, rates, loop, least, most):
    done = mpirun(3, sys.executable, "-c", OF_TWO_SPEEDS, out, rates, loop)
    assert done.returncode == 0, done.stderr[-3000:]
    fast, slow = (len(mpifgm.Run(out).table("batches", rank)) for rank in (1, 2))
    assert fast + slow == 800
    assert least <= fast <= most
