"""Run by test_groups.py as `groups.py ROOT RANKS_PER_SITE SCENARIO...`: sites of several ranks under DDP and FSDP."""

import os
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
import torch
import toys
from mpi4py import MPI
from safetensors.torch import save_file
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

import mpifgm

ROOT, SIZE = Path(sys.argv[1]), sys.argv[2]
EXACT = {"timing": "lockstep", "sync": {"bits": 32, "low_rank": 0, "momentum": 0, "max_lag": 0}, "threads": 1}
SETTINGS = {
    "exact": EXACT,
    "default": {"checkpoint": {"every": 0.2}},
    "sparse": {"sync": {"density": 0.05}},
    "sparsely": {"timing": "lockstep", "sync": {"density": 0.05}},
    "factored": {
        "timing": "lockstep",
        "sync": {"bits": 4, "low_rank": 8},
        "protocol": {"name": "periodic", "period": 8},
    },
}
CODECS = {"auto": {}, "dense": {"bits": 4}, "factored": {"low_rank": 2}, "sparse": {"codec": "sparse", "density": 0.2}}
if SIZE == "host":  # three ranks on one pretend host, and one on another
    socket.gethostname = lambda: "localhost" if MPI.COMM_WORLD.Get_rank() < 4 else "127.0.0.1"
me = mpifgm.init(device=os.environ.get("DEVICE", "cpu"), ranks_per_site=SIZE if SIZE == "host" else int(SIZE))
assert (distributed.get_rank(), distributed.get_world_size()) == (me.rank, me.ranks)
assert (os.environ["RANK"], os.environ["LOCAL_WORLD_SIZE"]) == (str(me.rank), str(me.ranks))
X, Y = (part.to(me.device) for part in toys.blobs(me.index, 640)[:])


def build(how, optimiser=torch.optim.SGD):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 132), nn.Tanh(), nn.Linear(132, 127), nn.Tanh(), nn.Linear(127, 3)).to(me.device)
    if how == "fsdp":
        fully_shard(model[2], shard_placement_fn=lambda weight: Shard(weight.ndim - 1) if me.index else None)
        fully_shard(model)
    model = nn.parallel.DistributedDataParallel(model) if how == "ddp" else model
    return model, optimiser(model.parameters(), 0.05 if optimiser is torch.optim.SGD else 0.003)


def learn(model, optimizer, step):
    """A site's batch is 60 examples, however many ranks share it."""
    rows = (step * 60 + torch.arange(60)[me.rank :: me.ranks]) % len(Y)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(X[rows]), Y[rows]).backward()
    optimizer.step()


def gathered(tensor):
    """On the CPU, because torch 2.11 crashes in `full_tensor` where Gloo carries CUDA tensors."""
    if not isinstance(tensor, DTensor):
        return tensor.cpu()
    mesh, shape, stride = DeviceMesh.from_group(distributed.group.WORLD, "cpu"), tensor.shape, tensor.stride()
    return DTensor.from_local(
        tensor.to_local().cpu(), mesh, tensor.placements, shape=shape, stride=stride
    ).full_tensor()


def whole(model):
    return {name: gathered(p.detach()).clone() for name, p in getattr(model, "module", model).named_parameters()}


def keep(name, model):
    save_file(whole(model), ROOT / f"{name}-{me.shard}.safetensors")


def training(name, how, setting):
    model, optimizer = build(how)
    with mpifgm.join(model, optimizer, out=ROOT / name, **SETTINGS[setting]) as site:
        for step in range(24):
            learn(model, optimizer, step)
            site.log({"step": step})
            if how == "ddp":
                ours = torch.cat([p.detach().flatten() for p in model.parameters()])
                distributed.broadcast(first := ours.clone(), 0)
                assert torch.equal(ours, first), f"the replicas differ after step {step}"
            if step == 14:
                with site.shared(), torch.no_grad():
                    output = model(X)
                    time.sleep(0.7 * (setting == "sparse" and not me.index))
                distributed.broadcast(first := output.clone(), 0)
                assert torch.equal(output, first), "the ranks were shown different shared models"
                assert site.mean(me.shard) == pytest.approx((me.shards - 1) / 2)
    keep(name, model)
    assert (model(X).argmax(1) == Y).float().mean() > 0.5


def resuming(name, how):
    """A signal at one rank that does not speak stops all at one batch."""
    for out, stops in ((f"{name}-unbroken", False), (name, True), (name, False)):
        model, optimizer = build(how, torch.optim.Adam)
        try:
            with mpifgm.join(model, optimizer, out=ROOT / out, **SETTINGS["sparsely"]) as site:
                for step in range(site.steps, 16):
                    learn(model, optimizer, step)
                    if stops and step == 6 and me.shard == 1:
                        signal.raise_signal(signal.SIGUSR1)
        except SystemExit as exit:
            assert exit.code == 75
            return


def stopping(name):
    model, optimizer = build("ddp")
    with mpifgm.join(model, optimizer, out=ROOT / name) as site:
        for step in range(10**6):
            learn(model, optimizer, step)
            if step == 5 and me.shard == 1:
                site.stop()
    keep(name, model)


def resumed(name, how):
    model, optimizer = build(how, torch.optim.Adam)
    with mpifgm.join(model, optimizer, out=ROOT / f"resuming-{how}", **SETTINGS["sparsely"]) as site:
        assert site.steps > 6
        for step in range(site.steps, 16):
            learn(model, optimizer, step)


def restoring_the_best(name):
    model, optimizer = build("fsdp")
    with mpifgm.join(model, optimizer, out=ROOT / name) as site:
        for step in range(14):
            learn(model, optimizer, step)
            if step == 8:
                with site.shared():
                    best = {key: value.clone() for key, value in model.state_dict().items()}
                    save_file(whole(model), ROOT / f"best-{me.shard}.safetensors")
        model.load_state_dict(best)


def weighing(name):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    with mpifgm.join(model, out=ROOT / name, **EXACT) as site:
        model.weight.data += 4 + 8 * me.index
        site.step()


def pair(name, how, codec, kind, timing, event):
    """Site 2 has no new batch when it is collected, finishes early, or is away for many rounds."""
    torch.manual_seed(0)
    model = toys.of_kind(kind)
    model = fully_shard(model) if how == "fsdp" else nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01)
    x, done = X.bfloat16() if kind == "bf16" else X, ROOT / f"{name}.done"
    with mpifgm.join(model, optimizer, out=ROOT / name, timing=timing, sync=CODECS[codec]) as site:
        for step in range(4 if event == "early" and me.index else 24):
            rows = (step * 60 + torch.arange(60)[me.rank :: me.ranks]) % len(Y)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]).float(), Y[rows]).backward()
            optimizer.step()
            if (event, timing, me.index, step) == ("away", "free", 1, 2):
                with site.shared():
                    while not done.exists():
                        time.sleep(0.02)
        if not me.index:
            done.touch()
    keep(name, model)
    assert (model.eval()(x).argmax(1) == Y).float().mean() > 0.7


def uneven(name, timing):
    model, optimizer = build("ddp")
    with mpifgm.join(model, optimizer, out=ROOT / name, timing=timing):
        for step in range(13 + me.rank):
            learn(model, optimizer, step)


def failing(name, fault):
    model, optimizer = build("plain" if fault == "unwrapped" else "ddp")
    with mpifgm.join(model, optimizer, out=ROOT / name, fault_tolerance=fault == "tolerated"):
        for step in range(60):
            learn(model, optimizer, step)
            if step == 10 and me.shard == 3 and fault == "raising":
                raise KeyError("a bug")
            if step == 10 and me.shard == 3 and fault == "tolerated":
                os.kill(os.getpid(), signal.SIGKILL)


for scenario in sys.argv[3:]:
    function, *arguments = scenario.split("-")
    globals()[function](scenario, *arguments)
