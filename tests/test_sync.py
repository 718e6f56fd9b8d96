"""The contract of `sync/`, on the code that a run uses."""

import numpy as np
import pytest
import torch
from torch import nn

from mpifgm import serial
from mpifgm.compression.update import Update
from mpifgm.learning.base import anchor_digest
from mpifgm.sync import sparse
from mpifgm.sync.averager import Averager
from mpifgm.sync.config import Sync
from mpifgm.sync.replica import TensorReplica
from mpifgm.tensors.module import Tensors

SYNCS = {
    "exact": Sync(),
    "quantised": Sync(bits=4),
    "low_rank": Sync(bits=8, low_rank=2),
    "relayed": Sync(density=0.1),
    "summed": Sync(density=0.1, may_relay=False),
}


class Run:
    def __init__(self, sync, sites, build=lambda: nn.Linear(40, 30, bias=False)):
        self.sites = []
        for _ in range(sites):
            torch.manual_seed(0)
            self.sites.append(TensorReplica(Tensors(build())))
            self.sites[-1].configure(sync)
        self.start = self.sites[0].copies.anchor[0].clone()
        anchor = {index: array.copy() for index, array in enumerate(self.sites[0].anchor_arrays())}
        self.merger = Averager(self.sites[0].layout, sync, anchor)

    def round(self, changes, batches=8):
        for number, (site, change) in enumerate(zip(self.sites, changes, strict=True), 1):
            site.tensors[0].add_(change)
            self.merger.add(over_the_wire(site.capture(batches).update), number)
        step = self.merger.step(len(self.sites), final=False, sites=len(self.sites))
        for number, site in enumerate(self.sites, 1):
            site.apply(over_the_wire(step.for_site(number)))

    @property
    def moved(self):
        return self.sites[0].copies.anchor[0] - self.start


def over_the_wire(update):
    return Update(*serial.loads(serial.dumps(update)))


@pytest.mark.parametrize("name", SYNCS)
def test_after_a_round_every_anchor_has_the_coordinators_bits_and_no_drift_is_left(name):
    run = Run(SYNCS[name], 3, lambda: nn.Sequential(nn.Linear(40, 30), nn.BatchNorm1d(30)))
    for _ in range(3):
        for site in run.sites:
            site.tensors.module(torch.randn(5, 40))
        run.round(torch.randn(3, 30, 40))
    assert len({anchor_digest(site) for site in run.sites}) == 1 and not any(s.drift_norm2() for s in run.sites)
    assert all(map(np.array_equal, run.sites[0].anchor_arrays(), run.merger.anchor.values()))
    assert run.sites[0].tensors.module[1].num_batches_tracked == 3


@pytest.mark.parametrize("name", ["quantised", "low_rank"])
def test_error_feedback_loses_nothing(name):
    run, changes = Run(SYNCS[name], 1), torch.randn(20, 1, 30, 40, generator=torch.Generator().manual_seed(0))
    for change in changes:
        run.round(change)
    held_back = run.sites[0].state_dict()["residuals"][0] + torch.from_numpy(run.merger.dense.residuals[0])
    assert torch.allclose(run.moved + held_back, changes.sum((0, 1)), atol=1e-3)


def test_every_batch_reaches_the_model_once_under_the_sparse_codec(monkeypatch):
    """Each batch adds 1 to a weight of its own. With no fading, all of it must arrive, and no more."""
    monkeypatch.setattr(sparse, "FADING", 1.0)
    run, marks = Run(Sync(density=0.02), 3), torch.eye(1200)[:900].view(10, 3, 30, 30, 40).sum(2)
    for changes in [*marks, *torch.zeros(60, 3, 30, 40)]:
        run.round(changes)
    assert torch.allclose(run.moved, marks.sum((0, 1)), atol=1e-2)


@pytest.mark.parametrize("name", ["exact", "relayed", "summed"])
def test_a_mean_divides_by_the_weights_of_the_sites_that_are_there(name):
    sync = SYNCS[name]._replace(density=1.0) if name != "exact" else SYNCS[name]
    run = Run(sync, 2)
    run.merger.ranks = {1: 8, 2: 1, 3: 64}
    run.start = run.sites[0].copies.anchor[0].clone()
    run.round(torch.ones(2, 30, 40))
    assert torch.allclose(run.moved, torch.tensor(1.0), atol=0.01)


def test_a_bf16_site_keeps_a_residual_that_its_weights_are_too_coarse_for():
    def build():
        model = nn.Linear(40, 30, bias=False).bfloat16()
        nn.init.constant_(model.weight, 1.0)
        return model

    run, change = Run(Sync(density=0.001), 1, build), torch.full((1, 30, 40), 2**-7)
    for changes in [change, *torch.zeros(30, 1, 30, 40)]:
        run.round(changes)
    sent = run.moved[run.moved != 0].sort(descending=True).values
    assert sent[-1] == pytest.approx(2**-7 * sparse.FADING**30, rel=0.02) and len(sent) == 62
