"""The contract of `sync/`, on the objects that a run builds."""

import numpy as np
import pytest
import torch
from support import Rounds, anchor_digest
from torch import nn

from mpifgm.sync import sparse, steering

SHAPE = 60, 40
# Each has its number of sites and its keys. Above eight sites, the default no longer relays their messages.
SYNCS = {
    "default": (3, {}),
    "default, crowded": (9, {}),
    "exact": (3, {"bits": 32, "momentum": 0}),
    "quantised": (3, {"bits": 4, "momentum": 0}),
    "low_rank": (3, {"bits": 8, "low_rank": 2, "momentum": 0}),
}


def layer():
    return nn.Linear(*SHAPE[::-1], bias=False)


class Run(Rounds):
    def __init__(self, sites, keys, build=layer):
        super().__init__(build, sites, **keys)
        self._start = self.sites[0].copies.anchor[0].clone()

    def round(self, changes):
        for site, change in zip(self.sites, changes, strict=True):
            site.tensors[0].add_(change)
        self.exchange()

    @property
    def moved(self):
        return self.sites[0].copies.anchor[0] - self._start


@pytest.mark.parametrize("name", SYNCS)
def test_after_a_round_every_anchor_has_the_coordinators_bits_and_no_drift_is_left(name):
    run = Run(*SYNCS[name], lambda: nn.Sequential(nn.Linear(40, 60), nn.BatchNorm1d(60)))
    for _ in range(3):
        for site in run.sites:
            site.tensors.module(torch.randn(5, 40))
        run.round(0.01 * torch.randn(len(run.sites), *SHAPE))
    assert run.sync.sparse == name.startswith("default") and run.moved.any()
    assert len({anchor_digest(site) for site in run.sites}) == 1 and not any(s.drift_norm2() for s in run.sites)
    assert all(map(np.array_equal, run.sites[0].anchor_arrays(), run.merger.anchor.values()))
    assert run.sites[0].tensors.module[1].num_batches_tracked == 3


@pytest.mark.parametrize("name", ["quantised", "low_rank"])
def test_error_feedback_loses_nothing(name):
    run, changes = Run(1, SYNCS[name][1]), torch.randn(20, 1, *SHAPE, generator=torch.Generator().manual_seed(0))
    for change in changes:
        run.round(change)
    held_back = run.sites[0].state_dict()["residuals"][0] + torch.from_numpy(run.merger.dense.residuals[0])
    assert torch.allclose(run.moved + held_back, changes.sum((0, 1)), atol=1e-3)


def test_every_batch_of_a_site_reaches_the_model_once_under_the_default(monkeypatch):
    """Each batch adds 1 to a weight of its own. With no fading and no whitening, all of it must arrive, and no more."""
    monkeypatch.setattr(steering, "_FADING", 1.0)
    monkeypatch.setattr(sparse, "whiten_in_part", lambda *_: None)
    run, marks = Run(1, {"density": 0.01}), torch.eye(2400)[:900].view(10, 1, 90, *SHAPE).sum(2)
    for changes in [*marks, *torch.zeros(150, 1, *SHAPE)]:
        run.round(changes)
    assert torch.allclose(run.moved, marks.sum((0, 1)), atol=1e-2)


@pytest.mark.parametrize("name", ["default", "exact"])
def test_a_step_does_not_shrink_for_a_large_site_that_is_not_there(name):
    moves = []
    for ranks in ({1: 8, 2: 1}, {1: 8, 2: 1, 3: 64}):
        run = Run(2, SYNCS[name][1])
        run.merger.ranks = ranks
        run.round(torch.randn(2, *SHAPE, generator=torch.Generator().manual_seed(0)) / 100)
        moves.append(run.moved)
    assert moves[0].any() and torch.allclose(*moves)


def test_a_bf16_site_keeps_a_residual_that_its_weights_are_too_coarse_for(monkeypatch):
    def build():
        model = layer().bfloat16()
        nn.init.constant_(model.weight, 1.0)
        return model

    monkeypatch.setattr(sparse, "whiten_in_part", lambda *_: None)
    run, change = Run(1, {"density": 0.001}, build), torch.full((1, *SHAPE), 2**-7)
    fading = run.merger.rate(1).fading ** 8
    for changes in [change, *torch.zeros(30, 1, *SHAPE)]:
        run.round(changes)
    assert run.moved[run.moved != 0].min() == pytest.approx(2**-7 * fading**30, rel=0.02)


@pytest.mark.parametrize("name", SYNCS)
def test_weights_that_a_site_has_loaded_reach_every_site_whole(name):
    run, loaded = Run(*SYNCS[name]), torch.randn(SHAPE)
    run.round(0.01 * torch.randn(len(run.sites), *SHAPE))
    for site in run.sites[:2]:  # They load in different rounds, and the others never do.
        site.tensors[0].copy_(loaded)
        site.is_loaded = True
        run.exchange()
    for site in run.sites[:2]:  # The second has loaded, and has yet to say so, when the first one's weights arrive.
        site.tensors[0].copy_(loaded := -loaded if site is run.sites[0] else loaded)
        site.is_loaded = True
    run.sites[1].absence.leave()
    run.exchange()
    run.sites[1].attach()
    run.exchange()
    assert all(torch.allclose(site.tensors[0], loaded, atol=1e-5) for site in run.sites)


def test_residuals_that_are_flushed_after_no_further_batch_are_averaged_and_not_added():
    run, change = Run(4, {}), torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    run.round([change] * 4)
    before, rate = run.moved, run.merger.rate(4)
    for number, site in enumerate(run.sites, 1):
        run.merger.add(own := site.capture(0, rate).update, number, batches=0)
    run.sites[0].apply(run.merger.step(4, final=True, sites=4).for_site(1))
    assert torch.allclose(run.moved - before, torch.from_numpy(own.sparse.values()).view(SHAPE), atol=1e-5)
