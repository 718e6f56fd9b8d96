"""One task and seed through `join` under real MPI, on the default timing. Rank 1 records the score.

mpirun -n 4 --oversubscribe --bind-to none python -m suite.repeats mixture-disjoint 0.01 FOLDER
"""

import sys

import mpifgm
from suite.baselines import record
from suite.tasks import TASKS
from suite.training import Trainer, score

task, rate, out = TASKS[sys.argv[1]], float(sys.argv[2]), sys.argv[3]
me = mpifgm.init()
trainer = Trainer(task, rate, 0, [me.index])
with mpifgm.join(trainer.model, trainer.optimizers, out=out, total_steps=task.steps):
    for _ in range(task.steps):
        trainer.step()
if me.index == 0:
    record("repeats", {"task": task.name, "rate": rate, "score": score(task, trainer.model)})
