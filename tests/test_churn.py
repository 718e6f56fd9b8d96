"""Sites that come and go, in the simulator."""

import numpy as np
import pytest
import torch
from churn import Churn
from support import TOYS, weights

import mpifgm
from mpifgm.learning import learners
from mpifgm.protocols import rounds
from mpifgm.runtime.drivers.simulator import Conditions
from mpifgm.sync.averager import Averager

CODECS = {"auto": "", "dense": "sync.bits=4", "low_rank": "sync.low_rank=2", "sparse": "sync.density=0.2"}


def same_at_all_sites(out, runners, sites):
    final = weights(out)
    modules = [runners[site].workload.replica.tensors.module for site in sites]
    return all(torch.equal(value, final[name]) for module in modules for name, value in module.state_dict().items())


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("codec", CODECS)
def test_every_batch_is_trained_and_all_end_alike_whoever_comes_and_goes(out, runners, codec, seed):
    random = np.random.default_rng([seed, len(codec)])
    late, gone, back = random.integers(10, 100), *sorted(random.integers(10, 150, 2))
    events = [(late, "start", 4), (gone, random.choice(["kill", "signal"]), 2), (back + 1, "start", 2)]
    speeds, delay = 10 ** random.uniform(0, 0.5, 5), random.choice([0, 0.3, 2])
    conditions = Conditions(lambda site: speeds[site], lambda *_: random.exponential() * delay)
    words = f"{CODECS[codec]} model.hidden=64 stop.batches=600"
    assert Churn(out, words, 4, events, conditions, first=[1, 2, 3]).run() == 0
    summary = mpifgm.Run(out).summary()
    assert summary["batches"] >= 600 and summary["lost_sites"] == [] and summary["accuracy"] > 0.8
    assert same_at_all_sites(out, runners, [1, 2, 3, 4])


def test_the_run_waits_for_a_site_that_left_with_batches_which_nobody_else_will_train(out):
    conditions = Conditions(lambda site: 1 if site == 1 else 20)
    events = [(65, "signal", 2), (10**6, "start", 2)]
    assert Churn(out, "sync.max_lag=1000", 2, events, conditions).run() == 0
    assert mpifgm.Run(out).summary()["batches"] == 120


def test_a_late_site_takes_up_the_schedule_where_the_others_are(out, monkeypatch):
    rates, learn = {1: [], 2: []}, learners.NetworkLearner._learn

    def noted(self, x, y, number, span, seed):
        rates[seed[1]].append(self.schedule.rate(number, span))
        return learn(self, x, y, number, span, seed)

    monkeypatch.setattr(learners.NetworkLearner, "_learn", noted)
    assert Churn(out, "stop.batches=500", 2, [(400, "start", 2)], first=[1]).run() == 0
    assert rates[2][0] == pytest.approx(0.005, rel=0.1) and rates[1][-len(rates[2])] == pytest.approx(0.005, rel=0.15)


def test_a_site_that_is_joining_hears_stop(out, monkeypatch):
    admit = rounds.RoundCoordinator.admit
    churn = Churn(out, "stop.batches=5000", 2, [(50, "start", 2)], Conditions(None, lambda *_: 3), first=[1])

    def admit_and_stop(self, site):
        churn.hub.request = mpifgm.runtime.messages.Request("site.stop()", False)
        return admit(self, site)

    monkeypatch.setattr(rounds.RoundCoordinator, "admit", admit_and_stop)
    assert churn.run() == 0 and mpifgm.Run(out).summary()["batches"] < 500


def test_the_way_down_and_the_bit_rate_follow_the_sites_that_are_there(out, monkeypatch):
    seen, step = {}, Averager.step

    def noted(self, contributors, final, sites):
        shared = step(self, contributors, final, sites)
        if shared.update.sparse is not None:
            seen[sites] = type(shared.update.sparse).__name__
        return shared

    monkeypatch.setattr(Averager, "step", noted)
    events = [(60, "start", site) for site in range(3, 11)]
    assert Churn(out, "model.hidden=32 stop.batches=900", 10, events, first=[1, 2]).run() == 0
    assert (seen[2], seen[10]) == ("Relayed", "Sparse")


def test_an_error_in_the_merge_ends_the_run_and_blames_no_site(out, monkeypatch, capsys):
    monkeypatch.setattr(Averager, "step", lambda *_: 1 / 0)
    assert Churn(out, "", 2).run() == 1
    said = capsys.readouterr().err
    assert "rank 0 failed: ZeroDivisionError" in said and "going on without it" not in said


def test_a_site_that_returns_is_sent_only_the_steps_that_it_missed(out):
    words = f"data.name={TOYS}:blobs model.name={TOYS}:of_kind model.args.kind=batchnorm "
    words += "sync.density=0.02 protocol.name=periodic protocol.period=5"
    assert Churn(out, words, 2, [(40, "signal", 2), (80, "start", 2)]).run() == 0
    sent = set(mpifgm.Run(out).table("messages", 0)["message"])
    assert "Missed" in sent and "Weights" not in sent
