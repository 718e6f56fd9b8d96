"""What mpifgm costs beside the training itself. Run it on an otherwise idle machine.

lenet        one LeNet site under mpirun against a plain torch loop, at the same time, on a core each
checkpoint   how long a LeNet site stands still for a checkpoint
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
from harness import Ledger, Result, parser, train
from torch.nn import functional

import mpifgm
from mpifgm import config as configs
from mpifgm.data.base import Reader
from mpifgm.data.source import Source
from mpifgm.learning.networks import autocast, build_optimizer
from mpifgm.records.checkpoints import Checkpoints
from mpifgm.runtime.shared_model import initial_module

LEDGER = Ledger("overhead")
QUIET = "threads=1 evaluation.every=0"


def prepare(words: str, data: str | None) -> tuple:
    torch.set_num_threads(1)
    preset, *overrides = words.split()
    config = configs.load(preset, overrides + ([f"data.path={data}"] if data else []))
    source = Source(config.data, config.seed, 1, 1)
    schema = Reader.agree({1: source.summary()}, config.data)
    return config, source.stream(schema), initial_module(config, schema)


def plain_loop(words: str, data: str | None, started: Path) -> float:
    """Seconds for the batches that the site trains, from the moment that the site starts."""
    config, stream, model = prepare(words, data)
    optimizer = build_optimizer(config.optimizer, model)
    while not list(started.glob("*/run/rank-1.h5")):
        time.sleep(0.05)
    start = time.perf_counter()
    for number in range(config.stop.batches):
        x, y = stream.batch(number)
        optimizer.zero_grad()
        with autocast(config.model, x.device):
            loss = functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    return time.perf_counter() - start


def watch(until: Callable[[], bool]) -> list[tuple[float, float]]:
    """The time and rank 0's processor time, for the job that this process started."""
    samples, coordinator = [], None
    while not until():
        try:
            for child in psutil.Process().children(recursive=True) if not coordinator else ():
                if child.environ().get("OMPI_COMM_WORLD_RANK") == "0":
                    coordinator = child
            if coordinator:
                samples.append((time.monotonic(), sum(coordinator.cpu_times()[:2])))
        except psutil.Error:
            pass
        time.sleep(0.5)
    return samples


def watched_run(words: str, data: str | None, scratch: str) -> Result:
    def rate(out: Path) -> Result:
        return {"site_seconds": mpifgm.Run(out).table("batches").filter(like="_seconds").iloc[-1].sum()}

    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(train, f"{words} {QUIET} --sites 1", data, inspect=rate, within=scratch)
        samples = watch(run.done)
    middle, late = samples[len(samples) // 2], samples[len(samples) * 4 // 5]
    return run.result() | {"coordinator_cores": (late[1] - middle[1]) / (late[0] - middle[0])}


def side_by_side(words: str, options: argparse.Namespace) -> None:
    def method() -> Result:
        with tempfile.TemporaryDirectory() as scratch, multiprocessing.get_context("spawn").Pool(1) as pool:
            plain = pool.apply_async(plain_loop, (words, options.data, Path(scratch)))
            result = watched_run(words, options.data, scratch)
            return result | {"plain_seconds": plain.get(), "speed": plain.get() / result["site_seconds"]}

    LEDGER.measure(words, method)


def checkpoint_cost(out: Path) -> Result:
    """All of the site's waiting is put down to the checkpoints, which errs on the high side."""
    taken = Checkpoints(out, 0).numbers()[0] - 1  # the last one comes after training
    each = mpifgm.Run(out).table("batches")["wait_seconds"].iloc[-1] / taken
    return {"checkpoints": taken, "seconds_each": each, "share": each / configs.RunConfig().checkpoint.every}


PARTS = {
    "lenet": lambda options: side_by_side("mnist stop.batches=1000", options),
    "checkpoint": lambda options: LEDGER.measure(
        "checkpoint",
        lambda: train(
            f"mnist stop.batches=200 checkpoint.every=1 {QUIET} --sites 1", options.data, None, checkpoint_cost
        ),
    ),
}

if __name__ == "__main__":
    chosen = parser(__doc__, PARTS).parse_args()
    for part in chosen.parts:
        PARTS[part](chosen)
