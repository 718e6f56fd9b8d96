"""Users' own loops, run under mpirun by test_join.py. Rank 0 coordinates each in turn."""

import sys
import time
from pathlib import Path

import torch
import toys
from mpi4py import MPI
from safetensors.torch import save_file

import mpifgm

ROOT, WORLD = Path(sys.argv[1]), MPI.COMM_WORLD


def setting(me, seed=0):
    torch.manual_seed(seed)
    model = toys.Awkward()
    return model, torch.optim.Adam(model.parameters(), 0.02), toys.blobs(me.index)


def learn(model, optimizer, data, number):
    x, y = data[number % 10 * 20 : number % 10 * 20 + 20]
    optimizer.zero_grad()
    for half in (slice(10), slice(10, 20)):
        with torch.autocast("cpu"):
            loss = torch.nn.functional.cross_entropy(model(x[half]), y[half])
        loss.backward()
    optimizer.step()


def keep(model, name, me):
    save_file(
        {key: value.clone() for key, value in model.state_dict().items()},
        ROOT / f"{name}-{me.index}.safetensors",
    )


def uneven(me):
    """Other seeds, other lengths, a break, and a folder for each site."""
    model, optimizer, data = setting(me, seed=me.index)
    with mpifgm.join(model, optimizer, out=ROOT / ("uneven" if me.index == 0 else "elsewhere")):
        for number in range(60):
            if me.index and number == 25:
                break
            learn(model, optimizer, data, number)
    keep(model, "uneven", me)


def validating(me, protocol):
    """Site 2 validates until site 1 has trained all its batches."""
    model, optimizer, data = setting(me)
    flag = ROOT / f"{protocol}.trained"
    with mpifgm.join(model, optimizer, out=ROOT / protocol, protocol={"name": protocol}) as site:
        for number in range(100):
            learn(model, optimizer, data, number)
            if me.index and number == 10:
                own = model.last.weight.clone()
                with site.shared():
                    shown = model.last.weight.clone()
                    while not flag.exists():
                        time.sleep(0.05)
                    assert torch.equal(model.last.weight, shown) and not torch.equal(shown, own)
        flag.touch()
    keep(model, protocol, me)


def self_taught(me):
    """A pass without gradients in the middle of each batch, and an edit of the weights during a long pause."""
    model, optimizer, data = setting(me)
    with mpifgm.join(model, optimizer, out=ROOT / "self-taught", protocol={"name": "periodic", "period": 1}):
        for number in range(12):
            first = model(data[:20][0])
            with torch.no_grad():
                target = model(data[:20][0])
            time.sleep(0.15 * me.index)
            optimizer.zero_grad()
            (first + model(data[:20][0]) - target).square().mean().backward()
            optimizer.step()
            if number == 5:
                time.sleep(0.4)
                model.unused.bias.data += 100
    assert model.unused.bias.min() > 40


def by_hand(me):
    """No optimiser; one site stops both."""
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    with mpifgm.join(model, out=ROOT / "by-hand", protocol={"name": "dms"}) as site:
        while True:
            model.bias.data += 0.1 * (me.index + 1 - model.bias.data)
            site.step()
            if me.index and site.steps == 50:
                site.stop()
    keep(model, "by-hand", me)


def resumable(me, name, signal_at=None):
    model, optimizer, data = setting(me)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.8)
    torch.manual_seed(me.index)
    keys = {"timing": "lockstep", "sync": {"bits": 4}, "state": {"scheduler": scheduler}}
    with mpifgm.join(model, optimizer, out=ROOT / name, **keys) as site:
        for number in range(site.steps, 50):
            learn(model, optimizer, data, number)
            scheduler.step()
            if (me.index, number) == (1, signal_at):
                site._loop._node.request_end("SIGUSR1", interrupt=True)


def mismatched(me):
    with mpifgm.join(torch.nn.Linear(3, 2 + me.index), out=ROOT / "mismatched"):
        pass


def raising(me):
    model, optimizer, data = setting(me)
    with mpifgm.join(model, optimizer, out=ROOT / "raising"):
        for number in range(10**6):
            learn(model, optimizer, data, number)
            if me.index and number == 5:
                raise KeyError("a bug")


SCENARIOS = [
    (uneven, (), 0),
    *((validating, (protocol,), 0) for protocol in ("fgm", "periodic", "consensus")),
    (self_taught, (), 0),
    (by_hand, (), 0),
    (resumable, ("unbroken",), 0),
    (resumable, ("broken", 20), 75),
    (resumable, ("broken",), 0),
    (mismatched, (), 2),
    (raising, (), 1),
]

# World rank 0 stays outside, and the others hear from it while they train.
group = WORLD.Split(WORLD.rank > 0)
if WORLD.rank == 0:
    for rank in range(1, WORLD.size):
        WORLD.Send(b"mine", rank)
    while not (ROOT / "over").exists():
        time.sleep(0.1)
else:
    for scenario, arguments, expected in SCENARIOS:
        try:
            status = (
                mpifgm.coordinate(group) if group.rank == 0 else scenario(mpifgm.init(group, "cpu"), *arguments) or 0
            )
        except SystemExit as exit_:
            status = exit_.code
        except KeyError:
            status = 1
        assert status == expected, (scenario, status)
    WORLD.Recv(mine := bytearray(4), 0)
    assert mine == b"mine"
    (ROOT / "over").touch()
