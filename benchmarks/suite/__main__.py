"""Runs tasks of the suite beside DDP and one site, and appends a line for each run to results/suite.jsonl.

    python -m suite reported                       from this folder's parent; nothing is set
    python -m suite reported sync.saving=200       any keys of the config
    python -m suite llama,vit --seeds 0 --rates best
    python -m suite reported --slow                on the slow link of together.py

DDP is run at each of the task's learning rates on seed 0. We run at the best of them, at a tenth of that, and for a
real model at its library's usual rate.
"""

import argparse

import torch

from mpifgm.config import parse_override
from suite.baselines import baseline, rate_of, record, rows, seeds_of
from suite.tasks import REPORTED, TASKS, TUNED
from suite.together import together


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", help="tuned, reported, or names with commas between")
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rates", nargs="+", default=["best", "tenth", "usual"], choices=["best", "tenth", "usual"])
    parser.add_argument("--slow", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Adam's moments of unused rows decay into these, which a CPU is slow at.
    halves = {"tuned": TUNED, "reported": REPORTED}
    keys, link = dict(map(parse_override, options.keys)), "slow" if options.slow else "fast"
    for task in halves.get(options.tasks) or [TASKS[name] for name in options.tasks.split(",")]:
        for name in options.rates:
            rate = rate_of(task, name)
            for seed in [seed for seed in seeds_of(task) if seed in options.seeds and rate]:
                run = {"task": task.name, "at": name, "rate": rate, "seed": seed, "keys": keys, "link": link}
                if not any(run.items() <= row.items() for row in rows("suite")):
                    theirs = {method: baseline(method, task, rate, seed) for method in ("ddp", "alone")}
                    record("suite", run | together(task, rate, seed, keys, link=link) | theirs)


if __name__ == "__main__":
    main()
