"""Checks the suite's DDP against PyTorch's own, on a task with BatchNorm.

torchrun --standalone --nproc-per-node 4 -m suite.real_ddp
"""

import dataclasses
import json

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from suite.tasks import TASKS
from suite.training import Trainer, as_ddp, score

# Rounding grows with every step, so only a short run can show that the arithmetic is the same.
TASK, RATE = dataclasses.replace(TASKS["cnn-sgd-disjoint"], steps=20), 0.05

torch.set_num_threads(1)
distributed.init_process_group("gloo")
trainer = Trainer(TASK, RATE, 0, [distributed.get_rank()])
trainer.model = wrapped = DistributedDataParallel(trainer.model)
for _ in range(TASK.steps):
    trainer.step()
if distributed.get_rank() == 0:
    ours = as_ddp(TASK, RATE, 0)
    pairs = zip(ours.state_dict().values(), wrapped.module.state_dict().values(), strict=True)
    largest = max(float((one - other).abs().max()) for one, other in pairs)
    print(json.dumps({"torchrun": score(TASK, wrapped.module), "suite": score(TASK, ours), "difference": largest}))
distributed.destroy_process_group()
