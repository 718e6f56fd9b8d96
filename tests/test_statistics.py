"""Under a saving, BatchNorm's statistics stay at the sites for some rounds, and the model ends with their mean."""

import numpy as np
import pytest
import torch
from support import sync_for, together
from torch import nn

import mpifgm
from mpifgm.compression.dense import raw
from mpifgm.compression.update import Update
from mpifgm.sync.averager import Averager
from mpifgm.sync.dense import DenseMerge
from mpifgm.sync.replica import TensorReplica
from mpifgm.tensors.module import Tensors

SITES, STEPS, WIDTH = 3, 109, 400


def trained(out, dtype=torch.float32, contrast=1.0, **keys):
    """The inputs' mean follows the batch's number, and BatchNorm comes first, so the true statistics are known."""
    alone = [nn.BatchNorm1d(WIDTH).to(dtype) for _ in range(SITES)]

    def site(index):
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 256), nn.ReLU(), nn.Linear(256, 4)).to(dtype)
        optimizer, random = torch.optim.Adam(model.parameters(), 1e-3), torch.Generator().manual_seed(index)

        def train(number):
            plain = torch.randn(32, WIDTH, generator=random)
            x = (plain * contrast**index + number / 20).to(dtype)
            alone[index](x)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), plain[:, :4].argmax(1)).backward()
            optimizer.step()

        return model, optimizer, train

    model = together(out, [site(index) for index in range(SITES)], STEPS, sync={"saving": 200} | keys)
    return model[0], torch.stack([norm.running_mean.float() for norm in alone]).mean(0), mpifgm.Run(out)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
def test_statistics_go_in_few_rounds_and_end_as_the_sites_mean(out, monkeypatch, dtype, error):
    steps, finish = [], DenseMerge.finish
    monkeypatch.setattr(DenseMerge, "finish", lambda *given: steps.append(finish(*given)) or steps[-1])
    norm, mean, _ = trained(out, dtype, max_lag=0)
    assert (norm.running_mean - mean).abs().max() < error and norm.num_batches_tracked == STEPS
    assert 4 <= sum(bool(step.update.tensors) for step in steps) <= 2 + STEPS // 24 < len(steps) / 2


def test_statistics_still_show_that_sites_are_unlike(out):
    assert "unlike" in set(trained(out, contrast=2.0)[2].table("events")["kind"])


def falling_variance(replica, by):
    index = [segment.name for segment in replica.layout].index("running_var")
    return Update({index: raw(np.full(4, -by, np.float32))})


def test_a_late_drift_cannot_make_a_variance_negative():
    replica = TensorReplica(Tensors(norm := nn.BatchNorm1d(4)))
    merger = Averager(replica.layout, sync_for(8), None)
    for is_late in (False, True):
        merger.add(falling_variance(replica, 0.9), 1, late=is_late)
        replica.apply(merger.step(1, final=False).update)
    assert torch.allclose(norm.running_var, torch.tensor(0.1))


def test_a_loop_that_was_away_takes_its_groups_statistics_in_place_of_its_own():
    replica = TensorReplica(Tensors(norm := nn.BatchNorm1d(4)))
    norm.running_var.fill_(0.1)
    replica.absence.leave()
    replica.place(falling_variance(replica, 0.45))
    replica.attach()
    assert torch.allclose(norm.running_var, torch.tensor(0.55))
