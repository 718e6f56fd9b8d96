"""How long two sites with their own digits wait, with a round trip of 100 ms and batches that are padded to 300 ms."""

import json
import sys
import time

from harness import Ledger, Result

from race import heats
from race.network import Link

BATCH_SECONDS, STEPS, KEEPING_CLOSE = 0.3, 120, 70  # They have been found unlike by that batch.


def site() -> None:
    import dataclasses

    from suite.tasks import TASKS
    from suite.training import Trainer
    from torch import distributed, nn

    distributed.init_process_group("gloo")
    task = dataclasses.replace(TASKS["cnn-disjoint"], sites=5, steps=STEPS)  # Each of our two has two digits.
    trainer, ends = Trainer(task, 3e-3, 0, [distributed.get_rank()]), []
    began = [0.0]
    # These lie within the batch, so its length leaves out mpifgm's work and waiting.
    trainer.model.register_forward_pre_hook(lambda *_: began.append(time.monotonic()))
    trainer.optimizers[0].register_step_post_hook(
        lambda *_: time.sleep(max(0.0, began[-1] + BATCH_SECONDS - time.monotonic()))
    )
    trainer.model = nn.parallel.DistributedDataParallel(trainer.model)
    for _ in range(STEPS):
        trainer.step()
        ends.append(time.monotonic())
    print(json.dumps({"step_seconds": (ends[-1] - ends[KEEPING_CLOSE]) / (STEPS - 1 - KEEPING_CLOSE)}), flush=True)


def measure(*options: str) -> Result:
    printed, facts = heats.run([*options, "-m", "race.unlike", "site"], Link(100, 0.1), 2, is_ours=True)
    if facts["rounds"] < (STEPS - KEEPING_CLOSE) / 2:
        sys.exit("The sites have not kept close, so their waiting says nothing.")
    return (
        {key: facts[key] for key in ("rounds", "spent")}
        | printed[1]
        | {"lost": 1 - BATCH_SECONDS / printed[1]["step_seconds"]}
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        site()
    else:
        Ledger("links").measure("unlike", measure)
        Ledger("links").measure("unlike, with a lag", lambda: measure("--set", "sync.max_lag=2"))
