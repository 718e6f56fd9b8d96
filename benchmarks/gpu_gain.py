"""The share of DDP's gain on a GPU, where real processes choose their rounds by the clock, with nothing set.

Four sites share one GPU, and train a GPT of 11M parameters on the bytes of Python's standard library. DDP is one
process that takes all four batches at once. Its best rate is chosen on other files than are reported. `--small` tries
the benchmark itself on a CPU.
"""

import argparse
import contextlib
import functools
import json
import math
import sysconfig
import tempfile
from pathlib import Path

import torch
from harness import Ledger, Result, script

import mpifgm
from mpifgm.learning.networks import GPT
from mpifgm.learning.scoring import standard_loss

SITES, RATES = 4, (5e-4, 1e-3, 2e-3)

command_line = argparse.ArgumentParser(description=__doc__)
command_line.add_argument("--small", action="store_true")
command_line.add_argument("--site", nargs=2, help=argparse.SUPPRESS)
chosen = command_line.parse_args()
DEVICE, STEPS, CONTEXT, WIDTH, DEPTH, BATCH = (
    ("cpu", 10, 8, 64, 1, 2) if chosen.small else ("cuda", 600, 256, 384, 6, 32)
)


@functools.cache
def texts() -> dict[str, torch.Tensor]:
    files = [path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    parts = {"validation": files[::20], "test": files[10::20], "training": [f for n, f in enumerate(files) if n % 10]}
    joined = {name: bytearray(b"".join(part)) for name, part in parts.items()}
    return {name: torch.frombuffer(text, dtype=torch.uint8).to(DEVICE) for name, text in joined.items()}


def loss_on(model: GPT, text: str, streams: list[torch.Generator]) -> torch.Tensor:
    windows = texts()[text].unfold(0, CONTEXT + 1, 1)
    starts = [torch.randint(len(windows), [BATCH], generator=stream, device=DEVICE) for stream in streams]
    ids = windows[torch.cat(starts)].long()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=not chosen.small):
        return standard_loss(model(ids[:, :-1]), ids[:, 1:])


def train(rate: float, sites: list[int], out: str | None = None) -> Result:
    """On the batches of these sites, under `join` if there is a folder for it."""
    torch.manual_seed(0)
    model = GPT(256, CONTEXT, WIDTH, DEPTH, WIDTH // 64).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 30, (1 + math.cos(math.pi * step / STEPS)) / 2)
    )
    streams = [torch.Generator(DEVICE).manual_seed(site) for site in sites]
    with mpifgm.join(model, optimizer, out=out) if out else contextlib.nullcontext():
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss_on(model, "training", streams).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        held_out = [torch.Generator(DEVICE).manual_seed(number) for number in range(16)]
        return {text: loss_on(model.eval(), text, held_out).item() for text in ("validation", "test")}


def ours(rate: float) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        results, _ = script(SITES + 1, __file__, "--site", folder, rate, *["--small"] * chosen.small)
        summary = mpifgm.Run(folder).summary()
    return results[0] | {key: summary[key] for key in ("rounds", "sync")}


def measure(method: str, rate: float) -> Result:
    def run() -> Result:
        return ours(rate) if method == "mpifgm" else train(rate, list(range(SITES if method == "DDP" else 1)))

    return (
        run() if chosen.small else Ledger("gpu").measure(f"{method} at {rate:g} on {torch.cuda.get_device_name()}", run)
    )


if chosen.site:
    print(json.dumps(train(float(chosen.site[1]), [mpifgm.init(device=DEVICE).index], chosen.site[0])), flush=True)
else:
    best = min(RATES, key=lambda rate: measure("DDP", rate)["validation"])
    for rate in (best, best / 10):
        alone, ddp, together = (measure(method, rate)["test"] for method in ("one site", "DDP", "mpifgm"))
        print(f"At a rate of {rate:g}, mpifgm keeps {(alone - together) / (alone - ddp):.0%} of DDP's gain.")
