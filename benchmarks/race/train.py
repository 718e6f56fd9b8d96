"""One host's training script. It prints when each step ended, and then its loss."""

import json
import os
import sys
import time

import torch
from torch.nn import functional

from race import works
from race.methods import METHODS


def loss_of(model: torch.nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(model(x).flatten(0, -2), y.flatten())


def main(work: str, method: str, settings: dict, rate: float, steps: int, scored: list[list[str]]) -> None:
    host, chosen, data = int(os.environ["RANK"]), works.WORKS[work], works.data(work)
    torch.manual_seed(0)
    model, (x, y) = chosen.model(), data["training"]
    torch.manual_seed(1 + host)
    optimizer = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.99), fused=True)
    random, ends = torch.Generator().manual_seed(host), []
    with METHODS[method](model, optimizer, **settings) as (wrapped, take_step):
        ready = time.time()
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = rate * min(1, (step + 1) / (0.05 * steps), (steps - step) / (0.4 * steps))
            rows = torch.randint(len(y), (chosen.batch,), generator=random)
            optimizer.zero_grad()
            loss_of(wrapped, x[rows], y[rows]).backward()
            take_step()
            ends.append(time.time())
        model.eval()  # Under mpifgm launch, this waits for the shared model.
        result = {"host": host, "ready": ready, "ends": ends, "done": time.time(), "processor": time.process_time()}
    with torch.no_grad():
        for name in scored[host]:
            parts = zip(*(side.split(24) for side in data[name]), strict=True)
            result[name] = torch.stack([loss_of(model, *part) for part in parts]).mean().item()
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
