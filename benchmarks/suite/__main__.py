"""Runs tasks of the suite against DDP, and appends a line for each run to results/suite.jsonl.

    python -m suite reported                       from this folder's parent; nothing is set
    python -m suite reported sync.saving=1000      any keys of the config
    python -m suite llama,vit --seeds 0
    python -m suite denoiser --longer 2            we take twice DDP's steps
    python -m suite batchnorm-classes --pooled     we run at the pooled model's best rate

DDP is run at each of the task's learning rates on seed 0, and we run at the best of them. Where a model has
BatchNorm, one model on the pooled batches is run too, which is what SyncBatchNorm would give.
"""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mpifgm.config import parse_override
from suite.tasks import REPORTED, TASKS, TUNED, Task
from suite.together import together
from suite.training import as_ddp, gap, has_batch_norm, score

RESULTS = Path(__file__).parents[1] / "results"


def rows(name: str) -> list[dict[str, Any]]:
    file = RESULTS / f"{name}.jsonl"
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def record(name: str, row: dict[str, Any]) -> None:
    print(line := json.dumps(row), flush=True)
    with (RESULTS / f"{name}.jsonl").open("a") as file:
        file.write(line + "\n")


def ddp(task: Task, rate: float, seed: int, pools: bool = False) -> float:
    """It does not depend on our code, so a recorded result is used again."""
    run, name = {"task": task.name, "rate": rate, "seed": seed}, "suite-pooled" if pools else "suite-ddp"
    if not (found := [row for row in rows(name) if run.items() <= row.items()]):
        found = [run | {"score": score(task, as_ddp(task, rate, seed, pools))}]
        record(name, found[0])
    return found[0]["score"]


def best_rate(task: Task, pools: bool = False) -> float:
    sign, rates = -1 if task.measure == "accuracy" else 1, list(task.rates)
    while True:
        best = min(rates, key=lambda rate: np.nan_to_num(sign * ddp(task, rate, 0, pools), nan=np.inf))
        if rates[0] < best < rates[-1]:
            return best
        rates = sorted([*rates, float(f"{best / 3 if best == rates[0] else best * 3:.2g}")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", help="tuned, reported, or names with commas between")
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only-ddp", action="store_true")
    parser.add_argument("--longer", type=float, default=1.0)
    parser.add_argument("--pooled", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Adam's moments of unused rows decay into these, which a CPU is slow at.
    halves = {"tuned": TUNED, "reported": REPORTED}
    keys = dict(map(parse_override, options.keys))
    for task in halves.get(options.tasks) or [TASKS[name] for name in options.tasks.split(",")]:
        for seed in options.seeds[: 1 if task.is_real else None]:
            theirs = ddp(task, rate := best_rate(task), seed)
            pooled = {}
            if not task.is_real and has_batch_norm(task.model()):
                pooled = {"pooled": ddp(task, best_rate(task, pools=True), seed, pools=True)}
            run = {"task": task.name, "seed": seed, "keys": keys}
            run |= {"longer": options.longer, "at_pooled_rate": options.pooled}
            rate = best_rate(task, pools=True) if options.pooled else rate
            if not (options.only_ddp or any(run.items() <= row.items() for row in rows("suite"))):
                ours = together(dataclasses.replace(task, steps=round(task.steps * options.longer)), rate, seed, keys)
                record(
                    "suite",
                    run | ours | pooled | {"rate": rate, "ddp": theirs, "gap": gap(task, ours["score"], theirs)},
                )


if __name__ == "__main__":
    main()
