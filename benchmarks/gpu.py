"""A GPT of 124M parameters under `join` on one GPU, as a share of its plain loop's speed.

It is trained from scratch, and then at a fine-tune's learning rate. The tokens are random. `--small` tries the
benchmark itself on a CPU.
"""

import argparse
import json
import tempfile
import time

import torch
from harness import Ledger, script

import mpifgm
from mpifgm.learning.networks import GPT
from mpifgm.learning.scoring import standard_loss

WARM_UP, STEPS = 24, 160


def site(out: str, rate: float, is_small: bool) -> None:
    me = mpifgm.init(device="cpu" if is_small else "cuda")
    vocabulary, context, width, depth, batch = (256, 32, 64, 1, 2) if is_small else (25_152, 1024, 768, 12, 32)
    model = GPT(vocabulary, context, width, depth, width // 64).to(me.device)
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)

    def seconds(steps: int) -> float:
        start = time.monotonic()
        for _ in range(steps):
            ids = torch.randint(vocabulary, (batch, context + 1), device=me.device)
            optimizer.zero_grad()
            with torch.autocast(me.device.type, torch.bfloat16, enabled=not is_small):
                loss = standard_loss(model(ids[:, :-1]), ids[:, 1:])
            loss.backward()
            optimizer.step()
        loss.item()  # This waits for the device.
        return time.monotonic() - start

    seconds(WARM_UP)
    plain = seconds(STEPS)
    with mpifgm.join(model, optimizer, out=out, checkpoint={"every": 0}):
        seconds(WARM_UP)
        joined = seconds(STEPS)
    print(json.dumps({"seconds_a_step": plain / STEPS, "speed": plain / joined}), flush=True)


if __name__ == "__main__":
    command_line = argparse.ArgumentParser(description=__doc__)
    command_line.add_argument("--small", action="store_true")
    command_line.add_argument("--site", nargs=2, help=argparse.SUPPRESS)
    chosen = command_line.parse_args()
    if chosen.site:
        site(chosen.site[0], float(chosen.site[1]), chosen.small)
    for name, rate in () if chosen.site else (("from scratch", 6e-4), ("fine-tune", 2e-5)):
        with tempfile.TemporaryDirectory() as folder:
            (result,), _ = script(2, __file__, "--site", folder, rate, *(["--small"] if chosen.small else []))
        if chosen.small:
            print(result)
        else:
            Ledger("gpu").measure(f"{name} on {torch.cuda.get_device_name()}", result.copy)
