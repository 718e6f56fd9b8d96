"""A task at its best rate under `mpifgm launch`, where the run measures its own rounds, beside the simulator's.

mpifgm launch --sites 3 -m suite.launched tied-words        with as many sites as the task has
mpifgm launch --sites 3 -m suite.launched tied-words 5      and every site validates after every fifth batch
"""

import sys

import torch
from torch import distributed

from suite.baselines import baseline, best_rate, record
from suite.tasks import TASKS
from suite.training import Trainer, data_of, score

torch.set_flush_denormal(True)
distributed.init_process_group("gloo")
task, every = TASKS[sys.argv[1]], int(sys.argv[2]) if sys.argv[2:] else 0
assert distributed.get_world_size() == task.sites, f"{task.name} has {task.sites} sites"
trainer = Trainer(task, rate := best_rate(task), 0, [distributed.get_rank()])
model, trainer.model = trainer.model, torch.nn.parallel.DistributedDataParallel(trainer.model)
for step in range(1, task.steps + 1):
    trainer.step()
    if every and step % every == 0:
        score(task, model, tuple(part[:32] for part in data_of(task)[1]))
        model.train()
if not distributed.get_rank():
    theirs = {method: baseline(method, task, rate, 0) for method in ("ddp", "alone")}
    run = {"task": task.name, "rate": rate, "validates_every": every}
    record("suite-launched", run | {"score": score(task, model)} | theirs)
