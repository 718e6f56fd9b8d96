"""A task's loop at every site of a simulated run, with the code and the messages that `join` uses."""

import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

import mpifgm
from mpifgm import config as configs
from mpifgm.compression.segments import ddp_bytes
from mpifgm.learning.scoring import Score
from mpifgm.runtime.drivers.simulator import Conditions, Simulator
from mpifgm.runtime.node import Work
from mpifgm.runtime.site.node import SiteNode
from mpifgm.runtime.site.opening import Session
from mpifgm.runtime.site.workload import Workload
from mpifgm.sync.replica import TensorReplica
from mpifgm.tensors.module import Tensors
from suite.sources import Examples
from suite.tasks import Task
from suite.training import Trainer, score

WARNINGS = ("starved", "data differs", "own way", "far larger")
ROUND_COST = 0.5  # A site's own work on a round takes as long as this many batches.
EXCHANGE = {"fast": 0.25, "slow": 4.0}  # A step comes this many batches after its drift has gone.
SLOW_LINK = 1 / 100  # While a batch is trained, it carries this share of the bytes that DDP would need.


def together(
    task: Task, rate: float, seed: int, keys: dict[str, Any], held_out: Examples | None = None, link: str = "fast"
) -> dict[str, Any]:
    config = configs.for_a_script(configs.overridden({"checkpoint": {"every": 0}, "threads": 1}, keys))
    trainers = [Trainer(task, rate, seed, [site]) for site in range(task.sites)]

    def site_work(node: SiteNode, config: configs.RunConfig, out: Path) -> Work[int]:
        node.configure(config)
        yield from node.arrive()
        trainer = trainers[node.rank - 1]
        replica = TensorReplica(Tensors(trainer.model, optimizers=trainer.optimizers))
        runner = yield from Session(node, Workload(out, replica, {}, own_loop=True)).open()
        while node.batches < task.steps and (yield from runner.until_turn()):
            trainer.step()
            runner.after_batch(Score())
            yield True
        yield from runner.until_end()
        return 0

    measured = {"round_cost": ROUND_COST, "exchange": EXCHANGE[link]}
    if link == "slow":
        trained = sum(parameter.numel() for parameter in trainers[0].model.parameters() if parameter.requires_grad)
        measured["link_bits"] = SLOW_LINK * 8 * ddp_bytes(trained, task.sites, 1)
    conditions = Conditions(latency=lambda sender, receiver: EXCHANGE[link] / 2, measured=measured)
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stderr(io.StringIO()) as said:
        if Simulator(config, Path(out), task.sites, conditions, site_work).run():
            raise RuntimeError(said.getvalue())
        summary = mpifgm.Run(out).summary()
    warned = [word for word in WARNINGS if word in said.getvalue()]
    return {
        "score": score(task, trainers[0].model, held_out),
        "warned": warned,
        "rounds": summary["rounds"],
        "bytes": summary["bytes_total"],
        **summary["sync"],
    }
