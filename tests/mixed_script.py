"""A script for torchrun that puts idioms together as its seed says. Each rank notes what it has read."""

import contextlib
import copy
import hashlib
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from ddp_script import build, digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

BATCHES = 60

dist.init_process_group("gloo")
rank, size, seed = dist.get_rank(), dist.get_world_size(), int(sys.argv[1])
common, own = random.Random(seed), random.Random(100 * seed + rank)
torch.manual_seed(rank)
model, (x, y) = build(), digits()
wrapped, optimizer = DistributedDataParallel(model), torch.optim.Adam(model.parameters(), 3e-3)
average, mask = copy.deepcopy(model), torch.arange(64) % 4 > 0
has_a_mask, passes = common.random() < 0.4, common.choice([1, 1, 2])
seen, scored, pool = {}, {}, ThreadPoolExecutor(1)


def digest(tensors):
    return hashlib.sha256(b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)).hexdigest()


def score(number):
    with torch.no_grad():
        scored[number] = model.eval()(x[1400:]).sum().item()
    model.train()
    return digest(model.parameters())


def score_and_save(number):
    result = score(number)
    if rank == 0:
        torch.save(model.state_dict(), f"{number}.pt")
    return result


def swap_the_average_in(number):
    """The copy is taken before the read, and put back after it."""
    kept = [parameter.detach().clone() for parameter in model.parameters()]
    model.eval()
    for values in (average.parameters(), kept):
        for parameter, value in zip(model.parameters(), values, strict=True):
            parameter.data.copy_(value)
    model.train()


READS = [
    score,
    score_and_save,
    swap_the_average_in,
    lambda number: digest(model.state_dict().values()),
    lambda number: digest(copy.deepcopy(wrapped).parameters()),
    lambda number: digest(model[0].eval().parameters()) and digest(model.train().parameters()),
    lambda number: pool.submit(torch.save, copy.deepcopy(model.state_dict()), f"thread-{rank}.pt") and None,
]
COLLECTIVES = [dist.barrier, lambda: dist.all_reduce(torch.ones(3)), lambda: dist.broadcast_object_list([rank])]

for number in range(1, BATCHES + 1):
    optimizer.zero_grad()
    for done in range(passes):
        rows = torch.randint(1400, (16,))
        with wrapped.no_sync() if done < passes - 1 else contextlib.nullcontext():
            loss = nn.functional.cross_entropy(wrapped(x[rows]), y[rows])
            if common.random() < 0.1:
                common.choice(COLLECTIVES)()
            if own.random() < 0.03:
                model.state_dict()
            loss.backward()
    if own.random() < 0.05:
        model.eval().train()
    optimizer.step()
    with torch.no_grad():
        if has_a_mask:
            model[0].weight.mul_(mask)
        for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
            mean.lerp_(parameter, 0.2)
    seen[f"unnoticed after {number}"] = digest([*model.parameters(), *average.parameters()])
    if common.random() < 0.3:
        common.choice(COLLECTIVES)()
    time.sleep(0.03 * (own.random() < 0.1))
    is_read_by_all, is_read = common.random() < 0.5, common.random() < 0.3
    if is_read and (is_read_by_all or own.random() < 0.5) and (result := own.choice(READS)(number)):
        seen[f"read after {number}"] = result
    if common.random() < 0.2:
        common.choice(COLLECTIVES)()
seen["at the end"] = score_and_save(BATCHES + 1)
Path(f"{rank}.json").write_text(json.dumps({"seen": seen, "scored": scored, "has_a_mask": has_a_mask}))
