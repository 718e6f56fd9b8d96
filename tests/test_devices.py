"""`launch` with autocast, torch.compile and BatchNorm, in each style of script. `make test-gpu` runs it on a GPU."""

import subprocess

import pytest
import torch
from ddp_script import accuracy
from device_scripts import build
from support import PROGRAM, TESTS
from torch import nn

import mpifgm
from mpifgm.launch import rank
from mpifgm.launch.weights import Weights
from mpifgm.runtime import placement
from mpifgm.tensors.copies import Copies
from mpifgm.tensors.module import Tensors

ON_A_GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", ON_A_GPU])
@pytest.mark.parametrize("style", ["plain", "lightning", "trainer"])
def test_every_rank_saves_one_trained_model(tmp_path, style, device):
    command = [*PROGRAM, "launch", "--sites", "2", "--out", "run", TESTS / "device_scripts.py", style, device]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    first, second = (torch.load(tmp_path / f"own-{number}.pt") for number in range(2))
    (model := build()).load_state_dict(first)
    assert all(torch.equal(first[name], second[name]) for name, _ in model.named_parameters())
    assert accuracy(model.eval()) > 0.85 and 0 < mpifgm.Run(tmp_path / "run").summary()["training_loss"] < 1


@pytest.mark.parametrize(("count", "local_rank", "shown"), [(1, "0", "0"), (2, "0", "0"), (3, "2", None)])
def test_a_local_rank_is_always_the_number_of_a_gpu_that_the_rank_sees(monkeypatch, count, local_rank, shown):
    monkeypatch.setattr(rank.os, "environ", environment := {})
    monkeypatch.setattr(placement, "count_gpus", lambda: count)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    rank._take_a_node(2, [(site, "box") for site in range(3)])
    assert (environment["LOCAL_RANK"], environment.get("CUDA_VISIBLE_DEVICES")) == (local_rank, shown)


def test_a_host_whose_gpu_torch_cannot_use_says_so(tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(placement, "_DEVICES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(placement.os, "environ", {})
    assert placement.choose_device("auto", 0).type == "cpu" and "nvidia-smi" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("never_waits", [False, True], ids=["as on a CPU", "as on a GPU"])
def test_an_edit_of_the_shown_weights_reaches_the_sites_own_and_leaves_its_drift(monkeypatch, dtype, never_waits):
    monkeypatch.setattr("mpifgm.launch.weights.is_accelerator", lambda device: never_waits)
    nn.init.ones_((model := nn.Linear(2, 2).to(dtype)).weight)
    weights = Weights(copies := Copies(Tensors(model)))
    weights.take_own()
    model.weight.data += 0.5
    weights.show()
    assert model.weight.eq(1).all()
    model.weight.data[0] = 0
    weights.take_own()
    assert model.weight.tolist() == [[0.5, 0.5], [1.5, 1.5]] and copies.anchor[0].tolist() == [[0, 0], [1, 1]]
    assert copies.drift(0).eq(0.5).all() and weights.kept_by_the_script().keys() == {0}
