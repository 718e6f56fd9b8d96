"""A task at its best rate under `mpifgm launch`, where the run measures its own rounds, beside the simulator's.

mpifgm launch --sites 3 -m suite.launched tied-words        with as many sites as the task has
"""

import sys

import torch
from torch import distributed

from suite.baselines import baseline, best_rate, record
from suite.tasks import TASKS
from suite.training import Trainer, score

torch.set_flush_denormal(True)
distributed.init_process_group("gloo")
task = TASKS[sys.argv[1]]
assert distributed.get_world_size() == task.sites, f"{task.name} has {task.sites} sites"
trainer = Trainer(task, rate := best_rate(task), 0, [distributed.get_rank()])
model, trainer.model = trainer.model, torch.nn.parallel.DistributedDataParallel(trainer.model)
for _ in range(task.steps):
    trainer.step()
if not distributed.get_rank():
    theirs = {method: baseline(method, task, rate, 0) for method in ("ddp", "alone")}
    record("suite-launched", {"task": task.name, "rate": rate, "score": score(task, model)} | theirs)
