"""Seeded trials of four `join` scripts that dial in. One site is killed and restarted at every tenth of the run, and
the coordinator once. Every trial is recorded, whatever its outcome.

Each batch that is ever trained adds 1 to a weight of its own, and the coordinator sums where it would average. So a
weight of 2 is a batch that was counted twice, and one of 0 is a batch that was lost.
"""

import random
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from dialling import Cluster
from harness import Ledger, Result, in_parallel, parser
from safetensors.numpy import load_file

import mpifgm
from mpifgm import cli
from mpifgm.records.checkpoints import Checkpoints
from mpifgm.sync.averager import Averager

SITES, BATCHES, PAUSE, LIVES, PATIENCE = 4, 1200, 0.03, 16, 60
SERVED = (
    f"sync.guard=false sync.bits=32 sync.momentum=0 protocol.name=periodic protocol.period=5 stop.batches={BATCHES}"
)


def site(out: str, life: int) -> None:
    me = mpifgm.init(device="cpu")
    model = torch.nn.ParameterDict({"marks": torch.zeros(LIVES, BATCHES)})
    with mpifgm.join(model, out=out, checkpoint={"every": 0.2}, threads=1) as joined:
        for batch in range(BATCHES):
            model["marks"].data[me.index + life, batch] += 1
            time.sleep(PAUSE)
            joined.step()


def summing(words: list[str]) -> int:
    """A coordinator whose step is the drifts' sum, so that each batch must count exactly once or not at all."""
    step = Averager.step
    Averager.step = lambda self, contributors, *round: step(self, 1, *round)
    return cli.main(words)


def trial(seed: int) -> Result:
    chance, deadline = random.Random(seed), time.monotonic() + PATIENCE
    with tempfile.TemporaryDirectory() as root, Cluster(Path(root), SITES) as cluster:
        words = f"serve {SERVED} --out run --listen {cluster.address}".split()

        def start(number: int, life: int = 0) -> object:
            return cluster.start(number, site, str(number), life, MPIFGM_INVITE=f"{number}.invite")

        serve, sites = cluster.start("serve", summing, words), [start(number) for number in range(1, SITES + 1)]
        coordinators_turn, kills = chance.randint(1, 7), 0
        while serve.is_alive() and kills < 9 and time.monotonic() < deadline:
            time.sleep(chance.uniform(0, 0.3))
            if cluster.batches() >= (kills + 1) * BATCHES // 10:
                sites[-1].kill() if chance.random() < 0.7 else sites[-1].terminate()
                sites[-1].join()
                sites[-1] = start(SITES, kills := kills + 1)
                if kills == coordinators_turn:
                    time.sleep(chance.uniform(0, 0.2))
                    serve.kill()
                    serve.join()
                    assert Checkpoints(cluster.out, 0).intact, "the coordinator has no checkpoint"
                    serve = cluster.start("serve", summing, words)
        cluster.finish(serve, *sites[:-1], patience=PATIENCE)
        marks = load_file(cluster.out / "model.safetensors")["marks"]
        assert np.isin(marks, (0, 1)).all(), f"a batch was counted {marks.max()} times"
        assert "damaged" not in cluster.said() + cluster.said(SITES), "a checkpoint was damaged"
        return {"kills": kills, "returns": cluster.said().count("has joined"), "kept": float(marks.sum() / BATCHES)}


def recorded(seed: int) -> Result:
    try:
        return {"passed": True} | trial(seed)
    except AssertionError as failure:
        return {"passed": False, "why": str(failure)}


if __name__ == "__main__":
    command_line = parser(__doc__)
    command_line.add_argument("--trials", type=int, default=10)
    chosen, ledger = command_line.parse_args(), Ledger("churn")
    in_parallel(chosen.jobs, lambda seed: ledger.measure(f"seed={seed}", lambda: recorded(seed)), range(chosen.trials))
