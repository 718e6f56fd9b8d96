"""What must hold on a GPU. Skipped without one."""

import itertools
import sys

import numpy as np
import pytest
import torch
import toys
from support import PROTOCOLS, Rounds, anchors_after_rounds, mpirun, simulate, weights
from test_groups import launch

from mpifgm.runtime import placement
from mpifgm.sync.config import Sync
from mpifgm.sync.replica import TensorReplica
from mpifgm.tensors.module import Tensors

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def test_placement():
    assert placement.choose_device("cuda", torch.cuda.device_count()) == torch.device("cuda", 0)


def test_the_drift_test_takes_under_a_third_of_a_copy_of_the_model():
    replica = TensorReplica(Tensors(model := toys.linear(4096, 4096).cuda()))
    model.weight.data += 0.01
    torch.cuda.reset_peak_memory_stats()
    assert replica.drift_norm2() == pytest.approx(4096**2 * 1e-4, rel=1e-3)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < model.weight.nbytes / 3


def test_the_codec_encodes_on_the_device():
    replica = TensorReplica(Tensors(model := toys.linear(300, 200).cuda()))
    replica.configure(Sync(8, 4))
    change = torch.randn(200, 2) @ torch.randn(2, 300)
    model.weight.data += change.cuda()
    assert (
        np.allclose(replica.capture().update.tensors[0].values(), change, atol=0.3)
        and replica.state_dict()["residuals"][0].is_cuda
    )


@pytest.mark.parametrize("sites", [3, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sites_on_gpus_and_on_cpus_have_the_same_anchor(sites, dtype):
    devices = itertools.cycle(["cuda", "cpu"])
    rounds = Rounds(lambda: torch.nn.Linear(1500, 1000).to(next(devices), dtype), sites)
    assert len(set(anchors_after_rounds(rounds))) == 1


@pytest.mark.parametrize("name", PROTOCOLS)
def test_every_protocol_and_learner(tmp_path, name):
    words = f"{PROTOCOLS[name]} model.hidden=64 stop.batches=600"
    on_a_gpu, on_a_cpu = (simulate(tmp_path / device, f"{words} device={device}") for device in ("cuda", "cpu"))
    assert on_a_gpu.about(1)["device"].startswith("cuda") and on_a_gpu.summary()["accuracy"] > 0.8
    assert on_a_gpu.summary()["accuracy"] == pytest.approx(on_a_cpu.summary()["accuracy"], abs=0.03)


def test_the_elm_matches_the_cpu(tmp_path):
    on = [
        weights(simulate(tmp_path / device, f"model.name=elm timing=lockstep device={device}").path)
        for device in ("cpu", "cuda")
    ]
    assert torch.allclose(on[0]["beta"], on[1]["beta"], atol=1e-2)


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_two_ranks_that_share_it_match_one_with_twice_the_batch(tmp_path, monkeypatch, how):
    monkeypatch.setenv("DEVICE", "cuda")
    launch(tmp_path, 3, 1, "training-plain-exact")
    launch(tmp_path, 5, 2, f"training-{how}-exact", f"training-{how}-sparse")
    ours, theirs = (weights(tmp_path / f"training-{name}-exact") for name in (how, "plain"))
    assert all(torch.allclose(ours[key], theirs[key], atol=1e-4) for key in ours)


@pytest.mark.parametrize("stream", ["default_stream", "Stream"])
def test_join(tmp_path, stream):
    (tmp_path / "loop.py").write_text(f"""
import mpifgm, torch, toys
me = mpifgm.init(device="cuda")
torch.cuda.set_stream(torch.cuda.{stream}())
model = toys.Awkward().to(me.device)
optimizer, scaler = torch.optim.Adam(model.parameters(), 0.02), torch.amp.GradScaler()
x, y = (part.to(me.device) for part in toys.blobs(me.index)[:])
with mpifgm.join(model, optimizer, out="run"):
    for _ in range(60):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = torch.nn.functional.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
assert (model.eval()(x).argmax(1) == y).float().mean() > 0.9
""")
    done = mpirun(3, sys.executable, "loop.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
