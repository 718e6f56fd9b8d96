"""Large models.

site          a round's time and memory through `join`, for 10 and 100 million parameters, on 2 sites
sharded       the memory at each rank of one site that shards the larger model over two ranks, with FSDP2
coordinator   what each site costs the coordinator in a round: 1 billion parameters on 8 sites, 100 million on 64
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
from mpifgm.compression import sparse
from mpifgm.compression.segments import Segment
from mpifgm.compression.update import SPARSE, for_site
from mpifgm.sync.averager import Averager
from mpifgm.sync.config import SPARSE_ROUND, SyncConfig, Task

LEDGER = Ledger("size")
ROUNDS = 3
# glibc's heap keeps holes, more or fewer by chance. With every tensor mapped apart, the peak is the memory in use.
ALLOCATORS = {"": {}, ", in use": {"MALLOC_MMAP_THRESHOLD_": "131072", "THP_MEM_ALLOC_ENABLE": "1"}}
WIDTH, LAYER = 1024, 1 << 24  # of the trained layers; and the values in one of the coordinator's


def rank(layers: int, ranks: int, out: str) -> None:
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
        training = train(ROUNDS * SPARSE_ROUND + 1)
    ending = train(0)
    print(json.dumps({"training": training - needed, "ending": ending - needed}), flush=True)


def measure(layers: int, ranks: int, allocator: dict[str, str]) -> Result:
    with tempfile.TemporaryDirectory() as out:
        printed = script(3, __file__, "site", "--rank", layers, ranks, out, allocator=allocator)[0]
        run = mpifgm.Run(out)
        summary, last = run.summary(), run.table("batches", 1).iloc[-1]
    copy = 4 * summary["parameters"]
    return {
        "parameters": summary["parameters"],
        "seconds_a_round": last["transfer_seconds"] / ROUNDS,
        "bytes_a_round": (summary["bytes_up"] + summary["bytes_down"]) // ROUNDS,
        **{f"extra_copies_{when}": max(own[when] for own in printed) / copy for when in ("training", "ending")},
    }


def under_each_allocator(name: str, layers: int, ranks: int) -> dict[str, Callable[[], Result]]:
    return {name + note: functools.partial(measure, layers, ranks, own) for note, own in ALLOCATORS.items()}


def merge(sites: int, layers: int, holds_model: bool = True) -> Result:
    """From the sites' frames to those of the step, and adding it to a model, as `serve` must. Places are random."""
    size, random = layers * LAYER, np.random.default_rng(0)
    sync = SyncConfig().resolve(Task(size, sites=sites))
    density, frames = sync.density_after(SPARSE_ROUND, size), []
    for _ in range(sites):
        places = np.cumsum(random.geometric(density, int(0.99 * density * size)))
        values = random.choice(np.float32([-1, 1]), len(places))
        frames.append(serial.dumps({SPARSE: sparse.pack((size,), sparse.Entries(places, values))}))
    layout = [Segment(str(number), (LAYER,), "float32") for number in range(layers)]
    merger = Averager(layout, sync, {i: np.ones(LAYER, np.float32) for i in range(layers)} if holds_model else None)
    for _ in range(2):  # the second has what the first left unsent
        start = time.process_time()
        for site, frame in enumerate(frames, 1):
            merger.fold(serial.loads(frame), site)
        step = merger.step(sites, final=False)
        down = [len(serial.dumps(for_site(step, site))) for site in range(1, sites + 1)]
    seconds = (time.process_time() - start) / sites
    return {"parameters": size, "bytes_up": len(frames[0]), "bytes_down": down[0], "seconds_a_site": seconds}


PARTS = {
    "site": under_each_allocator("10 layers", 10, 1) | under_each_allocator("96 layers", 96, 1),
    "sharded": under_each_allocator("96 layers, sharded", 96, 2),
    "coordinator": {
        "coordinator of 8": lambda: merge(8, 60),
        "coordinator of 8, with no model": lambda: merge(8, 60, holds_model=False),
        "coordinator of 64": lambda: merge(64, 6),
    },
}

if __name__ == "__main__":
    command_line = parser(__doc__, PARTS)
    command_line.add_argument("--rank", nargs=3, help=argparse.SUPPRESS)
    chosen = command_line.parse_args()
    if chosen.rank:
        rank(int(chosen.rank[0]), int(chosen.rank[1]), chosen.rank[2])
    for part in () if chosen.rank else chosen.parts:
        for name, method in PARTS[part].items():
            LEDGER.measure(name, method)
