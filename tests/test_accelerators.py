"""The path made for GPUs, driven on a CPU: what it asks of the device, and that lateness changes no result."""

from collections import Counter
from concurrent.futures import Future

import numpy as np
import pytest
import torch
from support import Rounds, anchor_digest, anchors_after_rounds, sync_for
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from mpifgm.compression.base import HOST
from mpifgm.compression.segments import Segment
from mpifgm.compression.update import Rate, Update
from mpifgm.errors import RunError
from mpifgm.messages import Send
from mpifgm.protocols import rounds
from mpifgm.sync import replica, sparse, whitening
from mpifgm.sync.averager import Averager
from mpifgm.sync.whitening import speeds_of, whiten, whiten_in_part
from mpifgm.tensors import copies
from mpifgm.tensors.devices import to_host
from mpifgm.tensors.module import Tensors
from mpifgm.transport.base import instant_network
from mpifgm.transport.wire import Wire

SYNC = sync_for(10**6)
RATE = Averager([Segment("", (10**6,), "float32")], SYNC, None).rate(2)._replace(shares_moments=False)
WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_linalg_eigh", "_linalg_check_errors"}


class Counting(TorchDispatchMode):
    """Sees this thread alone, as the training thread is what must not wait."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.counts["waits"] += operation.overloadpacket.__name__ in WAITING
        self.counts["calls"] += not operation.is_view
        return operation(*args, **(kwargs or {}))


class Copying(TorchFunctionMode):
    """On a CPU a copy to the host is no operation, so it shows only as a call of a tensor's method."""

    def __init__(self):
        super().__init__()
        self.blocking = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        to_the_host = name == "to" and "cpu" in [*filter(lambda a: isinstance(a, str), args), kwargs.get("device")]
        self.blocking += name in ("cpu", "tolist") or (to_the_host and not kwargs.get("non_blocking"))
        return function(*args, **kwargs)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    for module in (replica, copies, whitening, sparse):
        monkeypatch.setattr(module, "is_accelerator", lambda device: True)


def trained(seed, may_lag=True, dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9000, 128), *(nn.Linear(128, 128) for _ in range(20))).to(dtype)
    site = replica.TensorReplica(Tensors(model))
    site.configure(SYNC, may_lag)
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn(parameter.shape)
    site.after_batch()
    return site


def finished(value):
    return value.result() if isinstance(value, Future) else value


def exchange(sites, rate=RATE):
    merger = Averager(sites[0].layout, SYNC, {i: array.copy() for i, array in enumerate(sites[0].anchor_arrays())})
    for number, site in enumerate(sites, 1):
        merger.add(finished(site.capture(8, rate).update), number)
    step = merger.step(len(sites), final=False, sites=len(sites))
    for number, site in enumerate(sites, 1):
        assert step.for_site(number).sparse.parts[number - 1] is None
        site.apply(step.for_site(number))
    return merger


def test_a_drift_test_never_waits_and_is_read_a_batch_late(as_on_a_gpu):
    site = trained(1)
    with Counting() as test:
        assert site.drift_norm2() == 0
    assert test.counts["waits"] == 0 and test.counts["calls"] <= 12
    site.after_batch()
    assert site.drift_norm2() == pytest.approx(1e-4 * sum(segment.size for segment in site.layout), rel=0.01)


def test_a_round_never_waits_and_gives_what_a_waiting_one_does(as_on_a_gpu):
    late, prompt = ([trained(seed, may_lag) for seed in (1, 2)] for may_lag in (True, False))
    with Counting() as round_:
        exchange(late)
    exchange(prompt)
    assert round_.counts["waits"] == 0 and round_.counts["calls"] <= 2 * 200
    assert anchor_digest(late[0]) == anchor_digest(late[1]) == anchor_digest(prompt[0])
    assert torch.equal(late[0].tensors[0], prompt[0].tensors[0])


@pytest.mark.parametrize("flush", [0.0, 2.0])
def test_the_default_round_never_waits_for_batchnorm_or_for_adam(as_on_a_gpu, flush):
    model = nn.Sequential(*(layer for _ in range(25) for layer in (nn.Linear(64, 64), nn.BatchNorm1d(64))))
    optimizer, sync = torch.optim.Adam(model.parameters()), SYNC
    site = replica.TensorReplica(Tensors(model, optimizers=[optimizer]))
    site.configure(sync, may_lag=True)
    merger = Averager(site.layout, sync, None)
    for _ in range(2):
        model(torch.randn(8, 64)).square().sum().backward()
        optimizer.step()
        with Counting() as round_, Copying() as copies:
            capture = site.capture(8, Rate(0.03, flush=flush))
            merger.add(capture.update.result(), 1)
            site.apply(merger.step(1, final=False).for_site(1))
    assert round_.counts["waits"] == copies.blocking == 0 and round_.counts["calls"] <= 400
    with Copying() as copies:
        to_host(site.tensors[0])
    assert copies.blocking == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_after_a_sparse_round_all_anchors_are_equal_and_no_drift_is_left(dtype):
    sites = [trained(seed, dtype=dtype) for seed in (1, 2, 3)]
    merger = exchange(sites)
    for site in sites:
        assert all(map(np.array_equal, site.anchor_arrays(), merger.anchor.values())) and site.drift_norm2() == 0


@pytest.mark.parametrize("sites", [3, 8], ids=["relayed", "merged by rank 0"])
def test_a_gpu_and_a_cpu_round_a_step_alike(monkeypatch, sites):
    def put_on_its_device(site):
        monkeypatch.setattr(sparse, "is_accelerator", lambda device: site == 1)

    assert len(set(anchors_after_rounds(Rounds(lambda: nn.Linear(300, 200), sites), put_on_its_device))) == 1


def test_what_a_site_has_not_sent_stays_in_its_weights():
    site = trained(1)
    before, drift = site.copies.anchor[0].clone(), site.tensors[0] - site.copies.anchor[0]
    exchange([site], RATE._replace(bit_rate=RATE.bit_rate / 4, whitens=False, own_weight=1.0, flush=0.0))
    sent = site.copies.anchor[0] - before
    assert 0 < (sent != 0).float().mean() < 0.1
    assert torch.allclose(sent + site.tensors[0] - site.copies.anchor[0], drift, atol=1e-5)


def test_weights_that_are_not_finite_are_never_sent(as_on_a_gpu):
    site = trained(1)
    site.tensors[3][0, 0] = torch.nan
    with pytest.raises(RunError, match="no longer finite"):
        site.capture(8, RATE).update.result()


@pytest.mark.parametrize(("step", "most", "share"), [(0.0001, 1, 0.25), (0.0015, 1, 0.5), (0.1, 1, 1), (0.1, 0.5, 0.5)])
def test_a_drift_is_whitened_as_far_as_it_is_large_beside_its_weights(step, most, share):
    plain = torch.randn(1, 64, 64, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -1, 64)
    whiten(whitened := plain.clone())
    whiten_in_part(drift := plain.clone(), speeds_of(plain, plain.norm()[None] / step, 1).clamp(max=most))
    assert torch.allclose(drift, plain.lerp(whitened, share), atol=1e-5)


def test_a_matrix_whose_length_overflows_has_the_full_speed():
    assert speeds_of(torch.full((1, 64, 64), 1e30), torch.tensor([torch.inf]), 1) == 1


def test_whitening_evens_out_the_singular_values_and_keeps_the_length():
    torch.manual_seed(0)
    matrices = torch.randn(2, 256, 64) * torch.logspace(0, -0.8, 64) @ torch.linalg.qr(torch.randn(64, 64)).Q
    before = torch.linalg.svdvals(matrices)
    whiten(matrices)
    after = torch.linalg.svdvals(matrices)
    assert (before[:, 0] / before[:, -1] > 6).all() and (after[:, 0] / after[:, -1] < 1.6).all()
    assert torch.allclose(after.norm(dim=1), before.norm(dim=1))


def test_a_drift_that_is_still_being_packed_holds_back_later_messages():
    sender, receiver = (Wire(end, rounds.MESSAGES) for end in instant_network(2))
    sender.send([Send(1, rounds.Drift(0, 8, 1.0, packing := Future())), Send(1, rounds.Overdue(1))])
    assert not list(receiver.receive())
    packing.set_result(Update())
    sender.send(())
    assert [message for _, message in receiver.receive()] == [rounds.Drift(0, 8, 1.0, Update()), rounds.Overdue(1)]


def test_a_thin_matrix_is_whitened_as_if_it_were_padded_to_a_square():
    thin = torch.randn(3, 8, 128, generator=torch.Generator().manual_seed(0)).cumsum(1)
    padded = torch.cat([thin, torch.zeros(3, 120, 128)], 1)
    whiten(thin), whiten(padded)
    assert torch.allclose(thin, padded[:, :8], atol=1e-3)


@pytest.mark.slow
def test_a_message_that_is_handled_in_pieces_gives_the_same_bits(monkeypatch):
    def after_a_flush():
        exchange(sites := [trained(seed) for seed in (1, 2, 3)], RATE._replace(flush=2.0))
        return anchor_digest(sites[0]), sites[0].tensors[0]

    whole = after_a_flush()
    monkeypatch.setattr("mpifgm.sync.sparse._PIECE", 1000)
    in_pieces = after_a_flush()
    assert in_pieces[0] == whole[0] and torch.equal(in_pieces[1], whole[1])


@pytest.mark.parametrize("values", [lambda x: x, lambda x: x.round(), lambda x: x * (np.arange(len(x)) % 9 == 0)])
def test_the_largest_of_a_long_row_are_those_that_sorting_finds(values):
    row = np.abs(values(np.random.default_rng(0).normal(size=100_000))).astype(np.float32)
    assert np.array_equal(HOST.largest(row, 4500), np.sort(np.argsort(-row, kind="stable")[:4500]))
