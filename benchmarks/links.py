"""A small GPT under mpirun on slow links, which `link.sh` shapes. It needs root, and an otherwise idle machine.

Two sites share the one link, so each has half of it. A batch is padded with sleep, as a GPU's would leave the cores
free. Two runs have nothing set, and two have `sync.link`. In one of each, the link drops to a tenth half-way.
"""

import argparse
import functools
import json
import subprocess
import tempfile
import time

from harness import LINK, Ledger, Result, script

import mpifgm

BATCH_SECONDS, STEPS = 0.05, 400


def site(out: str, link: str, drop_to: str) -> None:
    from suite.tasks import Task, gpt, like, novels
    from suite.training import Trainer, score

    me = mpifgm.init(device="cpu")
    task = Task("links", functools.partial(gpt, width=128), like(novels), (0, 0, 0), STEPS, batch=4, sites=2)
    trainer = Trainer(task, 3e-3, 0, [me.index])
    with mpifgm.join(trainer.model, trainer.optimizers, out=out, threads=1, sync={"link": link or None}):
        for step in range(STEPS):
            if drop_to and (me.index, step) == (0, STEPS // 2):
                subprocess.run(
                    f"tc qdisc change dev lo root tbf rate {drop_to} burst 4000 limit 64mb".split(), check=True
                )
            start = time.thread_time()
            trainer.step()
            time.sleep(max(0.0, BATCH_SECONDS - (time.thread_time() - start)))
    if not me.index:
        print(json.dumps({"loss": score(task, trainer.model)}), flush=True)


def measure(rate: str, link: str, drop_to: str) -> Result:
    with tempfile.TemporaryDirectory() as out:
        (printed,), _ = script(3, __file__, "--site", out, link, drop_to, wrapper=f"{LINK} {rate}")
        run = mpifgm.Run(out)
        seconds = sum(run.table("batches", rank).filter(like="_seconds") for rank in (1, 2))
        spent = {"waiting": seconds.iloc[-1], "waiting_late": seconds.iloc[-1] - seconds.iloc[STEPS * 3 // 4]}
        return printed | {when: own["wait_seconds"] / own.sum() for when, own in spent.items()} | run.summary()["sync"]


if __name__ == "__main__":
    command_line = argparse.ArgumentParser(description=__doc__)
    command_line.add_argument("--site", nargs=3, help=argparse.SUPPRESS)
    if arguments := command_line.parse_args().site:
        site(*arguments)
    else:
        steady = ("2mbit", "", ""), ("20mbit", "10Mbit", "")
        for case in (*steady, ("4mbit", "", "400kbit"), ("20mbit", "10Mbit", "2mbit")):
            Ledger("links").measure(" ".join(each or "-" for each in case), functools.partial(measure, *case))
