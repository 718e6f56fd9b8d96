import numpy as np
import pytest
import torch
from support import TOYS, simulate, simulator, weights
from test_properties import rough_conditions

import mpifgm
from mpifgm.data.source import Source
from mpifgm.learning.config import ModelConfig
from mpifgm.learning.elm import BETA, ELM, Solver
from mpifgm.learning.learners import build_learner
from mpifgm.tensors.module import Tensors


def batch(random, count, features, classes):
    x = torch.from_numpy(random.uniform(-1, 1, (count, features)).astype("f4"))
    return x, x[:, :classes].argmax(1)


class Direct:
    """The ridge solution on everything seen, with zeros in the columns that did not exist yet."""

    def __init__(self):
        self.gram, self.moment = np.zeros((40, 40)), np.zeros((40, 10))

    def add(self, elm, x, y, kept=1.0):
        hidden = np.zeros((len(x), 40))
        hidden[:, : len(elm.b)] = elm.hidden(x).numpy()
        self.gram, self.moment = (
            kept * self.gram + hidden.T @ hidden,
            kept * self.moment + hidden.T @ np.eye(10)[y],
        )

    def beta(self, elm):
        nodes, classes = elm.beta.shape
        return np.linalg.solve(self.gram[:nodes, :nodes] + 1e-3 * np.eye(nodes), self.moment[:nodes, :classes])


@pytest.mark.parametrize("size", [16, 2000], ids=["small", "two-million"])
def test_sequential_training_is_the_ridge_solution_through_every_growth(size):
    config, random = (
        ModelConfig(name="elm", hidden=20, merge="average", features="uniform"),
        np.random.default_rng(0),
    )
    elm, direct = ELM(config, (6,), 3, 0), Direct()
    learner = build_learner(elm, config, None)
    for features, classes, nodes in ((6, 3, 0), (9, 3, 0), (9, 5, 0), (9, 5, 7), (12, 6, 4)):
        elm.grow(classes, *elm.draw(features, nodes))
        for _ in range(size // 10):
            x, y = batch(random, size, features, classes)
            learner.train(x, y, 0, None, ())
            direct.add(elm, x, y)
        assert np.allclose(elm.beta.detach(), direct.beta(elm), atol=1e-6)
    assert torch.linalg.eigvalsh(elm.K).min() > 0


@pytest.mark.parametrize(("forget", "size"), [(1.0, 2000), (0.99, 50)], ids=["two-million", "forgetting"])
def test_exact_merging_is_one_machine(forget, size):
    config, random = ModelConfig(name="elm", hidden=24, forget=forget), np.random.default_rng(0)
    sites = [build_learner(ELM(config, (8,), 4, 0), config, None) for _ in range(4)]
    elm, direct = sites[0].module, Direct()
    solver = Solver(config, 4, Tensors(elm).layout, dict(enumerate(Tensors(elm).arrays())))
    for _ in range(100):
        for number, site in enumerate(random.choice(4, 10, p=[0.9, 0.05, 0.03, 0.02])):
            x, y = batch(random, size, 8, 4)
            sites[site].train(x, y, 0, None, ())
            direct.add(elm, x, y, forget ** (10 * size) if number == 0 else 1)
        for site in sites:
            solver.add(site.replica.capture().update)
        solver.step(4, False)
    hidden = elm.hidden(batch(random, 20_000, 8, 4)[0]).numpy()
    assert ((hidden @ solver.anchor[BETA]).argmax(1) == (hidden @ direct.beta(elm)).argmax(1)).mean() >= 0.999
    assert np.allclose(solver.anchor[BETA], direct.beta(elm), atol=1e-3) and np.linalg.eigvalsh(solver.gram()).min() > 0


@pytest.mark.parametrize(
    "words", ["", "protocol.name=dms data.rates=skewed", "protocol.name=periodic data.drift=hybrid"]
)
def test_a_whole_exact_run_is_one_machine_on_the_same_examples(out, words):
    sim = simulator(out, f"model.name=elm model.hidden=40 stop.batches=300 {words}", 4)
    assert sim.run() == 0
    trained, direct, config = mpifgm.load(out), Direct(), sim.hub.config
    for site in sim.sites:
        stream = Source(config.data, 0, site.rank, 4).stream(trained._schema)
        for number in range(site.batches):
            direct.add(trained.model, *stream.batch(number))
    assert np.allclose(weights(out)["beta"], direct.beta(trained.model), atol=2e-3)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "words",
    [
        "protocol.threshold=0.02",
        "protocol.name=periodic protocol.period=2",
        "model.merge=average protocol.name=dms",
        "model.merge=average protocol.rebalance=safe sync.max_lag=2",
    ],
)
def test_sites_that_meet_new_widths_at_any_time_end_alike(out, runners, words, seed):
    timing, sites, conditions = rough_conditions(seed + len(words))
    random = np.random.default_rng(seed)
    moments = random.integers(1, 4, sites) if seed % 2 else [2] * sites
    changes = [
        [site, int(at), int(random.integers(4, 9)), int(random.integers(2, 6))] for site, at in enumerate(moments, 1)
    ]
    length = f"stop.batches={135 * sites} model.grow_at=[[5,2],[{100 * sites},1]]"
    data = f"data.name={TOYS}:widening data.args.changes={str(changes).replace(' ', '')}"
    sim = simulator(out, f"model.name=elm {length} {data} {words} {timing} data.rates=uniform", sites, conditions)
    assert sim.run() == 0
    final = weights(out)
    assert final["A"].shape == (max(c[2] for c in changes), 11) and final["beta"].shape == (
        11,
        max(c[3] for c in changes),
    )
    assert all(torch.equal(site.workload.replica.tensors.module.A, final["A"]) for site in runners.values())


def test_dms_is_not_charged_more_for_a_mean_than_for_a_drift(out):
    words = "model.name=elm model.merge=average model.hidden=40 stop.batches=100 protocol.name=dms timing=serial"
    messages = simulate(out, f"{words} protocol.threshold=1e5", 4).table("messages", 0).groupby("message")
    each = messages["bytes"].sum() / messages["count"].sum()
    assert each["Balanced"] == pytest.approx(each["Violation"], rel=0.01)


@pytest.mark.parametrize(("when", "status"), [(-125, 2), (3, 1)])
def test_an_absurd_label_is_refused_not_allocated(out, capsys, when, status):
    words = f"model.name=elm stop.batches=400 data.name={TOYS}:widening data.args.changes=[[2,{when},4,1000000000]]"
    assert simulator(out, words).run() == status
    assert "1,000,000,000 classes" in capsys.readouterr().err


@pytest.mark.parametrize("drift", ["virtual", "recurring", "sudden", "hybrid", "relabel"])
def test_held_out_accuracy_follows_the_concept(out, drift):
    words = f"model.name=elm model.hidden=128 model.forget=0.998 model.ridge=0.1 stop.batches=400 data.drift={drift}"
    run = simulate(out, f"{words} protocol.threshold=0.5")
    assert run.summary()["accuracy"] > 0.92 and run.config["data"]["drift_at"] == 200
    assert run.table("evaluations").query("150 < batches < 200")["accuracy"].min() > 0.9
    assert weights(out)["A"].shape[0] == 64 + 144 * (drift in ("virtual", "hybrid"))
    assert ("growth" in run.table("events")["kind"].values) == (drift != "relabel")


def test_a_network_under_relabelling_is_scored_by_the_shared_model_too(out):
    run = simulate(
        out,
        "model.hidden=32 stop.batches=900 data.drift=relabel data.drift_at=300 evaluation.shared_prequential=true",
    )
    summary, site = run.summary(), run.table("batches", 1)["accuracy"]
    assert summary["accuracy"] > 0.7 and 0.2 < summary["shared_prequential_accuracy"] < summary["prequential_accuracy"]
    assert site[95:100].mean() > 0.7 > 0.4 > site[100:102].mean()
