"""Large models.

site          a round's time and memory through `join`, for 10 and 100 million parameters, on 2 sites
sharded       the memory at each rank of one site that shards the larger model over two ranks, with FSDP2
coordinator   what each of 64 sites costs a served coordinator in a round, checks included, on one thread and on two
plan          `mpifgm plan` against three runs that its costs were not taken from
"""

import argparse
import functools
import json
import resource
import tempfile
import time
from collections.abc import Callable

import numpy as np
from harness import Ledger, Result, parser, script

import mpifgm
from mpifgm import serial
from mpifgm.compression import sparse, update, workers
from mpifgm.compression.segments import Segment
from mpifgm.compression.update import Update
from mpifgm.sync.averager import Averager
from mpifgm.sync.config import SPARSE_ROUND, Size, SyncConfig, Task
from mpifgm.sync.forecast import Costs, forecast
from mpifgm.sync.steering import Limits, State, need

LEDGER = Ledger("size")
ROUNDS = 3
# glibc's heap keeps holes, more or fewer by chance. With every tensor mapped apart, the peak is the memory in use.
ALLOCATORS = {"": {}, ", in use": {"MALLOC_MMAP_THRESHOLD_": "131072", "THP_MEM_ALLOC_ENABLE": "1"}}
WIDTH, LAYER = 1024, 1 << 24  # of the trained layers; and the values in one of the coordinator's


def rank(layers: int, ranks: int, rounds: int, out: str) -> None:
    """Prints how far this rank's peak memory rose above what training alone needed."""
    import torch
    from torch.distributed.fsdp import fully_shard

    import mpifgm.api.site  # noqa: F401  (loaded before memory is read)

    mpifgm.init(device="cpu", ranks_per_site=ranks if ranks > 1 else None)
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    for layer in model:
        torch.nn.init.normal_(layer.weight, std=WIDTH**-0.5)
    for module in (*model, model) if ranks > 1 else ():
        fully_shard(module)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def train(steps: int) -> int:
        for _ in range(steps):
            optimizer.zero_grad(set_to_none=False)  # so that our scratch space cannot hide in the gradients'
            model(torch.randn(2, WIDTH)).square().mean().backward()
            optimizer.step()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    needed, protocol = train(3), {"name": "periodic", "period": SPARSE_ROUND}
    with mpifgm.join(model, optimizer, out=out, protocol=protocol, sync={"max_lag": 0}):
        training = train(rounds * SPARSE_ROUND + 1)
    ending = train(0)
    print(json.dumps({"training": training - needed, "ending": ending - needed}), flush=True)


def measure(layers: int, ranks: int, allocator: dict[str, str], rounds: int = ROUNDS, sites: int = 2) -> Result:
    with tempfile.TemporaryDirectory() as out:
        printed = script(1 + sites, __file__, "site", "--rank", layers, ranks, rounds, out, allocator=allocator)[0]
        run = mpifgm.Run(out)
        summary, last = run.summary(), run.table("batches", 1).iloc[-1]
    copy = 4 * summary["parameters"]
    return {
        "parameters": summary["parameters"],
        "seconds_a_round": last["transfer_seconds"] / rounds,
        "bytes_total": summary["bytes_total"],
        **{f"extra_copies_{when}": max(own[when] for own in printed) / copy for when in ("training", "ending")},
    }


def under_each_allocator(name: str, layers: int, ranks: int) -> dict[str, Callable[[], Result]]:
    return {name + note: functools.partial(measure, layers, ranks, own) for note, own in ALLOCATORS.items()}


def merge(sites: int, layers: int, threads: int) -> Result:
    """From the sites' frames to the step's, at the rate of batch 1,000. Places are random, which costs the most."""
    size, random = layers * LAYER, np.random.default_rng(0)
    sync, frames = SyncConfig().resolve(Task(size, may_guard=True)), []
    density = sparse.density_for(SPARSE_ROUND * need(State(batches=1000), Limits(sync, Size(size), sites)))
    for _ in range(sites):
        places = np.cumsum(random.geometric(density, int(0.99 * density * size)))
        magnitudes = random.uniform(0.8, 1.2, layers)  # A real site has its own for each tensor.
        values = (random.choice([-1, 1], len(places)) * magnitudes[places // LAYER]).astype(np.float32)
        frames.append(serial.dumps(Update(sparse=sparse.pack((size,), sparse.Entries(places, values)))))
    layout = [Segment(str(number), (LAYER,), "float32") for number in range(layers)]
    merger = Averager(layout, sync, {index: np.ones(LAYER, np.float32) for index in range(layers)})
    workers.use(threads)
    for _ in range(2):  # The second round has what the first left unsent.
        start = time.monotonic()
        for site, frame in enumerate(frames, 1):
            merger.add(update.checked(Update(*serial.loads(frame)), merger.sent_segments), site, batches=SPARSE_ROUND)
        down = serial.dumps(merger.step(sites, False, sites).update)
    seconds, peak = (time.monotonic() - start) / sites, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "parameters": size,
        "bytes_up": len(frames[0]),
        "bytes_down": len(down),
        "seconds_a_site": seconds,
        "peak": peak,
    }


def planned(layers: int, rounds: int, sites: int) -> Result:
    measured = measure(layers, 1, ALLOCATORS[", in use"], rounds, sites)
    size, steps = measured["parameters"], rounds * SPARSE_ROUND + 1
    plan = forecast(size, sites, Costs(1.0), steps, SyncConfig().resolve(Task(size)), None)
    memory = measured["extra_copies_training"] * 4 * size
    return measured | {
        "planned_bytes": plan["bytes_total"] / measured["bytes_total"],
        "planned_memory": plan["site_memory_bytes"] / memory,
    }


PARTS = {
    "site": under_each_allocator("10 layers", 10, 1) | under_each_allocator("96 layers", 96, 1),
    "sharded": under_each_allocator("96 layers, sharded", 96, 2),
    "coordinator": {
        f"coordinator of 64, {threads} threads": functools.partial(merge, 64, 60, threads) for threads in (1, 2)
    },
    "plan": {f"plan {case}": functools.partial(planned, *case) for case in ((14, 12, 3), (24, 6, 4), (40, 5, 2))},
}

if __name__ == "__main__":
    command_line = parser(__doc__, PARTS)
    command_line.add_argument("--rank", nargs=4, help=argparse.SUPPRESS)
    chosen = command_line.parse_args()
    if chosen.rank:
        rank(int(chosen.rank[0]), int(chosen.rank[1]), int(chosen.rank[2]), chosen.rank[3])
    for part in () if chosen.rank else chosen.parts:
        for name, method in PARTS[part].items():
            LEDGER.measure(name, method)
