"""Models of every sort, stopping, thresholds and budgets, in the simulator."""

import runpy

import numpy as np
import pytest
import torch
import toys
from support import ROOT, TOYS, configure, simulate, simulator, weights

import mpifgm
from mpifgm.compression.dense import raw
from mpifgm.compression.update import Update
from mpifgm.errors import RunError
from mpifgm.learning import learners
from mpifgm.learning.config import ModelConfig, OptimizerConfig
from mpifgm.learning.networks import LeNet
from mpifgm.protocols import fda
from mpifgm.runtime.drivers.simulator import Conditions
from mpifgm.sync.replica import TensorReplica
from mpifgm.tensors.module import Tensors

BLOBS = f"data.name={TOYS}:blobs"


def test_lenet_has_the_thesis_size():
    assert sum(parameter.numel() for parameter in LeNet().parameters()) == 857_738


def test_the_benchmarks_faster_lenet_has_the_same_outputs_and_gradients():
    torch.manual_seed(0)
    plain, spectral = LeNet(), runpy.run_path(str(ROOT / "benchmarks/spectral_lenet.py"))["lenet"]()
    spectral.load_state_dict(plain.state_dict())
    x, results = torch.randn(3, 1, 28, 28), []
    for model in (plain, spectral):
        torch.manual_seed(0)
        outputs = model(x)
        results.append([outputs, *torch.autograd.grad(outputs.square().sum(), list(model.parameters()))])
    torch.testing.assert_close(*results)


def test_a_step_moves_the_weights_and_not_the_reference():
    config = configure()
    learner = learners.build_learner(toys.linear(6, 3), config.model, config.optimizer)
    before = learner.replica.copies.reference[0].clone()
    assert learner.replica.drift_norm2() == 0
    learner.train(*toys.blobs(1)[:16], 0, None, (0, 1))
    assert learner.replica.drift_norm2() > 0 and torch.equal(learner.replica.copies.reference[0], before)


def test_overlap_keeps_what_was_trained_meanwhile():
    replica = TensorReplica(Tensors(model := torch.nn.Linear(1, 1, bias=False)))
    start = model.weight.item()
    model.weight.data += 1
    replica.capture()
    model.weight.data += 0.25
    replica.apply(Update({0: raw(np.full((1, 1), 3, "f4"))}))
    assert model.weight.item() == pytest.approx(start + 3.25) and replica.drift_norm2() == pytest.approx(0.25**2)


def test_nan_is_never_inside_the_safe_zone():
    replica = TensorReplica(Tensors(model := toys.linear(2, 2)))
    model.weight.data[0, 0] = torch.nan
    for method in (replica.drift_norm2, replica.capture, replica.export):
        with pytest.raises(RunError, match="no longer finite"):
            method()


@pytest.mark.parametrize("protocol", ["fgm", "periodic", "consensus"])
def test_nan_stops_the_run_and_keeps_the_last_checkpoint(out, capsys, protocol):
    words = (
        f"data.name={TOYS}:stream data.args.poison_at=9 protocol.name={protocol} timing=lockstep checkpoint.every=1e-9"
    )
    assert simulator(out, words).run() == 1
    assert "rank 2 failed at its batch 10: its loss is nan" in capsys.readouterr().err
    assert mpifgm.Run(out).summary()["status"] == "failed" and list(out.glob("checkpoints/*.rank-0.ckpt"))


@pytest.mark.parametrize(
    "words",
    [
        "",
        "sync.bits=4",
        "protocol.name=dms",
        "protocol.name=async",
        "protocol.name=consensus",
        "protocol.name=fda",
    ]
    + ['statistics=["*"]']
    + [f"model.args.dtype={dtype}" for dtype in ("bfloat16", "float64")]
    + ["model.args.dtype=float16 optimizer.name=sgd optimizer.lr=0.1"],
)
def test_buffers_and_tied_frozen_and_half_precision_parameters_end_equal_at_all_ranks(out, runners, words):
    sim = simulator(out, f"{BLOBS} model.name={TOYS}:Awkward {words}")
    assert sim.run() == 0 and mpifgm.Run(out).summary()["accuracy"] > 0.8
    torch.manual_seed(0)
    fresh, final = toys.Awkward(**sim.hub.config.model.args), weights(out)
    assert all(torch.equal(final[name], fresh.state_dict()[name]) for name in ("first.bias", "unused.weight", "mask"))
    assert {name: value.dtype for name, value in final.items()} == {n: v.dtype for n, v in fresh.state_dict().items()}
    assert final["norm.num_batches_tracked"] >= final["calls"] == 40 and final["used"]
    assert final["norm.running_mean"].any() and (final["norm.running_var"] > 0).all()
    fresh.load_state_dict(final)
    assert len(runners) == 3
    for site in (runner.workload for runner in runners.values()):
        module = site.replica.tensors.module
        assert module.twin.weight is module.second.weight
        assert all(torch.equal(value, final[name]) for name, value in module.state_dict().items())
        assert "twin.weight" not in [segment.name for segment in site.replica.layout]


def test_only_what_moved_is_sent_and_thawed_parameters_join_in():
    replica = TensorReplica(Tensors(model := toys.Awkward()))
    names = lambda: [replica.layout[index].name for index in replica.capture().update.tensors]  # noqa: E731
    model.last.bias.data += 1
    assert names() == ["last.bias"] and names() == []
    model.first.bias.requires_grad = True
    replica.after_batch()
    model.first.bias.data += 1
    assert names() == ["first.bias"]


@pytest.mark.parametrize("loss", ["", f"model.loss={TOYS}:absolute_error"])
def test_loss_falls_on_a_convex_problem(out, loss):
    words = (
        f"data.name={TOYS}:line model.name={TOYS}:linear optimizer.name=SGD optimizer.lr=0.1 stop.batches=300 {loss}"
    )
    summary = simulate(out, words).summary()
    assert summary["accuracy"] is None and summary["loss"] < 0.02
    assert weights(out)["weight"][0].tolist() == pytest.approx([1, -2, 0.5], abs=0.03)


@pytest.mark.parametrize("name", ["RMSprop", "lbfgs optimizer.args.max_iter=3 data.batch_size=1000", "adagrad"])
def test_any_optimiser(out, name):
    assert simulate(out, f"{BLOBS} optimizer.name={name} optimizer.lr=0.03").summary()["accuracy"] > 0.85


def test_the_schedule():
    schedule = OptimizerConfig(lr=1.0, warmup=0.1, decay=0.4)
    assert [schedule.rate(batch, (0, 100)) for batch in (0, 9, 60, 80, 99)] == pytest.approx([0.1, 1, 1, 0.5, 0.025])


def test_passive_aggressive_follows_its_rule():
    x, y = toys.blobs(1)[:30]
    module = learners.OneAgainstRest(6, 3)
    learners.build_learner(module, ModelConfig(name="passive-aggressive", aggressiveness=0.1), None).train(
        x, y, 0, None, ()
    )
    expected = torch.zeros(3, 7)
    for example, label in zip(torch.cat([x, torch.ones(30, 1)], 1), y, strict=True):
        signs = 2.0 * (torch.arange(3) == label) - 1
        expected += (((1 - signs * (expected @ example)) / example.square().sum()).clamp(0, 0.1) * signs)[
            :, None
        ] * example
    assert torch.allclose(torch.cat([module.weight, module.bias[:, None]], 1), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("words", "reason"),
    [("stop.accuracy=0.6 evaluation.every=30", "accuracy"), ("stop.seconds=0.2", "seconds")],
)
@pytest.mark.parametrize("mode", ["", "timing=serial", "protocol.name=consensus"])
def test_a_run_stops_early_and_says_why(out, words, reason, mode):
    summary = simulate(out, f"stop.batches=5000 {words} {mode}").summary()
    assert (summary["status"], summary["stop_reason"]) == ("finished", reason) and summary["batches"] < 5000


def test_the_warm_up_is_broadcast_and_a_seeded_start_is_not(tmp_path):
    for warmup, broadcasts in ((0, 0), (100, 3)):
        messages = simulate(tmp_path / str(warmup), f"data.warmup={warmup}").table("messages", 0)
        assert messages.query("message == 'Weights'")["count"].sum() == broadcasts


def test_a_users_safe_function(out):
    words = f"protocol.safe_function={TOYS}:box protocol.rebalance=safe protocol.threshold="
    assert (
        simulate(out / "a", f"{words}0.02").summary()["rounds"]
        > 2 * simulate(out / "b", f"{words}0.2").summary()["rounds"]
    )


@pytest.mark.parametrize("protocol", ["fgm", "dms", "fda"])
@pytest.mark.slow
def test_auto_finds_a_like_number_of_rounds_at_any_learning_rate_and_schedule(tmp_path, protocol):
    cases = ["optimizer.lr=1e-5", "optimizer.lr=1e-2", "optimizer.warmup=0.5", "model.hidden=24"]
    words = f"stop.batches=600 protocol.name={protocol}"
    counts = [simulate(tmp_path / str(n), f"{words} {case}").summary()["rounds"] for n, case in enumerate(cases)]
    assert min(counts) >= 7 and max(counts) <= 2 * min(counts)


@pytest.mark.parametrize(
    "words",
    [
        "",
        "timing=lockstep",
        "protocol.name=periodic",
        "protocol.name=gm data.rates=skewed",
        "protocol.name=fda",
        "model.name=elm model.hidden=64",
    ]
    + ["protocol.rebalance=safe sync.bits=32"],
)
def test_a_budget_is_mostly_used_and_never_exceeded(out, words):
    width = 64 if "bits" in words else 256
    summary = simulate(out, f"model.hidden={width} stop.batches=600 sync.budget=0.9MB {words}").summary()
    assert 0.75 * 0.9e6 < summary["bytes_total"] <= 0.9e6


def test_the_smallest_budget_buys_the_final_synchronisation(tmp_path, capsys):
    assert simulator(tmp_path / "a", "model.hidden=256 sync.budget=20kB").run() == 2
    least = capsys.readouterr().err.split("Allow at least ")[1].split(",")[0]
    assert not (tmp_path / "a").exists()
    summary = simulate(tmp_path / "b", f"model.hidden=256 sync.budget={least}").summary()
    assert summary["rounds"] == 1 and summary["bytes_total"] <= float(least[:-2]) * 1e6


@pytest.mark.parametrize("lag", [0, 5])
def test_a_site_trains_at_most_max_lag_batches_through_a_synchronisation(out, lag):
    run = simulate(
        out, f"protocol.name=periodic protocol.period=10 sync.max_lag={lag} timing=lockstep network.delay=20"
    )
    assert (run.table("batches", 1)["round"] == 0).sum() == 10 + lag


def test_async_is_not_slowed_by_a_slow_site(out):
    sim = simulator(
        out,
        "protocol.name=async protocol.period=4 stop.batches=600 model.hidden=32",
        3,
        Conditions(lambda s: 10 if s == 3 else 1),
    )
    finished, add = {}, sim._wake
    sim._wake = lambda rank, when: (finished.update({rank: when} if when > sim.now else {}), add(rank, when))
    assert sim.run() == 0 and finished == {1: 200, 2: 200, 3: 2000}
    run = mpifgm.Run(out)
    staleness = run.table("events").query("kind == 'staleness'").groupby("site")["value"].max()
    assert staleness[3] > 10 > staleness[1] and run.summary()["accuracy"] > 0.9


def test_the_sketch_is_within_13_percent_in_nearly_every_draw():
    replica = TensorReplica(Tensors(model := torch.nn.Linear(100, 50)))
    model.weight.data += torch.randn(50, 100, generator=torch.Generator().manual_seed(0))
    sketches = [replica.sketch(fda.SKETCH_ROWS, fda.SKETCH_WIDTH, seed) for seed in range(400)]
    errors = np.array([np.median((sketch**2).sum(1)) for sketch in sketches]) / replica.drift_norm2() - 1
    assert (np.abs(errors) <= 0.13).mean() >= 0.97 and errors.std() > 0.02
