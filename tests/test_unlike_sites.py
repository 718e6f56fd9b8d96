"""Sites whose data differs, on the defaults: they keep close, and BatchNorm sees them all."""

import copy
import pickle

import pytest
import torch
from ddp_script import digits
from support import sync_for, together
from torch import nn

import mpifgm
from mpifgm.compression.low_rank import Factored
from mpifgm.compression.update import Rate
from mpifgm.sync.averager import Averager
from mpifgm.sync.batch_norm import SharedBatchNorm
from mpifgm.sync.shards import ShardReplica
from mpifgm.tensors.module import Tensors

SITES = 3


def network(norm=nn.BatchNorm1d):
    return nn.Sequential(nn.Linear(64, 96), norm(96), nn.ReLU(), nn.Linear(96, 10))


def own_classes(x, y):
    return x, y % SITES


def own_scale(x, y):
    owners = torch.arange(len(y)) % SITES
    return x * 2.0 ** owners[:, None], owners


def trained(out, deal, build, dtype=torch.float32, steps=200):
    x, y = digits()
    x, owners = deal(x, y)

    def site(index):
        torch.manual_seed(0)
        model, random = build().to(dtype), torch.Generator().manual_seed(index)
        optimizer, own = torch.optim.Adam(model.parameters(), 5e-3), (owners[:1400] == index).nonzero()[:, 0]

        def train(number):
            rows = own[torch.randint(len(own), (32,), generator=random)]
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows].to(dtype)), y[rows]).backward()
            optimizer.step()

        return model, optimizer, train

    model = together(out, [site(index) for index in range(SITES)], steps).eval()
    return model, (model(x[1400:].to(dtype)).argmax(1) == y[1400:]).float().mean()


@pytest.mark.parametrize("deal", [own_classes, own_scale])
def test_batchnorm_on_unlike_sites_gives_a_model_for_all_of_them_and_leaves_no_hook(out, deal):
    model, accuracy = trained(out, deal, network)
    assert accuracy > 0.8
    assert not model[1]._forward_hooks


def test_a_model_of_16_bits_keeps_close_too(out):
    assert trained(out, own_classes, lambda: network(nn.Identity), torch.bfloat16)[1] > 0.85
    assert "unlike" in set(mpifgm.Run(out).table("events")["kind"])


def test_each_site_normalises_as_one_pooled_batch_would():
    torch.manual_seed(0)
    batches = [torch.randn(50, 4) * (1 + site) + 3 * site for site in range(SITES)]
    layers = [nn.BatchNorm1d(4) for _ in batches]
    sharing = [SharedBatchNorm(Tensors(layer)) for layer in layers]
    for _ in range(150):
        for buffers in zip(*([layer.running_mean, layer.running_var] for layer in layers), strict=True):
            torch._foreach_copy_(buffers, [torch.stack(buffers).mean(0)] * SITES)
        for each in sharing:
            each.follow(SITES, range(5))
        outputs = [layer(batch) for layer, batch in zip(layers, batches, strict=True)]
    pooled = nn.BatchNorm1d(4)(torch.cat(batches))
    assert torch.allclose(torch.cat(outputs), pooled, atol=1e-3)
    assert torch.allclose(layers[0].eval()(torch.cat(batches)), pooled, atol=0.3)


def test_a_copy_of_the_model_and_a_layer_with_its_own_forward_are_left_alone():
    class Fused(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    model, x = nn.Sequential(nn.BatchNorm1d(4), Fused(4)), torch.randn(50, 4) + 5
    SharedBatchNorm(Tensors(model)).follow(SITES, range(10))
    assert copy.deepcopy(model)[0](x).mean().abs() < 1e-4 < model[0](x).mean().abs()
    assert model[1](x).min() == 0


def test_a_sharded_site_that_sends_only_factors_gets_factors_back():
    site = ShardReplica(Tensors(nn.Linear(64, 64, bias=False)), ranks=1, is_first=True, monitors=False)
    site.configure(sync := sync_for(64 * 64))
    site.tensors[0].add_(torch.randn(64, 64))
    merger = Averager(site.layout, sync, None)
    merger.add(site.joined([site.capture(2, Rate(0.1, rank=4)).update]), 1, batches=2)
    assert isinstance(merger.step(1, final=False).update.tensors[0], Factored)


def shared_batch_norm(model):
    (sharing := SharedBatchNorm(tensors := Tensors(model))).follow(3, range(len(tensors.layout)))
    return sharing


def test_a_model_that_was_compiled_before_sites_kept_close_shares_batchnorm_too():
    torch.manual_seed(0)
    plain, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)), 3 + torch.randn(16, 4)
    compiled = torch.compile(model := copy.deepcopy(plain), backend="eager")
    apart, _ = plain(x), compiled(x)
    shared_batch_norm(plain), shared_batch_norm(model)
    assert torch.allclose(compiled(x), shared := plain(x), atol=1e-5) and not torch.allclose(shared, apart, atol=0.1)
    assert torch.allclose(pickle.loads(pickle.dumps(plain))(x), apart, atol=1e-5), "a copy normalises by itself"


def test_shared_batchnorm_keeps_no_more_for_the_backward_pass_than_torchs_own():
    def kept_bytes(model):
        kept = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(t.data_ptr(), t), lambda t: t):
            model(torch.randn(8, 16, 20, 20, dtype=torch.bfloat16, requires_grad=True))
        return sum(tensor.nbytes for tensor in kept.values())

    own = kept_bytes(model := torch.nn.BatchNorm2d(16))
    shared_batch_norm(model)
    assert 0.9 * own < kept_bytes(model) < 1.1 * own
