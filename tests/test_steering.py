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
from mpifgm import serial
from mpifgm.compression import sparse
from mpifgm.compression.segments import Segment
from mpifgm.compression.sparse import Entries
from mpifgm.compression.update import Rate
from mpifgm.runtime.coordinator import job, limits
from mpifgm.runtime.drivers.simulator import Simulator
from mpifgm.sync import heterogeneity
from mpifgm.sync.averager import Averager
from mpifgm.sync.config import SyncConfig, Task, size_of
from mpifgm.sync.replica import TensorReplica
from mpifgm.sync.sparse import step_length
from mpifgm.sync.steering import RoundStats, State, Steering, plan
from mpifgm.tensors.module import Tensors

WIDE = "model.hidden=2048 optimizer.lr=2e-3 evaluation.every=0"


def steered(rounds, common=1.0, lasting=0.0, link_bits=None, statistics=0.0, after=0, steady=0.0, **keys):
    """Each site's drift is noise, a part that all share, and from `after` rounds on a pull of its own that lasts.

    A round counts here as eight batches, however the steering divides those.
    """
    steering = Steering(SyncConfig(**keys).resolve(Task(10**6)), size_of([Segment("", (1000, 1000), "float32")]))
    steering.set_limits(link_bits=link_bits)
    random = np.random.default_rng(0)
    pulls = random.normal(size=(4, 2, 512)) * np.array([[lasting], [statistics]])
    direction = steady * random.normal(size=512)
    while (batches := steering.state.batches) < 8 * rounds:
        rate = steering.rate(4)
        shared = direction + common * random.normal(size=512)
        drifts = pulls * (batches >= 8 * after) + shared + random.normal(size=pulls.shape)
        signs = {site: np.array(list(map(heterogeneity.large_signs, rows))) for site, rows in enumerate(drifts)}
        size = round(2 * rate.length * rate.bit_rate * 10**6)
        steering.observe(RoundStats(4, rate.length, 4 * rate.length, size, signs))
    return steering


def planned(batches, **measured):
    steering = steered(0)
    steering.state = State(batches=batches)
    steering.set_limits(**measured)
    return steering.rate(4)


def test_rounds_that_cost_nothing_are_short_and_prompt_and_just_under_a_thirtieth_of_ddps_bytes():
    rate, bits_under_ddp = planned(10_000), 2 * 16 * 3 / 4
    assert (rate.length, rate.waits) == (2, True)
    assert 30 < bits_under_ddp / (4 * rate.bit_rate) < 35


@pytest.mark.parametrize(
    ("batches", "measured", "length", "lag"),
    [
        (50, {"round_cost": 1.0, "exchange": 0.5}, 2, 0),
        (50, {"round_cost": 1.0, "exchange": 2.0}, 3, 2),
        (1000, {"round_cost": 0.45}, 5, 0),
        (1000, {"exchange": 2.5}, 4, 3),
        (1000, {"round_cost": 9.0, "exchange": 50.0}, 8, 7),
    ],
)
def test_dear_rounds_and_slow_steps_are_borne_at_first_and_then_make_rounds_longer(batches, measured, length, lag):
    rate = planned(batches, **measured)
    assert (rate.length, rate.lag, rate.waits) == (length, lag, not lag)


def test_batches_too_quick_for_the_coding_get_thinner_messages_but_never_less_than_the_need():
    rates = [planned(1000, batch_seconds=seconds).bit_rate for seconds in (1.0, 0.02, 1e-4, 1e-5)]
    assert rates[0] > rates[1] > rates[2] == rates[3]


def test_a_residual_fades_only_while_the_common_direction_does_not_last():
    assert steered(10, steady=1.5).rate(4).fading == 1 > 0.96 > steered(10).rate(4).fading


@pytest.mark.parametrize(("slow", "speed"), [(0, 1), (500_000, 0.5), (750_000, 0.25)])
def test_a_residual_fades_as_much_less_as_the_model_moves_more_slowly(slow, speed):
    steering = steered(0)
    steering.rate(4)
    steering.observe(RoundStats(4, 2, 8, 0, slow=slow))
    assert steering.rate(4).fading == pytest.approx(0.95**speed)


def test_a_flush_with_no_batches_says_nothing_of_the_speed():
    steering = steered(0)
    steering.observe(RoundStats(4, 2, 8, 0, slow=500_000))
    steering.observe(RoundStats(4, 0, 0, 0))
    assert steering.state.speed == 0.5


def test_a_direction_that_lasts_is_not_taken_for_agreement_of_the_gradients():
    state = steered(10, common=0.0, steady=1.5).state
    assert state.agreement > 0.5 and abs(state.news.agreement) < 0.1


@pytest.mark.parametrize("kind", ["lasting", "statistics"])
def test_sites_whose_departures_last_keep_close_and_wait_unless_max_lag_is_set(kind):
    rate = steered(10, **{kind: 2.0}).rate(4)
    assert (rate.length, rate.rank, rate.waits, rate.whitens, rate.sites) == (2, 32, True, False, 4)
    assert not steered(10, **{kind: 2.0}, max_lag=8).rate(4).waits


def test_sites_that_disagree_only_by_noise_stay_apart():
    noisy, agreed = steered(40, common=0.0), steered(40)
    assert "unlike" not in [note.kind for note in noisy.notes + agreed.notes]


def test_half_of_a_drift_is_whitened_in_the_first_batches():
    assert [steered(rounds).rate(4).whitened_share for rounds in (0, 2, 3)] == [0.5, 0.5, 1]


def test_drifts_that_repeat_have_inertia_and_noise_has_none():
    assert steered(10, common=0.0, steady=1.5).rate(4).inertia > 0.5 > 0.1 > steered(10).rate(4).inertia


@pytest.mark.parametrize(("kind", "looks_ahead"), [(torch.optim.Adam, True), (torch.optim.SGD, False)])
def test_a_site_sends_ahead_of_its_drift_only_if_its_optimiser_bounds_a_step(kind, looks_ahead):
    def sent(inertia):
        model = nn.Linear(100, 100, bias=False)
        optimizer = kind(model.parameters(), 0.0)
        model(torch.ones(100)).sum().backward()
        optimizer.step()
        (site := TensorReplica(Tensors(model, optimizers=[optimizer]))).configure(SyncConfig().resolve(Task(10**4)))
        site.tensors[0].add_(torch.randn(100, 100, generator=torch.Generator().manual_seed(0)))
        return math.sqrt(site.capture(2, Rate(0.03, whitens=False, inertia=inertia)).update.sparse.norm2())

    assert sent(0.5) / sent(0.0) == pytest.approx(1.84 if looks_ahead else 1, rel=0.02)


def test_only_a_run_that_is_short_of_bits_starts_with_factors():
    assert steered(1, saving=200).rate(4).rank > 0 and steered(1, link_bits=1e5).rate(4).rank > 0
    others = steered(4, saving=200), steered(1), steered(1, saving=20), steered(1, saving=200, density=0.1)
    assert [steering.rate(4).rank for steering in others] == [0, 0, 0, 0]


def test_a_round_of_factors_waits_for_its_step_and_is_left_out_where_it_may_not():
    (steering := steered(1, saving=200)).set_limits(exchange=6.0)
    assert steering.rate(4).rank and steering.rate(4).waits and not steering.rate(4).lag
    assert not steered(1, saving=200, max_lag=4).rate(4).rank


def test_a_model_that_is_much_of_it_vectors_starts_sparse():
    layout = [Segment("", (512, 512), "float32"), Segment("", (100_000,), "float32")]
    assert not Steering(SyncConfig(saving=200).resolve(Task(10**6)), size_of(layout)).rate(4).rank


def test_a_departure_as_weak_as_that_of_two_sites_with_five_classes_each_counts():
    state = steered(10, common=0.0, lasting=0.62).state
    assert 0.2 < state.persistence < 0.3 and state.are_unlike


def test_a_departure_that_comes_late_must_be_a_strong_one():
    assert steered(30, common=0.0, lasting=1.2).state.are_unlike
    assert not steered(30, common=0.0, lasting=1.2, after=16).state.are_unlike
    assert steered(30, lasting=5.0, after=16).state.are_unlike


def test_a_plan_depends_on_the_stored_state_and_the_limits_alone():
    steering = steered(10, lasting=2.0)
    stored = serial.as_type(State, serial.loads(bytearray(serial.dumps(steering.state))))
    assert plan(stored, steering.limits).rate == steering.rate(4)


def test_unlike_sites_under_a_tight_cap_get_longer_rounds_and_keep_a_useful_rank():
    rate = steered(10, lasting=2.0, saving=3000).rate(4)
    assert rate.length > 2 and rate.rank >= 4


def test_a_link_is_spent_only_if_it_is_given_and_is_never_overrun():
    need = steered(20).rate(4).bit_rate
    assert steered(20, link_bits=1e7).rate(4).bit_rate == need
    assert steered(20, link_bits=1e7, link="100Mbit").rate(4).bit_rate > 2 * need
    slow = steered(20, link_bits=4e4)
    assert 4 * 10**6 * slow.rate(4).bit_rate < 4e4 and slow.plan.limited_by == "link"


@pytest.mark.parametrize(("seconds_apart", "bits_a_second"), [(0, 1e6), (1, 5e5)], ids=["own links", "a shared link"])
def test_the_link_is_measured_from_the_gap_between_two_frames(out, monkeypatch, seconds_apart, bits_a_second):
    sim, now = simulator(out), [0.0]
    monkeypatch.setattr(limits.time, "monotonic", lambda: now[0])
    sim.hub.members.live, sim.hub.simulated = {1, 2}, False
    watch = limits.LinkWatch(sim.hub, steering := steered(0))
    for _ in range(4):
        watch.timed(125_000, 1.004)
        now[0] += seconds_apart
        watch.timed(125_000, 1.004)
        now[0], steering.state = now[0] + 4 - seconds_apart, State(steering.state.batches + 8)
        watch.after_round()
    assert steering.limits.link_bits == pytest.approx(bits_a_second / 2)
    now[0] += 10
    watch.timed(125_000, 10.004)
    assert steering.limits.link_bits == pytest.approx(1e5 / 2), "a slower link counts before the round has ended"
    watch.take_pace(1, 0.1), watch.take_pace(2, 0.2), watch.take_pace(2, math.nan)
    watch.after_round()
    assert steering.limits.link_bits == pytest.approx(bits_a_second * 0.2), "waiting is no time for the link"


@pytest.mark.parametrize(("is_a_job", "exchange"), [(True, 1.0), (False, 3.0)])
def test_a_rounds_cost_and_its_exchange_are_measured_from_the_sites_times(out, is_a_job, exchange):
    hub = simulator(out).hub
    hub.members.live, hub.loops = {1, 2}, job._LOOPS if is_a_job else hub.loops
    watch = limits.LinkWatch(hub, steering := steered(1))
    watch.take_pace(1, 0.1, (0.25, 0.5)), watch.take_pace(2, 0.1, (0.25, 1.5)), watch.take_pace(2, 0.1, (math.nan, 0))
    watch.after_round()
    assert (steering.limits.round_cost, steering.limits.exchange) == (0.5, exchange)
    assert steering.limits.batch_seconds == pytest.approx(0.1 / 1.25), "a round's own work buys no fuller messages"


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


@pytest.mark.slow
def test_sites_with_their_own_classes_learn_with_nothing_set_and_resume_to_the_bit(tmp_path, capsys):
    words = "model.hidden=64 data.partition=by-label stop.batches=900 timing=lockstep"
    assert simulate(tmp_path / "whole", words, 5).summary()["accuracy"] > 0.9
    assert "data differs" in capsys.readouterr().err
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
    rate = {"Adadelta": 1.0, "SGD": 0.1, "ASGD": 0.1, "LBFGS": 0.005, "Adafactor": 0.05}.get(name, 0.01)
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
            sent.append(site.capture(8, Rate(1.0, shares_moments=True, rank=4, sites=2)).update)
            merger.add(sent[-1], number, batches=8)
        step = merger.step(2, False, 2)
        for number, site in enumerate(sites):
            site.apply(step.for_site(number))
    expected = [1, 1, math.sqrt(1 / 4), math.sqrt(7 / 4)]
    assert [update.tensors[0].values().mean() for update in sent] == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(("agreement", "adaptive", "stretch"), [(1, 1, 1), (1 / 3, 1, 2**0.5), (-0.3, 1, 2), (0, 0, 1)])
def test_the_mean_is_stretched_by_the_sites_disagreement_under_adam_alone(agreement, adaptive, stretch):
    assert step_length(agreement, 4, adaptive, density=math.inf) == pytest.approx(stretch)


def test_values_with_exponents_arrive_as_they_were_chosen():
    values = np.random.default_rng(0).normal(size=70_000).astype(np.float32)
    log_quantised = sparse.log_quantised(values)
    assert np.array_equal(
        sparse.pack(values.shape, Entries(np.arange(len(values)), log_quantised), True).values(), log_quantised
    )
    assert np.linalg.norm(log_quantised - values) < 0.21 * np.linalg.norm(values)


@pytest.mark.parametrize(("name", "normalised"), [("Muon", 16), ("SGD", 0)])
def test_an_optimiser_that_normalises_its_step_with_no_second_moment_is_stretched_too(name, normalised):
    model = nn.Linear(4, 4, bias=False)
    site = TensorReplica(Tensors(model, optimizers=[type(name, (torch.optim.SGD,), {})(model.parameters())]))
    site.configure(SyncConfig(density=1.0).resolve(Task(16)))
    site.tensors[0].add_(1.0)
    assert site.capture(2, Rate(1.0)).update.gauges.adaptive == normalised


@pytest.mark.slow
def test_like_sites_that_have_learnt_their_rows_are_not_told_that_their_data_differs(out, capsys):
    config = configs.load("demo", ["timing=lockstep", "stop.batches=1400", "evaluation.every=0"])
    assert Simulator(config, out, 2).run() == 0
    assert "data differs" not in capsys.readouterr().err


def test_of_several_caps_the_lowest_holds():
    alone = [steered(20, **keys).rate(4).bit_rate for keys in ({"saving": 100}, {"density": 0.002})]
    both = steered(20, saving=100, density=0.002)
    assert both.rate(4).bit_rate == min(alone) < max(alone) and both.plan.limited_by == "setting"
    capped = steered(20, saving=100, density=0.1, budget="1GB")
    assert capped.rate(4, allowance=1000).bit_rate < min(alone) and capped.plan.limited_by == "budget"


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
    under_ddp = 2 * 2 * 9610 * 200
    assert accuracy(model) > 0.88 and mpifgm.Run(out).summary()["bytes_total"] < under_ddp / 24
