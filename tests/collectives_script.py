"""For torchrun. Every rank prints what each of torch.distributed's collectives gives it."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn

assert not dist.is_initialized()
dist.init_process_group("gloo")
rank, size, got = dist.get_rank(), dist.get_world_size(), {}


def own(dtype=torch.float32):
    return (torch.arange(3) + 2 * rank + 1).to(dtype)


for name in ("SUM", "PRODUCT", "MIN", "MAX"):
    dist.all_reduce(tensor := own(torch.int64), getattr(dist.ReduceOp, name))
    got[name] = tensor
dist.all_reduce(tensor := own(torch.bfloat16), async_op=True).wait()
got["bfloat16"] = tensor
with torch.inference_mode():
    dist.all_reduce(tensor := torch.tensor(rank + 0.5))
    got["scalar"] = tensor
dist.broadcast(tensor := own(), size - 1)
got["broadcast"] = tensor
dist.reduce(tensor := own(), 1)
got["reduce"] = tensor if rank == 1 else None
dist.all_gather(tensors := [own() for _ in range(size)], own())
got["all_gather"] = torch.stack(tensors)
dist.all_gather_into_tensor(tensor := torch.empty(3 * size), own())
got["all_gather_into_tensor"] = tensor
dist.gather(own(), tensors := [own() for _ in range(size)] if rank == 1 else None, 1)
got["gather"] = tensors and torch.stack(tensors)
dist.scatter(tensor := own(), [own() * number for number in range(size)] if rank == 0 else None)
got["scatter"] = tensor
dist.all_gather_object(objects := [None] * size, {"rank": "x" * rank})
got["all_gather_object"] = objects
dist.broadcast_object_list(objects := [rank, "text"])
got["broadcast_object_list"] = objects
pairs = [dist.new_group([first, first + 1]) for first in range(0, size, 2)]
dist.broadcast(tensor := own(), rank | 1, pairs[rank // 2])
got["within a site"] = tensor, dist.get_rank(pairs[rank // 2])
dist.all_reduce(tensor := own(), group=dist.new_group(backend="gloo"))
got["a second world"] = tensor
dist.monitored_barrier()
dist.reduce_scatter_tensor(tensor := torch.empty(2), torch.arange(2.0 * size) + rank)
got["reduce_scatter"] = tensor
dist.all_to_all_single(tensor := torch.empty(size), torch.arange(1.0 * size) + 10 * rank)
got["all_to_all"] = tensor
got["functional"] = functional.all_reduce(own(), "sum", dist.group.WORLD) + 0
got["functional gather"] = functional.all_gather_tensor(own(), 0, dist.group.WORLD) + 0
dist.destroy_process_group(dist.new_group(backend="gloo"))
with ThreadPoolExecutor(1) as pool:
    in_a_thread = pool.submit(dist.all_reduce, summed := own(), group=dist.new_group(backend="gloo"))
    dist.all_reduce(tensor := own(), dist.ReduceOp.MAX)
    got["two threads"] = in_a_thread.result(), summed, tensor

torch.manual_seed(rank)
first = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
got["first weights"] = first.module.weight.detach().clone()
optimizer = torch.optim.SGD(first.parameters(), 0.1)
first(torch.ones(2) * rank).backward()
optimizer.step()

Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(got, default=torch.Tensor.tolist))
dist.destroy_process_group()
assert not dist.is_initialized()
