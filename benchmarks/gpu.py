"""GPTs of 124M and 11M parameters under `join` on one GPU, with nothing set, as a share of the plain loop's speed.

Rounds may take long in a run's first batches, so those are timed apart from the later ones. There is one site, and the
tokens are random. `--small` tries the benchmark itself on a CPU.
"""

import argparse
import functools
import json
import tempfile
import time

import torch
from harness import Ledger, script

import mpifgm
from mpifgm.learning.networks import GPT
from mpifgm.learning.scoring import standard_loss

WARM_UP, PLAIN, EARLY, LATE = 16, 64, 500, 160
# Each has its vocabulary, context, width, depth and batch.
SIZES = {"124M": (25_152, 1024, 768, 12, 32), "11M": (256, 256, 384, 6, 64), "small": (256, 32, 64, 1, 2)}


def site(out: str, size: str) -> None:
    me, (vocabulary, context, width, depth, batch) = (
        mpifgm.init(device="cpu" if size == "small" else "cuda"),
        SIZES[size],
    )
    is_on_a_gpu = me.device.type == "cuda"
    model = GPT(vocabulary, context, width, depth, width // 64).to(me.device)
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, fused=True)

    def seconds_a_step(steps: int) -> float:
        start = time.monotonic()
        for _ in range(steps):
            ids = torch.randint(vocabulary, (batch, context + 1), device=me.device)
            optimizer.zero_grad()
            with torch.autocast(me.device.type, torch.bfloat16, enabled=is_on_a_gpu):
                loss = standard_loss(model(ids[:, :-1]), ids[:, 1:])
            loss.backward()
            optimizer.step()
        loss.item()  # This waits for the device.
        return (time.monotonic() - start) / steps

    seconds_a_step(WARM_UP)
    plain, plain_peak = seconds_a_step(PLAIN), torch.cuda.max_memory_allocated()
    with mpifgm.join(model, optimizer, out=out, checkpoint={"every": 0}):
        result = {"early_speed": plain / seconds_a_step(EARLY), "late_speed": plain / seconds_a_step(LATE)}
        ended = time.monotonic()
    copies = (torch.cuda.max_memory_allocated() - plain_peak) / sum(p.nbytes for p in model.parameters())
    result |= {"seconds_a_step": plain, "closing_seconds": time.monotonic() - ended, "extra_copies": copies}
    print(json.dumps(result), flush=True)


def measure(size: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        return script(2, __file__, "--site", folder, size)[0][0]


if __name__ == "__main__":
    command_line = argparse.ArgumentParser(description=__doc__)
    command_line.add_argument("--small", action="store_true")
    command_line.add_argument("--site", nargs=2, help=argparse.SUPPRESS)
    chosen = command_line.parse_args()
    if chosen.site:
        site(*chosen.site)
    elif chosen.small:
        print(measure("small"))
    else:
        for size in ("124M", "11M"):
            Ledger("gpu").measure(f"{size} on {torch.cuda.get_device_name()}", functools.partial(measure, size))
