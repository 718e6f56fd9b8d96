"""Checks the suite's DDP against PyTorch's own, on a task with BatchNorm.

torchrun --standalone --nproc-per-node 4 -m suite.real_ddp
"""

import json

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from suite.tasks import TASKS
from suite.training import Trainer, as_ddp, score

TASK, RATE = TASKS["cnn-sgd-disjoint"], 0.05

torch.set_num_threads(1)
distributed.init_process_group("gloo")
trainer = Trainer(TASK, RATE, 0, [distributed.get_rank()])
trainer.model = wrapped = DistributedDataParallel(trainer.model)
for _ in range(TASK.steps):
    trainer.step()
if distributed.get_rank() == 0:
    print(json.dumps({"torchrun": score(TASK, wrapped.module), "suite": score(TASK, as_ddp(TASK, RATE, 0))}))
distributed.destroy_process_group()
