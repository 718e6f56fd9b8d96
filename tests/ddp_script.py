"""A script for torchrun that knows nothing of mpifgm. Each rank has digits of its own, and only rank 0 saves."""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def build():
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))


def digits():
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x, dtype=torch.float32) / 16, torch.tensor(y)


def accuracy(model):
    x, y = digits()
    return (model(x[1400:]).argmax(1) == y[1400:]).float().mean().item()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--pause", type=float, default=0)
    parser.add_argument("--does", default="", help="a comma-separated list of further habits")
    options = parser.parse_args()
    does, checkpoint = options.does.split(","), options.folder / "own.pt"

    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    model = build()
    wrapped = DistributedDataParallel(model)
    if "hook" in does:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        wrapped.register_comm_hook(None, fp16_compress_hook)
    optimizer, first = torch.optim.Adam(model.parameters(), 3e-3), 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["epoch"] + 1
    rows = TensorDataset(*(part[:1400] for part in digits()))
    sampler = DistributedSampler(rows, *((1, 0) if "same data" in does else ()))
    average = {name: value.clone() for name, value in model.state_dict().items()}
    scores = []
    for epoch in range(first, options.epochs):
        sampler.set_epoch(epoch)
        wrapped.train()
        for x, y in DataLoader(rows, 16, sampler=sampler, num_workers=int("workers" in does)):
            loss = nn.functional.cross_entropy(wrapped(x), y)
            if "in a batch" in does:
                dist.all_reduce(loss.detach().clone())
                with torch.no_grad():
                    model(x)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if "average" in does:
                for name, value in model.state_dict().items():
                    average[name].lerp_(value, 0.1)
            if "dear" in does:
                dist.all_reduce(torch.ones(20_000))  # This is the dear line.
            if "fail" in does and rank == size - 1 and epoch == 1:
                raise ValueError("a slip of the script's own")
            time.sleep(options.pause * (1 + rank))
        if "alone" not in does:
            wrapped.eval()
            with torch.no_grad():
                total = torch.tensor(own := accuracy(wrapped))
            dist.all_reduce(total)
            scores.append((own, total.item() / size))
        if rank == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, checkpoint)
    place = {name: int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")}
    (options.folder / f"{rank}.json").write_text(json.dumps(place | {"first": first, "scores": scores}))
    if rank == 0:
        sys.stdout.write("done\rand no end of line")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
