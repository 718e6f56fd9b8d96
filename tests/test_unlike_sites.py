"""Sites whose data differs, on the defaults: they keep close, and BatchNorm sees them all."""

import copy
import pickle

import pytest
import torch
from ddp_script import digits
from support import sync_for, together
from torch import nn

import mpifgm
from mpifgm.compression.dense import Factored
from mpifgm.compression.update import Rate, Update
from mpifgm.runtime.site.group.replicas import ShardReplica
from mpifgm.sync.averager import Averager
from mpifgm.sync.base import Contribution
from mpifgm.sync.batch_norm import SharedBatchNorm, mean_of_gradient_means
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


def test_batchnorm_settles_when_sites_with_their_own_offsets_begin_to_share_it(out):
    def own_offset(x, y):
        owners = torch.arange(len(y)) % SITES
        return x + 0.5 * owners[:, None], owners

    def deeper():
        return nn.Sequential(*network()[:3], nn.Linear(96, 96), nn.BatchNorm1d(96), *network()[2:])

    assert trained(out, own_offset, deeper)[1] > 0.8
    assert "alike" not in set(mpifgm.Run(out).table("events")["kind"])


def test_a_model_of_16_bits_keeps_close_too(out):
    assert trained(out, own_classes, lambda: network(nn.Identity), torch.bfloat16)[1] > 0.85
    assert "unlike" in set(mpifgm.Run(out).table("events")["kind"])


def test_each_site_has_the_outputs_and_gradients_that_one_pooled_batch_would_but_for_damping(monkeypatch):
    monkeypatch.setattr("mpifgm.sync.batch_norm._DAMPING", 1.0)
    torch.manual_seed(0)
    batches = [(torch.randn(50, 4) * (1 + site) + 3 * site).requires_grad_() for site in range(SITES)]
    pulls = [each / each.square().mean().sqrt() for each in (1 + torch.randn(50, 4) + x.detach() / 4 for x in batches)]
    layers, loss_scales = [nn.BatchNorm1d(4) for _ in batches], (1, 1024, 1 / 64)
    sharing = [SharedBatchNorm(Tensors(layer)) for layer in layers]
    for _ in range(150):
        for buffers in zip(*([layer.running_mean, layer.running_var] for layer in layers), strict=True):
            torch._foreach_copy_(buffers, [torch.stack(buffers).mean(0)] * SITES)
        sent = [each.encode()() for each in sharing]
        step = Update(gradient_means=mean_of_gradient_means([Contribution(own, 0, 1.0) for own in sent]))
        for each, own, batch in zip(sharing, sent, batches, strict=True):
            each.hear(step, own)
            each.follow(SITES, range(5))
            batch.grad = None
        outputs = [layer(batch) for layer, batch in zip(layers, batches, strict=True)]
        torch.autograd.backward(outputs, [pull * scale for pull, scale in zip(pulls, loss_scales, strict=True)])
    pooled = (reference := nn.BatchNorm1d(4))(torch.cat(batches))
    assert torch.allclose(torch.cat(outputs), pooled, atol=1e-3)
    assert torch.allclose(layers[0].eval()(torch.cat(batches)), pooled, atol=0.3)
    *of_batches, of_weight = torch.autograd.grad(pooled, [*batches, reference.weight], torch.cat(pulls))
    for batch, wanted, scale in zip(batches, of_batches, loss_scales, strict=True):
        assert torch.allclose(batch.grad / scale, wanted, atol=5e-3)
    for layer in layers:
        layer.train().zero_grad()
    torch.autograd.backward([layer(batch) for layer, batch in zip(layers, batches, strict=True)], pulls)
    assert torch.allclose(sum(layer.weight.grad for layer in layers), of_weight, rtol=1e-2)


def test_sites_with_their_own_brightness_learn_as_a_pooled_batch_does_at_a_low_rate(out):
    x, y = digits()
    owners = torch.arange(len(y)) % SITES
    x = x / x.std() * 3.0 ** owners[:, None] + 4 * owners[:, None] * (-1) ** owners[:, None]

    def site(*indices):
        torch.manual_seed(0)
        model, random = network(), torch.Generator().manual_seed(indices[0])
        model.insert(3, nn.Sequential(nn.Linear(96, 96), nn.BatchNorm1d(96), nn.ReLU()))
        optimizer = torch.optim.SGD(model.parameters(), 0.0, 0.9)

        def train(number):
            rows = torch.cat([SITES * torch.randint(1400 // SITES, (32,), generator=random) + i for i in indices])
            optimizer.param_groups[0]["lr"] = 0.005 * min(1, (200 - number) / 80)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()

        return model, optimizer, train

    pooled, _, train = site(*range(SITES))
    for number in range(200):
        train(number)
    models = pooled, together(out, [site(index) for index in range(SITES)], 200)
    theirs, ours = ((model.eval()(x[1400:]).argmax(1) == y[1400:]).float().mean() for model in models)
    assert ours > theirs - 0.05


def test_a_gradient_penalty_sees_the_sites_own_share_of_the_statistics():
    def penalised(normalise):
        (slope,) = torch.autograd.grad((normalise(x) ** 3).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    def by_hand(x):
        """The other sites' statistics are still a mean of zero and a variance of one."""
        mean, square = x.mean(0) / 3, 2 / 3 + x.square().mean(0) / 3
        return (x - mean) / (square - mean.square() + 1e-5).sqrt()

    torch.manual_seed(0)
    x = (1 + torch.randn(16, 4)).requires_grad_()
    shared_batch_norm(layer := nn.BatchNorm1d(4))
    assert torch.allclose(penalised(layer), penalised(by_hand), rtol=1e-3, atol=1e-3)


def test_an_overflow_and_a_frozen_layer_leave_the_gradient_means_sound():
    sharing, x = shared_batch_norm(layer := nn.BatchNorm1d(4)), torch.randn(16, 4)
    assert not layer.requires_grad_(False)(x).requires_grad
    (layer(x.requires_grad_()).sum() * torch.inf).backward()
    layer(x).square().sum().backward()
    assert 0 < abs(sharing.encode()().gradient_means.values()).max() < 2
    assert not sharing.encode()().gradient_means.values().any()


def test_shared_batchnorm_goes_on_from_a_checkpoint_with_the_same_bits():
    def gradient(layer):
        (layer(x := batch.clone().requires_grad_()) ** 3).sum().backward()
        return x.grad

    batch, sharing = torch.randn(16, 4), shared_batch_norm(layer := nn.BatchNorm1d(4))
    gradient(layer)
    sharing.hear(sent := sharing.encode()(), sent)
    sharing.follow(SITES, range(5))
    gradient(layer)
    (resumed := SharedBatchNorm(Tensors(other := nn.BatchNorm1d(4)))).load_state_dict(sharing.state_dict(), range(5))
    assert torch.equal(gradient(layer), gradient(other)) and sharing.encode()() == resumed.encode()()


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
    compiled = torch.compile(model := copy.deepcopy(plain), backend="aot_eager", fullgraph=True)
    apart, _ = plain(x), compiled(x)
    sharing = shared_batch_norm(plain), shared_batch_norm(model)
    ours, shared = compiled(x), plain(x)
    assert torch.allclose(ours, shared, atol=1e-5) and not torch.allclose(shared, apart, atol=0.1)
    (ours.square().sum() + shared.square().sum()).backward()
    expected, means = (each.encode()().gradient_means.values() for each in sharing)
    assert expected.any() and abs(means - expected).max() < 0.02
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
