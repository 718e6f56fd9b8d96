"""The guard keeps a broken site from ruining the model, and discards no honest training."""

import pytest
import torch
from sklearn.datasets import load_digits
from support import simulate, together
from torch import nn

from mpifgm.learning.learners import NetworkLearner
from mpifgm.sync.averager import BOUND, Guard, Length

X, Y = (torch.tensor(part) for part in load_digits(return_X_y=True))
X = X.float() / 16
MODEL_LENGTH = 10


def digits_site(number, rate=5e-3, digits=lambda batch: range(10)):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer, generator = torch.optim.Adam(model.parameters(), rate), torch.Generator().manual_seed(number)

    def train(batch):
        own = torch.isin(Y[:1500], torch.tensor(digits(batch))).nonzero().flatten()
        rows = own[torch.randint(len(own), (32,), generator=generator)]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(X[rows]), Y[rows]).backward()
        optimizer.step()

    return model, optimizer, train


def hits(model):
    return (model(X[1500:]).argmax(1) == Y[1500:]).float()


def trust(guard, *lengths):
    return list(guard.trust({site: Length(value, 8) for site, value in enumerate(lengths, 1)}, MODEL_LENGTH).values())


@pytest.mark.slow
def test_a_site_that_begins_to_see_new_classes_is_heard(out):
    sites = [digits_site(n, digits=lambda batch, n=n: range(10 if n == 2 and batch >= 400 else 8)) for n in range(3)]
    assert hits(together(out, sites, 650))[Y[1500:] >= 8].mean() > 0.5


def test_of_two_sites_the_one_that_learns_is_not_blamed(out, capsys):
    assert hits(together(out, [digits_site(0, 5e-5), digits_site(1)], 150)).mean() > 0.85
    assert "far larger" not in capsys.readouterr().err


@pytest.mark.parametrize("codec", ["", "sync.bits=8", "sync.low_rank=4"])
def test_one_site_with_huge_updates_is_named_and_does_no_harm(out, monkeypatch, capsys, codec):
    prepare = NetworkLearner.prepare

    def wild(learner, number, span, seed, x):
        prepare(learner, number, span, seed, x)
        learner.optimizer.param_groups[0]["lr"] *= 100 if seed[1] == 3 and number > 40 else 1

    monkeypatch.setattr(NetworkLearner, "prepare", wild)
    assert simulate(out, f"model.hidden=64 stop.batches=600 {codec}", 4).summary()["accuracy"] > 0.92
    said = capsys.readouterr().err
    assert "the updates of site 3 are far larger" in said and said.count("are far larger") == 1
    assert simulate(out / "again", f"model.hidden=64 stop.batches=4 model.init={out}/last-good-model.safetensors")


def test_sites_that_all_speed_up_are_trusted_and_so_is_one_that_has_more_batches():
    guard = Guard()
    assert trust(guard, 1, 1, 1) == trust(guard, 50, 40, 60) == [1, 1, 1]
    assert set(guard.trust({1: Length(400, 64), 2: Length(40, 8), 3: Length(6, 1)}, MODEL_LENGTH).values()) == {1}


def test_a_long_update_is_bounded_and_a_broken_site_is_forgiven():
    guard = Guard()
    assert trust(guard, 0.1, 0.1, 5) == [1, 1, pytest.approx(BOUND * 0.1 / 5)]
    assert trust(guard, 0.1, 0.1, 50) == [1, 1, 0] and trust(guard, 0.1, 0.1, 0.2) == [1, 1, 1]


def test_a_site_that_is_left_alone_is_not_held_to_the_past():
    guard = Guard()
    trust(guard, 1e-4, 1e-4)
    assert trust(guard, 5) == trust(guard, 50) == [1]
