"""How much is sent: the need, the user's dial, the link, and what is said about them."""

import math

import numpy as np
import pytest
import torch
from ddp_script import accuracy, build, digits
from support import TOYS, at_each_turn, same_model, simulate, simulator, together
from torch import nn

import mpifgm
from mpifgm import config as configs
from mpifgm.compression import sparse
from mpifgm.compression.sparse import Entries
from mpifgm.protocols.base import Rate
from mpifgm.runtime.coordinator import link
from mpifgm.runtime.drivers.simulator import Simulator
from mpifgm.sync import outer_step
from mpifgm.sync.averager import Averager
from mpifgm.sync.config import SyncConfig, Task
from mpifgm.sync.heterogeneity import Departures
from mpifgm.sync.replica import TensorReplica
from mpifgm.sync.steering import Observation, Steering
from mpifgm.tensors.module import Tensors

WIDE = "model.hidden=2048 optimizer.lr=2e-3 evaluation.every=0"


def steered(rounds, backlog=10.0, agreement=0.8, head=None, link_bits=None, **keys):
    steering = Steering(SyncConfig(**keys).resolve(Task(10**6)), 10**6)
    steering.link_bits = link_bits
    for _ in range(rounds):
        size = round(16 * steering.rate(4).bit_rate * 10**6)
        steering.observe(Observation(4, 8, 32, 64.0, backlog**2, agreement, head, 0.5, size))
    return steering


def test_the_rate_starts_high_and_falls_and_a_long_backlog_raises_it():
    early, late, behind = (steered(*how).rate(4).bit_rate for how in ((1,), (100,), (100, 30.0)))
    assert early > 4 * late and behind == pytest.approx(4 * late)


def test_opposed_sites_get_more_bits_and_wait_unless_max_lag_is_set():
    like, unlike = (steered(10, agreement=agreement).rate(4) for agreement in (0.8, -0.1))
    assert (like.waits, like.is_graded, like.whitens) == (False, False, True)
    assert (unlike.waits, unlike.is_graded, unlike.whitens) == (True, True, False)
    assert unlike.bit_rate > 4 * like.bit_rate and not steered(10, agreement=-0.1, max_lag=8).rate(4).waits


@pytest.mark.parametrize("lasting", [0.0, 1.0])
def test_sites_stay_opposed_and_are_told_so_only_if_their_departures_last(lasting):
    random, departures, steering = np.random.default_rng(0), Departures(), steered(0)
    pulls = lasting * random.normal(size=(4, 5000))
    for _ in range(14):
        steering.rate(4)
        messages = dict(enumerate(Entries(np.arange(5000), row) for row in pulls + random.normal(size=(4, 5000))))
        seen = Observation(4, 8, 32, 64.0, 100.0, 0.0, 0.0, 0.5, 1000, persistence=departures.persistence(messages))
        steering.observe(seen)
    assert steering.rate(4).waits == ("unlike" in [note.kind for note in steering.notes]) == bool(lasting)


def test_sites_that_agree_only_at_the_head_are_not_opposed_but_are_not_whitened():
    rate = steered(10, agreement=0.02, head=0.8).rate(4)
    assert (rate.waits, rate.is_graded, rate.whitens) == (False, False, False)


def test_one_low_round_marks_sites_as_opposed_though_they_agree_more_in_the_next():
    steering = steered(1)
    for agreement in (0.2, 0.35):
        steering.observe(Observation(4, 8, 32, 64.0, 100.0, agreement, 0.3, 0.5, 1000))
        assert steering.rate(4).waits


@pytest.mark.parametrize(("head", "are_opposed"), [(0.3, True), (0.9, False)])
def test_sites_that_soon_stop_agreeing_are_opposed_unless_their_heads_once_agreed(head, are_opposed):
    steering = steered(3, agreement=0.4, head=head)
    steering.observe(Observation(4, 8, 32, 64.0, 100.0, 0.05, 0.05, 0.5, 1000))
    assert steering.rate(4).waits == are_opposed


def test_a_new_head_on_a_pretrained_body_gets_a_longer_step_until_the_sites_agree():
    fine_tune, from_scratch = steered(1, agreement=0.02, head=0.95), steered(1, agreement=0.6, head=0.95)
    assert (fine_tune.rate(4).whitens, fine_tune.gain(0.8), fine_tune.gain(-0.1)) == (False, 2, 1)
    assert (from_scratch.rate(4).whitens, from_scratch.gain(0.8)) == (True, 1)
    fine_tune.observe(Observation(4, 8, 32, 64.0, 100.0, 0.9, 0.95, 0.5, 1000))
    assert fine_tune.gain(0.8) == 1


def test_the_mean_of_opposed_sites_is_stretched_under_adam_and_not_under_sgd():
    opposed = steered(10, agreement=-0.1)
    opposed.rate(4)
    steps = [outer_step.factor(np.ones(4), -3.0, 4, adaptive, 1.0, opposed.room(adaptive)) for adaptive in (0.0, 1.0)]
    assert steps == pytest.approx([1 / 4, 3 / 4])


def test_a_link_is_spent_only_if_it_is_given_and_is_never_overrun():
    need = steered(20).rate(4).bit_rate
    assert steered(20, link_bits=1e6).rate(4).bit_rate == need
    assert steered(20, link_bits=1e6, link="100Mbit").rate(4).bit_rate > 2 * need
    slow = steered(20, link_bits=4e4)
    assert 4 * 10**6 * slow.rate(4).bit_rate < 4e4 and slow.limited_by == "link"


@pytest.mark.parametrize(("seconds_apart", "bits_a_second"), [(0, 1e6), (1, 5e5)], ids=["own links", "a shared link"])
def test_the_link_is_measured_from_the_gap_between_two_frames(out, monkeypatch, seconds_apart, bits_a_second):
    sim, now = simulator(out), [0.0]
    monkeypatch.setattr(link.time, "monotonic", lambda: now[0])
    sim.hub.members.live, sim.hub.simulated = {1, 2}, False
    watch, steering = link.LinkWatch(sim.hub), steered(0)
    for _ in range(4):
        watch.timed(125_000, 1.004)
        now[0] += seconds_apart
        watch.timed(125_000, 1.004)
        now[0], steering.batches = now[0] + 4 - seconds_apart, steering.batches + 8
        watch.after_round(steering)
    assert steering.link_bits == pytest.approx(bits_a_second / 2)


@pytest.mark.parametrize(("text", "bits"), [("100Mbit", 1e8), ("1.5 gbit/s", 1.5e9), ("512kbps", 512e3)])
def test_a_link_as_people_write_it(text, bits):
    assert SyncConfig(link=text).link_bits == bits


@pytest.mark.parametrize("words", ["sync.link=100MB", "sync.saving=0", "sync.saving=100 sync.codec=dense"])
def test_what_is_unclear_is_refused(words):
    with pytest.raises(mpifgm.Refusal, match="sync."):
        configs.load("demo", words.split())


@pytest.mark.parametrize("sites", [2, 9])
def test_a_saving_is_kept(out, sites):
    summary = simulate(out, f"{WIDE} sync.saving=300 stop.batches={150 * sites}", sites).summary()
    assert summary["sync"] == {
        "codec": "sparse",
        "saving": pytest.approx(300, rel=0.15),
        "limited_by": "saving",
        "starved": False,
    }


def test_a_starved_run_warns_early_and_one_with_nothing_set_does_not(tmp_path, capsys):
    run = simulate(tmp_path / "a", f"{WIDE} sync.saving=5000 stop.batches=900")
    assert run.summary()["sync"]["starved"] and "lower sync.saving" in capsys.readouterr().err
    assert run.table("events").query("kind == 'starved'")["batches"].item() < 450
    summary = simulate(tmp_path / "b", f"{WIDE} stop.batches=300").summary()
    assert summary["sync"]["limited_by"] == "need" and "starved" not in capsys.readouterr().err


def test_sites_with_their_own_classes_learn_with_nothing_set_and_resume_to_the_bit(tmp_path, capsys):
    words = "model.hidden=64 data.partition=by-label stop.batches=900 timing=lockstep"
    assert simulate(tmp_path / "whole", words, 5).summary()["accuracy"] > 0.9
    assert "own classes" in capsys.readouterr().err
    sim = simulator(tmp_path / "broken", words, 5)
    at_each_turn(sim, lambda: sim.hub.members.batches > 400 and sim.sites[0].request_end("a test", True))
    assert sim.run() == 75
    simulate(tmp_path / "broken", words, 5)
    assert same_model(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, kind in vars(torch.optim).items()
        if isinstance(kind, type) and name not in ("Optimizer", "SparseAdam", "Muon")
    ],
)
def test_every_optimiser_trains(out, name):
    rate = {"Adadelta": 1.0, "SGD": 0.1, "ASGD": 0.1, "LBFGS": 0.02, "Adafactor": 0.05}.get(name, 0.01)
    words = f"data.name={TOYS}:blobs model.hidden=256 optimizer.name={name} optimizer.lr={rate} stop.batches=60"
    assert simulate(out, words, 2).summary()["accuracy"] > 0.8


def test_a_drift_is_rescaled_to_the_shared_second_moment():
    sync, sites = SyncConfig(density=1.0).resolve(Task(10**6)), []
    for moment in (1.0, 7.0):
        model = nn.Linear(4, 4, bias=False)
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.state[model.weight] = {"exp_avg_sq": torch.full((4, 4), moment)}
        sites.append(TensorReplica(Tensors(model, optimizers=[optimizer])))
        sites[-1].configure(sync)
    merger, sent = Averager(sites[0].layout, sync, None), []
    for _ in range(2):
        for number, site in enumerate(sites):
            site.tensors[0].add_(1.0)
            sent.append(site.capture(8, Rate(1.0, shares_moments=True)).update)
            merger.add(sent[-1], number, batches=8)
        step = merger.step(2, False, 2)
        for number, site in enumerate(sites):
            site.apply(step.for_site(number))
    expected = [1, 1, math.sqrt(1 / 4), math.sqrt(7 / 4)]
    assert [update.entries().values.mean() for update in sent] == pytest.approx(expected, rel=0.1)


def test_the_mean_is_stretched_by_the_sites_disagreement_up_to_a_limit():
    def factor(*rows):
        parts = [Entries(np.arange(2), np.float32(row)) for row in rows]
        return outer_step.factor(
            np.square(rows).sum(1), outer_step.overlap(parts, [1, 1]).products, len(rows), 1.0, 1.0, 1.0
        )

    assert factor((1, 1), (1, 1)) == pytest.approx(1 / 2)
    assert factor((1, 0.5), (1, -0.5)) == pytest.approx(math.sqrt(1.25) / 2)
    assert factor((1, 1), (-1, -0.9)) == pytest.approx(math.sqrt(2) / 2)


def test_graded_values_arrive_as_they_were_chosen():
    values = np.random.default_rng(0).normal(size=70_000).astype(np.float32)
    graded = sparse.graded(values)
    assert np.array_equal(sparse.pack(values.shape, Entries(np.arange(len(values)), graded), True).values(), graded)
    assert np.linalg.norm(graded - values) < 0.21 * np.linalg.norm(values)


@pytest.mark.parametrize(("name", "sites", "warnings"), [("Muon", 2, 1), ("Muon", 1, 0), ("SGD", 2, 0)])
def test_several_sites_under_muon_are_warned_once(out, capsys, monkeypatch, name, sites, warnings):
    # torch's own Muon takes no biases, and its older releases have none.
    monkeypatch.setattr(torch.optim, "Muon", type("Muon", (torch.optim.SGD,), {}), raising=False)
    simulate(out, f"optimizer.name={name} stop.batches=8", sites)
    assert capsys.readouterr().err.count("Muon gains most") == warnings


def test_like_sites_that_have_learnt_their_rows_are_not_told_that_the_model_may_be_poor(out, capsys):
    config = configs.load("demo", ["timing=lockstep", "stop.batches=1400", "evaluation.every=0"])
    assert Simulator(config, out, 2).run() == 0
    said = capsys.readouterr().err
    assert "agreed at first" in said and "own classes" not in said


def test_of_several_caps_the_lowest_holds():
    alone = [steered(20, **keys).rate(4).bit_rate for keys in ({"saving": 100}, {"density": 0.002})]
    both = steered(20, saving=100, density=0.002)
    assert both.rate(4).bit_rate == min(alone) < max(alone) and both.limited_by == "setting"
    capped = steered(20, saving=100, density=0.1, budget="1GB")
    assert capped.rate(4, allowance=1000).bit_rate < min(alone) and capped.limited_by == "budget"


def digit_sites(build, count=4):
    x, y = digits()

    def site(index):
        torch.manual_seed(0)
        model, random = build(), torch.Generator().manual_seed(index)
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)

        def train(number):
            rows = torch.randint(1400, (32,), generator=random)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
            if number == 8:
                model.requires_grad_(True)

        return model, optimizer, train

    return [site(index) for index in range(count)]


def test_a_short_run_keeps_about_as_much_of_its_training_as_whole_updates_do(tmp_path):
    def mean_accuracy(codec, **keys):
        runs = (together(tmp_path / f"{codec}-{steps}", digit_sites(build), steps, **keys) for steps in (3, 7, 10, 13))
        return np.mean(list(map(accuracy, runs)))

    assert mean_accuracy("sparse") > mean_accuracy("dense", **{"sync.codec": "dense", "sync.bits": 32}) - 0.05


def test_a_body_that_is_unfrozen_later_is_compressed(out):
    def with_a_frozen_body():
        return nn.Sequential(nn.Linear(64, 128).requires_grad_(False), nn.ReLU(), nn.Linear(128, 10))

    model = together(out, digit_sites(with_a_frozen_body, 2), 200)
    whole = 2 * 2 * 4 * 9610 * 200 / 8
    assert accuracy(model) > 0.88 and mpifgm.Run(out).summary()["bytes_total"] < whole / 15
