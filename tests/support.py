"""Ways to run mpifgm from a test."""

import functools
import math
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
from safetensors.torch import load_file

import mpifgm
from mpifgm import config as configs
from mpifgm import serial
from mpifgm.compression import sparse
from mpifgm.compression.base import HOST, Encoded
from mpifgm.compression.segments import common_segments, digest, trained_size
from mpifgm.compression.update import Update
from mpifgm.learning.scoring import Score
from mpifgm.runtime.drivers.launch import mpirun_command
from mpifgm.runtime.drivers.simulator import Simulator
from mpifgm.runtime.site.opening import Session
from mpifgm.runtime.site.workload import Workload
from mpifgm.sync.averager import Averager
from mpifgm.sync.config import SyncConfig, Task
from mpifgm.sync.replica import TensorReplica
from mpifgm.tensors.module import Tensors

TESTS = Path(__file__).parent
ROOT = TESTS.parent
TOYS = TESTS / "toys.py"
PROGRAM = [sys.executable, "-m", "mpifgm"]
SMALL = "model.hidden=8 data.batch_size=16 stop.batches=120 threads=1 device=cpu"
# Lasts a few seconds on any machine, so that a fault can strike half-way, and starts quickly.
PACED = f"model.name=passive-aggressive data.name={TOYS}:stream data.args.pause=0.015 data.test_path={TOYS}:blobs"

# One entry for each way of synchronising. The first is the default, on a model that is large enough to compress.
PROTOCOLS = {
    "fgm": "model.hidden=32",
    "fgm-tiny": "",
    "fgm-quadratic": "protocol.safe_function=quadratic protocol.threshold=0.3 protocol.check_every=2",
    "fgm-safe": "protocol.rebalance=safe protocol.cutoff=0.05 protocol.threshold=0.3",
    "fgm-published": "protocol.rebalance=published protocol.threshold=0.3 sync.max_lag=0",
    "fgm-compressed": "sync.bits=4 sync.low_rank=2 sync.max_lag=3",
    "fgm-sparse": "sync.density=0.1",
    "dms": "protocol.name=dms protocol.threshold=0.3",
    "gm": "protocol.name=gm",
    "periodic": "protocol.name=periodic protocol.period=5 sync.bits=8",
    "async": "protocol.name=async protocol.period=3",
    "fda-linear": "protocol.name=fda",
    "fda-sketch": "protocol.name=fda protocol.estimate=sketch protocol.check_every=2",
    "consensus": "protocol.name=consensus protocol.period=3",
    "consensus-exact": "protocol.name=consensus protocol.iterations=exact protocol.period=4 protocol.graph=grid",
    "elm-exact": "model.name=elm data.drift=hybrid model.grow_at=[[30,3]] protocol.threshold=0.3",
    "elm-average": "model.name=elm model.merge=average data.drift=hybrid model.grow_at=[[30,3]] protocol.name=dms",
    "passive-aggressive": "model.name=passive-aggressive protocol.name=dms",
}


class SparseCodec(NamedTuple):
    """One array through the sparse codec's bytes, as a site would choose its values."""

    density: float

    def encode(self, values, backend=HOST):
        values = backend.to_host(values)
        places = HOST.largest(np.abs(values).ravel(), math.ceil(values.size * self.density))
        payload = sparse.pack(values.shape, sparse.Entries(places, sparse.signed(values.ravel()[places])))
        return Encoded(payload, backend.from_host(payload.values()))

    def largest_size(self, shape):
        return sparse.largest_size(int(np.prod(shape)), math.ceil(math.prod(shape) * self.density))


class Rounds:
    """The sites' replicas and rank 0's merger, put together as a run does it. `keys` are of the `[sync]` table."""

    def __init__(self, build, sites, **keys):
        self.sites = []
        for _ in range(sites):
            torch.manual_seed(0)
            self.sites.append(TensorReplica(Tensors(build())))
        layout = self.sites[0].layout
        self.sync = sync_for(trained_size(layout), **keys)
        for site in self.sites:
            site.configure(self.sync)
        anchor = {index: array.copy() for index, array in enumerate(self.sites[0].anchor_arrays())}
        self.merger = Averager(layout, self.sync, anchor)

    def exchange(self, batches=8, before_a_step=lambda site: None, **changes):
        rate = self.merger.rate(len(self.sites))._replace(flush=0.0, **changes)
        for number, site in enumerate(self.sites, 1):
            self.merger.add(over_the_wire(site.capture(batches, rate).update), number, batches=batches)
        step = self.merger.step(len(self.sites), final=False, sites=len(self.sites))
        for number, site in enumerate(self.sites, 1):
            before_a_step(number)
            site.apply(over_the_wire(step.for_site(number)))


def anchors_after_rounds(rounds, before_a_step=lambda site: None):
    """The digests of the sites' anchors and of rank 0's, after dense messages that overlap in most places."""
    for _ in range(3):
        for site in rounds.sites:
            for index in site.copies.trained():
                site.tensors[index].data += 0.01 * torch.randn_like(site.tensors[index])
        rounds.exchange(2, before_a_step, bit_rate=1.0)
    return [*map(anchor_digest, rounds.sites), digest(rounds.merger.anchor.values())]


def sync_for(parameters, **keys):
    return SyncConfig(**keys).resolve(Task(parameters, may_guard=True))


def over_the_wire(value, kind=Update):
    return serial.as_type(kind, serial.loads(serial.dumps(value)))


def configure(words=""):
    return configs.load("demo", f"{SMALL} {words}".split())


def simulator(out, words="", sites=3, conditions=None):
    return Simulator(configure(words), Path(out), sites, conditions)


def simulate(out, words="", sites=3, conditions=None):
    assert simulator(out, words, sites, conditions).run() == 0
    return mpifgm.Run(out)


def together(out, sites, steps, conditions=None, **keys):
    """A script's loop at each simulated site, which is a model, its optimiser, and a function that trains batch n."""
    config = configs.for_a_script(configs.overridden({"checkpoint": {"every": 0}, "threads": 1}, keys))

    def work(node, config, out):
        node.configure(config)
        yield from node.arrive()
        model, optimizer, train = sites[node.rank - 1]
        replica = TensorReplica(Tensors(model, optimizers=[optimizer]))
        runner = yield from Session(node, Workload(out, replica, {}, own_loop=True)).open()
        while node.batches < steps and (yield from runner.until_turn()):
            train(node.batches)
            runner.after_batch(Score())
            yield True
        yield from runner.until_end()
        return 0

    assert Simulator(config, Path(out), len(sites), conditions, work).run() == 0
    return sites[0][0]


def at_each_turn(sim, function):
    """Calls `function` whenever rank 0's loop is about to look for events."""
    poll = sim.hub.poll
    sim.hub.poll = lambda: (function(), poll())[1]


def weights(out):
    return load_file(Path(out, "model.safetensors"))


def same_model(first, second):
    ours, theirs = weights(first), weights(second)
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


@functools.cache
def _warm_server():
    folder = tempfile.TemporaryDirectory()
    command = [sys.executable, TESTS / "warm.py", "serve", f"{folder.name}/socket"]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)  # it ends when this process does
    server.stdout.readline()
    script = Path(folder.name, "socket.sh")
    script.write_text(f'#!/bin/sh\nexec {shlex.join(_stand_in(folder))} "$@"\n')
    script.chmod(0o700)
    return folder, server


def python(*words):
    """The command that runs `python WORDS`, without the time that its imports take."""
    return [*_stand_in(_warm_server()[0]), *map(str, words)]


def _stand_in(folder):
    return [sys.executable, "-S", str(TESTS / "warm.py"), f"{folder.name}/socket"]


def cli(*words, **options):
    return subprocess.run(python("-m", "mpifgm", *words), capture_output=True, text=True, timeout=120, **options)


def mpirun(ranks, *words, environment=None, timeout=180, **options):
    command, base = mpirun_command(ranks)
    base |= {"PYTHONPATH": os.pathsep.join([str(TESTS), base.get("PYTHONPATH", "")])} | (environment or {})
    command += ["--timeout", str(timeout), *(python(*words[1:]) if words[0] == sys.executable else map(str, words))]
    return subprocess.run(command, env=base, capture_output=True, text=True, timeout=timeout + 20, **options)


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def ranks_of(process):
    """The processes of a job that this test started, by rank."""
    members = _real(process).children(recursive=True)
    return {int(rank): _real(p) for p in members if (rank := p.environ().get("OMPI_COMM_WORLD_RANK"))}


def _real(process):
    link = Path(f"{_warm_server()[0].name}/socket.{process.pid}")
    return psutil.Process(int(link.readlink().name) if link.is_symlink() else process.pid)


def anchor_digest(replica):
    return digest(replica.anchor_arrays(common_segments(replica.layout)))
