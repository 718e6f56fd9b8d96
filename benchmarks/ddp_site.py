"""One site of two ranks against plain DDP on two, with the `gpt` preset's model. Needs an otherwise idle machine.

The same processes take turns, without `join` and with it, so that both meet the machine in the same state.
"""

import json
import sys
import tempfile
import time
from statistics import median

from harness import Ledger, Result, script

import mpifgm

STEPS, TURNS, BATCH = 64, 3, 32


def rank(out: str) -> None:
    import torch

    from mpifgm.learning.config import ModelConfig
    from mpifgm.learning.models.networks import build_network
    from mpifgm.learning.scoring import standard_loss

    me = mpifgm.init(device="cpu", ranks_per_site=2)
    model = torch.nn.parallel.DistributedDataParallel(build_network(ModelConfig(name="gpt"), (64,), 256, 0))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)

    def train() -> float:
        start = time.perf_counter()
        for ids in torch.randint(256, (STEPS, BATCH, 65)):
            optimizer.zero_grad()
            standard_loss(model(ids[:, :-1]), ids[:, 1:]).backward()
            optimizer.step()
        return time.perf_counter() - start

    for turn in range(TURNS):
        plain = train()
        with mpifgm.join(model, optimizer, out=f"{out}/{turn}"):
            joined = train()
        if not me.rank:
            print(json.dumps({"plain": plain / STEPS, "joined": joined / STEPS}), flush=True)


def measure() -> Result:
    with tempfile.TemporaryDirectory() as out:
        turns = script(3, __file__, out)[0]
    speeds = [turn["plain"] / turn["joined"] for turn in turns]
    return {"speed": median(speeds), "speeds": speeds, "plain_step_seconds": median(turn["plain"] for turn in turns)}


if __name__ == "__main__":
    rank(sys.argv[1]) if sys.argv[1:] else Ledger("overhead").measure("ddp site", measure)
