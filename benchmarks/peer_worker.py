"""One of PyTorch's own methods on the `mnist` preset's model, streams and schedule. Run by peers.py."""

import argparse
import json
import tempfile
import time
import tomllib
from importlib import resources
from typing import Any

import torch
from torch import distributed, multiprocessing
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.algorithms.model_averaging import averagers, utils
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from mpifgm.data.base import Reader
from mpifgm.data.config import DataConfig
from mpifgm.data.embedded import fetch_mnist
from mpifgm.data.source import Source
from mpifgm.data.stream import held_out_batches
from mpifgm.learning.config import ModelConfig, OptimizerConfig
from mpifgm.learning.networks import autocast, build_network, build_optimizer

SITES = 4


def work(rank: int, options: argparse.Namespace, preset: dict[str, Any], data: DataConfig, store: str) -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}/store", rank=rank, world_size=SITES)
    source = Source(data, options.seed, rank + 1, SITES)
    schema = Reader.agree({1: source.summary()}, data)
    stream = source.stream(schema)
    architecture = ModelConfig(**preset["model"])
    schedule = OptimizerConfig(**preset["optimizer"] | {"lr": options.lr})
    model = trained = build_network(architecture, schema.shape, schema.outputs, options.seed)
    optimizer = build_optimizer(schedule, model)
    averager = averagers.PeriodicModelAverager(options.setting) if options.method == "averager" else None
    if not averager:
        # Like mpifgm, start from the seed and skip the first broadcast. PowerSGD on Gloo needs one bucket.
        trained = DistributedDataParallel(model, bucket_cap_mb=100, init_sync=False)
    if options.method == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, options.setting, start_powerSGD_iter=2)
        trained.register_comm_hook(state, powerSGD_hook.powerSGD_hook)

    torch.manual_seed(options.seed * SITES + rank)
    quota = options.batches // SITES
    distributed.barrier()
    start = time.perf_counter()
    for number in range(quota):
        x, y = stream.batch(number)
        optimizer.param_groups[0]["lr"] = schedule.rate(number, quota)
        optimizer.zero_grad()
        with autocast(architecture, torch.device("cpu")):
            loss = functional.cross_entropy(trained(x), y)
        loss.backward()
        optimizer.step()
        if averager:
            averager.average_parameters(model.parameters())
    if averager:
        utils.average_parameters(model.parameters(), distributed.group.WORLD)
    distributed.barrier()
    seconds = time.perf_counter() - start
    if rank == 0:
        held_out = Source(data, options.seed, 0, SITES).held_out(schema)
        with torch.no_grad():
            hits = torch.cat([model.eval()(x).argmax(1) == y for x, y in held_out_batches(held_out, 0)])
        print(json.dumps({"accuracy": hits.double().mean().item(), "train_seconds": seconds}))
    distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["ddp", "powersgd", "averager"])
    parser.add_argument("--setting", type=int, help="PowerSGD's rank, or the averager's period")
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batches", type=int, default=2000)
    parser.add_argument("--holdout", type=float)
    parser.add_argument("--data")
    options = parser.parse_args()
    preset = tomllib.loads((resources.files("mpifgm") / "presets/mnist.toml").read_text())
    data = DataConfig(**preset["data"], path=options.data, holdout=options.holdout)
    fetch_mnist(data)
    import torch._dynamo  # noqa: F401  (optimisers load it; once before the fork is quicker than four times)

    with tempfile.TemporaryDirectory() as store:
        multiprocessing.start_processes(work, (options, preset, data, store), SITES, start_method="fork")


if __name__ == "__main__":
    main()
