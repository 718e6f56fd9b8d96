"""A language model from scratch on 4 sites: mpifgm against DDP, DiLoCo and SparseLoCo.

tune       DiLoCo's and SparseLoCo's settings, on a narrower model and --tuning-text
ddp        the `gpt` preset on --text: DDP's rate on one seed, then three seeds
peers      the two tuned peers there, with their curves and DDP's. DiLoCo is torchft's; see gpt_torchft.py.
ours       mpifgm there, under mpirun, with bytes counted on the link
slow       the same on one seed, on a 10 Mbit/s link; needs an otherwise idle machine
lockstep   the same on one seed, with no step late
alone      examples/gpt_loop.py on one process with all four batches, which is DDP's step: two widths, and --other-text
joined     the same on four sites, with nothing set
"""

import argparse
import itertools
import json
import math
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from harness import HERE, LINK, SEEDS, Ledger, Result, execute, in_parallel, parser, train

import mpifgm
from mpifgm.runtime.drivers.launch import mpirun_command

LEDGER = Ledger("gpt")
TUNING_TASK = "model.hidden=64 model.heads=2 data.batch_size=8 stop.batches=4000"
TUNING_RATE = 4e-3  # DDP's best there
# Each search's trials, its first factor, and where it starts. The rate is a multiple of DDP's, and `forgetting` is
# 1 − momentum. DiLoCo's period stays 32, at over thirty times our bytes: a shorter one only moves it towards DDP.
SEARCHES = {
    "sparseloco": (70, math.sqrt(2), {"rate": 1, "forgetting": 0.1, "outer-lr": 1.4, "period": 8}),
    "diloco": (30, 2.0, {"rate": 1, "forgetting": 0.35, "outer-lr": 0.7}),
}
SPARSELOCO_DENSITY = 1 / 1024  # for each batch of a round, as in the paper's sparsest setting
LOOPS = {
    "width=96": ("text", "--width 96 --steps 3000 --lr 3e-3"),
    "width=192": ("text", "--width 192 --steps 2000 --lr 1.5e-3"),
    "other text": ("other_text", "--width 128 --steps 3000 --lr 2e-3"),
}


def last_line(command: list[str], **options: object) -> Result:
    output, link = execute(command, **options)
    return json.loads(output.splitlines()[-1]) | link


def peer(task: str, text: str, method: str, keys: str, rate: float, settings: dict[str, float]) -> Result:
    flags = [f"--{name}={value}" for name, value in settings.items() if name != "rate"]
    flags += [f"--density={SPARSELOCO_DENSITY * settings['period']}"] if method == "sparseloco" else []
    words = [method, *keys.split(), f"optimizer.lr={rate * settings.get('rate', 1):g}"]
    command = [sys.executable, str(HERE / "gpt_peers.py"), *words, f"data.path={text}", *flags]
    command += ["--curve"] * (task == "curve")
    if method == "torchft":
        command = [sys.executable, str(HERE / "gpt_torchft.py"), *words[1:], f"data.path={text}", *flags]
    wrapper = f"{LINK} 1gbit" if method == "torchft" else None
    return LEDGER.measure(" ".join([task, *words, *flags]), lambda: last_line(command, wrapper=wrapper))


def tuned(options: argparse.Namespace, method: str) -> dict[str, float]:
    """Moves one setting or two by a factor, which shrinks whenever no such move helps."""
    trials, factor, best = SEARCHES[method]
    losses: dict[tuple[tuple[str, float], ...], float] = {}

    def loss(point: dict[str, float]) -> float:
        settings = as_settings(point)
        if (key := tuple(settings.items())) not in losses and len(losses) < trials:
            losses[key] = peer("tuning", options.tuning_text, method, TUNING_TASK, TUNING_RATE, settings)["loss"]
        return losses.get(key, math.inf)

    moves = [move for move in itertools.product((0, 1, -1), repeat=len(best)) if 0 < sum(map(abs, move)) < 3]
    moves.sort(key=lambda move: sum(map(abs, move)))
    while len(losses) < trials and factor > 1.02:
        before = best
        for move in moves:
            trial = {name: value * factor**power for (name, value), power in zip(best.items(), move, strict=True)}
            best = min(best, trial, key=loss)
        factor = math.sqrt(factor) if best is before or factor == 2 else factor
    return as_settings(best)


def as_settings(point: dict[str, float]) -> dict[str, float]:
    rate, forgetting, outer = (float(f"{point[name]:.2g}") for name in ("rate", "forgetting", "outer-lr"))
    momentum, period = round(max(0, 1 - forgetting), 4), max(1, round(point.get("period", 32)))
    return {"rate": rate, "momentum": momentum, "outer-lr": outer, "period": period}


def best_rate(loss: Callable[[float], float], rate: float) -> float:
    """Doubles or halves it for as long as the loss falls."""
    while (best := min((rate, rate * 2, rate / 2), key=loss)) != rate:
        rate = best
    return rate


def ddp_rate(options: argparse.Namespace) -> float:
    return best_rate(lambda rate: peer("preset", options.text, "ddp", "seed=0", rate, {})["loss"], 2e-3)


def tune(options: argparse.Namespace) -> None:
    peer("tuning", options.tuning_text, "ddp", TUNING_TASK, TUNING_RATE, {})
    in_parallel(options.jobs, lambda method: tuned(options, method), SEARCHES)


def ddp(options: argparse.Namespace) -> None:
    for seed in SEEDS:
        peer("preset", options.text, "ddp", f"seed={seed}", ddp_rate(options), {})


def peers(options: argparse.Namespace) -> None:
    """Each from where its search began and where it ended. The better of the two is reported."""
    for method, search in (("sparseloco", "sparseloco"), ("torchft", "diloco")):
        for settings in (as_settings(SEARCHES[search][2]), tuned(options, search)):
            peer("curve", options.text, method, "seed=0", ddp_rate(options), settings)
    peer("curve", options.text, "ddp", "seed=0", ddp_rate(options), {})


def ours(options: argparse.Namespace) -> None:
    for seed in SEEDS:
        words = f"gpt seed={seed} evaluation.every=0 --sites 4"
        LEDGER.measure(f"mpifgm seed={seed}", lambda words=words: train(words, options.text, f"{LINK} 1gbit"))


def slow(options: argparse.Namespace) -> None:
    LEDGER.measure("mpifgm 10mbit", lambda: train("gpt evaluation.every=0 --sites 4", options.text, f"{LINK} 10mbit"))


def lockstep(options: argparse.Namespace) -> None:
    def curve(out: Path) -> Result:
        return {"curve": mpifgm.Run(out).table("evaluations")[["batches", "bytes_total", "loss"]].values.tolist()}

    words = "gpt timing=lockstep checkpoint.every=0 threads=1 --sites 4 --simulate"
    LEDGER.measure("mpifgm lockstep", lambda: train(words, options.text, inspect=curve))


def loop(options: argparse.Namespace, name: str) -> list[str]:
    text, flags = LOOPS[name]
    return [sys.executable, str(HERE.parent / "examples/gpt_loop.py"), getattr(options, text), *flags.split()]


def alone(options: argparse.Namespace) -> None:
    for name in LOOPS:
        LEDGER.measure(f"alone {name}", lambda name=name: last_line([*loop(options, name), "--batch-size=16"]))


def joined(options: argparse.Namespace) -> None:
    def one(name: str) -> Result:
        command, environment = mpirun_command(5)
        with tempfile.TemporaryDirectory() as out:
            command += [*loop(options, name), "--out", out]
            result = last_line(command, wrapper=f"{LINK} 1gbit", environment=environment)
            summary = mpifgm.Run(out).summary()
        ddp_bytes = 3 * summary["parameters"] * summary["batches"]
        kept = {field: summary[field] for field in ("parameters", "rounds", "bytes_total")}
        return result | kept | {"times_fewer_bytes": math.floor(ddp_bytes / result["link_bytes"])}

    for name in LOOPS:
        LEDGER.measure(f"joined {name}", lambda name=name: one(name))


def curves() -> dict[str, list[tuple[int, int, float]]]:
    """Each method's batches, bytes and loss, as they were recorded."""
    names = {"mpifgm lockstep": "mpifgm", "curve sparseloco": "SparseLoCo", "curve torchft": "torchft's DiLoCo"}
    names |= {"curve ddp": "DDP"}
    results = sorted(LEDGER.all().items(), key=lambda named: -named[1]["loss"])  # a method's best comes last, and stays
    return {label: result["curve"] for key, label in names.items() for name, result in results if name.startswith(key)}


PARTS = {part.__name__: part for part in (tune, ddp, peers, ours, slow, lockstep, alone, joined)}

if __name__ == "__main__":
    command_line = parser(__doc__, PARTS)
    for flag in ("--text", "--tuning-text", "--other-text"):
        command_line.add_argument(flag, help="a UTF-8 file")
    chosen = command_line.parse_args()
    for part in chosen.parts:
        PARTS[part](chosen)
