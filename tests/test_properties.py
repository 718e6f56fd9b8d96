"""Seeded properties of every protocol in the simulator, over site counts, speeds, delays and stream ends."""

import numpy as np
import pytest
import torch
from support import PROTOCOLS, TOYS, anchor_digest, same_model, simulate, simulator, weights

from mpifgm.learning import learners
from mpifgm.protocols import rounds
from mpifgm.runtime.drivers.simulator import Conditions
from mpifgm.runtime.site.closing import Closing
from mpifgm.runtime.site.runner import SiteRunner
from mpifgm.sync.averager import Averager
from mpifgm.sync.replica import TensorReplica

SEEDS = range(4)
TRAINING_DIGITS = 1438


def rough_conditions(seed):
    """Sites differ tenfold in speed, and a message can take many batches."""
    random = np.random.default_rng(seed)
    sites, speeds, delay = (
        int(random.integers(1, 8)),
        10 ** random.uniform(0, 1, 8),
        random.choice([0, 1, 20]),
    )
    timing = random.choice(["timing=free", "timing=free", "timing=serial", "timing=lockstep network.delay=3"])
    words = f"seed={seed} {timing} data.rates={random.choice(['uniform', 'skewed'])} checkpoint.every=0"
    conditions = Conditions(
        lambda site: speeds[site] * random.uniform(0.5, 1.5), lambda *_: random.exponential() * delay
    )
    return words, sites, conditions


def watch_anchors(monkeypatch):
    """Collects each site's digest as it enters each round, and its drift when the rounds are over."""
    digests, left, deliver, compare = {}, [], SiteRunner._deliver, Closing.compare

    def watched(runner, sender):
        before = runner.machine.round
        deliver(runner, sender)
        if runner.machine.round != before:
            digests.setdefault(runner.machine.round, []).append(anchor_digest(runner.workload.replica))

    monkeypatch.setattr(SiteRunner, "_deliver", watched)
    monkeypatch.setattr(
        Closing, "compare", lambda self: left.append(self._workload.replica.drift_norm2()) or compare(self)
    )
    return digests, left


def check_invariants(out, monkeypatch, name, seed):
    words, sites, conditions = rough_conditions(seed)
    sim = simulator(out, f"{PROTOCOLS[name]} {words}", sites, conditions)
    anchors, left = watch_anchors(monkeypatch)
    assert sim.run() == 0, "a deadlock, an illegal message, or unequal models at the end"
    if not name.startswith(("async", "consensus")):
        assert all(len(digests) == sites and len(set(digests)) == 1 for digests in anchors.values())
    assert sum(node.batches for node in sim.sites) == 120
    assert left == [0] * sites, "training was left behind"
    rows = [(node.rank, *row) for node in sim.nodes for row in node.wire.rows()]
    sent = {(rank, peer, *rest) for rank, peer, is_sent, *rest in rows if is_sent}
    assert sent == {(peer, rank, *rest) for rank, peer, is_sent, *rest in rows if not is_sent}
    assert sum(sim.hub.byte_counts()) == sum(row[-1] for row in sent)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", PROTOCOLS)
def test_no_deadlock_equal_anchors_and_every_byte_counted(out, monkeypatch, name, seed):
    check_invariants(out, monkeypatch, name, seed * len(PROTOCOLS) + list(PROTOCOLS).index(name))


def check_every_batch_arrives(out, monkeypatch, name, seed, setup=None):
    """Each batch adds 1 to a weight of its own, which only averaging may scale on its way to the final model."""
    folded, fold = np.zeros(16 * 64), Averager.add

    def counting(self, drift, *site, **how):
        folded[:] += drift.tensors[0].values().ravel() if 0 in drift.tensors else 0
        fold(self, drift, *site, **how)

    monkeypatch.setattr(Averager, "add", counting)

    def mark(self, x, y, number, quota, seed):
        with torch.no_grad():
            self.module.fc1.weight.view(-1)[(seed[1] - 1) * 120 + number] += 1
        return learners.Score(1, 1.0)

    monkeypatch.setattr(learners.NetworkLearner, "_learn", mark)
    words, sites, conditions = setup or rough_conditions(seed)
    exact = "model.hidden=16 sync.bits=32 sync.low_rank=0 sync.momentum=0"
    sim = simulator(out, f"{PROTOCOLS[name]} {words} {exact}", sites, conditions)
    assert sim.run() == 0
    start = learners.build_module(sim.hub.config.model, (64,), 10, True, seed).fc1.weight.detach()
    gained = (weights(out)["fc1.weight"] - start).flatten()[: sites * 120].view(sites, 120)
    for node, row in zip(sim.sites, gained, strict=True):
        assert (row[: node.batches] > 0.9 / sites).all() and (row[: node.batches] < 1.1).all()
        assert (row[node.batches :].abs() < 1e-4).all()
    if name.startswith(("dms", "consensus")):  # Every site counts in every mean, and under consensus by its shard.
        shards = torch.tensor([len(shard) for shard in np.array_split(range(TRAINING_DIGITS), sites)])
        shares = shards / shards.sum() if name.startswith("consensus") else torch.full([sites], 1 / sites)
        for node, row, share in zip(sim.sites, gained, shares, strict=True):
            assert torch.allclose(row[: node.batches], share, atol=1e-4)
    else:
        assert np.allclose(folded[: sites * 120], (gained.abs() > 1e-4).flatten(), atol=1e-4), (
            "a batch did not come once"
        )


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", [name for name in PROTOCOLS if not name.startswith(("elm", "passive", "fgm-sparse"))])
def test_every_batch_reaches_the_final_model_once(out, monkeypatch, name, seed):
    check_every_batch_arrives(out, monkeypatch, name, 1000 + seed * 20 + list(PROTOCOLS).index(name))


def test_the_checks_notice_a_site_that_ignores_a_collection(out, monkeypatch):
    handle = rounds.RoundSite.handle
    deaf = lambda self, sender, m: [] if isinstance(m, rounds.Collect) else handle(self, sender, m)  # noqa: E731
    monkeypatch.setattr(rounds.RoundSite, "handle", deaf)
    with pytest.raises(AssertionError, match="a deadlock"):
        check_invariants(out, monkeypatch, "fgm", 0)


def test_the_checks_notice_an_anchor_that_goes_its_own_way(out, monkeypatch):
    step = Averager.step

    def astray(self, *round):
        self.anchor[0] += 1e-6
        return step(self, *round)

    monkeypatch.setattr(Averager, "step", astray)
    with pytest.raises(AssertionError, match="unequal models"):
        check_invariants(out, monkeypatch, "fgm", 0)


def test_the_checks_notice_a_drift_that_is_dropped(out, monkeypatch):
    fold, calls = Averager.add, iter(range(10**6))
    monkeypatch.setattr(Averager, "add", lambda self, *drift, **how: next(calls) == 2 or fold(self, *drift, **how))
    with pytest.raises(AssertionError):
        check_every_batch_arrives(out, monkeypatch, "fgm", 0)


def test_the_checks_notice_a_batch_that_is_counted_twice(out, monkeypatch):
    capture, calls = TensorReplica.capture, iter(range(10**6))

    def forgetful(self, *terms):
        before = self.copies.reference[0].clone()
        taken = capture(self, *terms)
        if taken.update.tensors and next(calls) == 2:
            self.copies.reference[0].copy_(before)
        return taken

    monkeypatch.setattr(TensorReplica, "capture", forgetful)
    with pytest.raises(AssertionError, match="did not come once"):
        check_every_batch_arrives(out, monkeypatch, "fgm", 0)


@pytest.mark.parametrize("name", PROTOCOLS)
def test_deterministic_runs_repeat_whatever_the_network_does(tmp_path, name):
    words = f"{PROTOCOLS[name]} timing=lockstep"
    simulate(tmp_path / "calm", words)
    simulate(tmp_path / "rough", words, conditions=rough_conditions(5)[2])
    assert same_model(tmp_path / "calm", tmp_path / "rough")


def test_the_seed_matters(tmp_path):
    assert not same_model(simulate(tmp_path / "a", "seed=1").path, simulate(tmp_path / "b", "seed=2").path)


@pytest.mark.parametrize("timing", ["free", "serial"])
@pytest.mark.parametrize("name", ["fgm-safe", "dms", "periodic", "async", "fda-linear", "consensus"])
def test_streams_that_end_at_different_times(out, name, timing):
    words = f"{PROTOCOLS[name]} timing={timing} stop.batches=900 data.name={TOYS}:stream data.args.lengths=[1,40,13]"
    summary = simulate(out, words).summary()
    assert (summary["batches"], summary["stop_reason"]) == (54, "end of data")


def test_64_sites(out):
    summary = simulate(out, "stop.batches=1280 model.hidden=32 checkpoint.every=0", sites=64).summary()
    assert summary["accuracy"] > 0.7
