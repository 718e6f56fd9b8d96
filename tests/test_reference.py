"""The default, as `reference.py` has it on a page."""

import pytest
import reference
import torch
from ddp_script import accuracy, build, digits
from support import together
from torch import nn

from mpifgm.sync.averager import Averager
from mpifgm.sync.steering import Steering

BATCHES = 41


def sites(rate, count=3, accumulate=1):
    x, y = digits()

    def site(index):
        torch.manual_seed(0)
        model, random = build(), torch.Generator().manual_seed(index)
        optimizer = torch.optim.Adam(model.parameters(), rate)

        def train(number):
            rows = torch.randint(1400, (4 * accumulate,), generator=random)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()

        return model, optimizer, train

    return [site(index) for index in range(count)]


def distance_from_the_reference(out, monkeypatch, rate):
    """As a share of how far the training has moved the model."""
    bit_rates, plan = [], Steering.rate

    def noted(*arguments):
        bit_rates.append((planned := plan(*arguments)).bit_rate)
        return planned

    monkeypatch.setattr(Steering, "rate", noted)
    ours = together(out, sites(rate), BATCHES, timing="lockstep").parameters()
    theirs, start = reference.train(sites(rate), BATCHES, bit_rates[1:]), sites(rate)[0][0].parameters()
    ours, theirs, start = map(nn.utils.parameters_to_vector, (ours, theirs, start))
    return ((ours - theirs).norm() / (theirs - start).norm()).item()


@pytest.mark.parametrize("rate", [1e-4, 3e-3])
def test_a_run_gives_the_model_of_the_reference(out, monkeypatch, rate):
    assert distance_from_the_reference(out, monkeypatch, rate) < 0.02


def test_a_run_that_drops_one_sites_updates_does_not(out, monkeypatch):
    add = Averager.add
    monkeypatch.setattr(Averager, "add", lambda self, update, site, **how: site == 3 or add(self, update, site, **how))
    assert distance_from_the_reference(out, monkeypatch, 1e-4) > 0.2


def share_of_the_gain(out, rate, batches, **keys):
    """One site alone is 0, and one with three times the batch is 1."""

    def loss(model):
        return nn.functional.cross_entropy(model(digits()[0][1400:]), digits()[1][1400:]).item()

    def by_itself(accumulate):
        ((model, _, train),) = sites(rate, 1, accumulate)
        for number in range(batches):
            train(number)
        return loss(model)

    alone, as_ddp, model = by_itself(1), by_itself(3), together(out, sites(rate), batches, **keys)
    return (alone - loss(model)) / (alone - as_ddp), accuracy(model)


@pytest.mark.parametrize("rate", [3e-4, 3e-3])
def test_three_sites_keep_most_of_what_three_times_the_batch_gains_over_one_site(out, rate):
    share, reached = share_of_the_gain(out, rate, 100)
    assert share > 0.8 and reached > 0.7


def test_so_does_a_run_of_twenty_batches_at_a_low_rate(out):
    assert share_of_the_gain(out, 3e-4, 20)[0] > 0.8
