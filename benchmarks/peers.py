"""PyTorch's DDP, PowerSGD and periodic averager beside mpifgm: LeNet, 4 sites, 2,000 batches.

peers   tune each of PyTorch's methods on the validation split, then test it on three seeds
ours    the `mnist` preset under mpirun, on three seeds
slow    every method's time behind --slow-wrapper
"""

import argparse
import json
import sys
from pathlib import Path

from harness import SEEDS, VALIDATION, Ledger, Result, execute, parser, train

LEDGER = Ledger("peers")
PEERS = [("ddp", 0), ("powersgd", 1), ("powersgd", 2), ("powersgd", 4), ("averager", 16)]
SLOW_BATCHES = {"ddp": 4, "powersgd": 8, "averager": 4}


def peer(options: argparse.Namespace, name: str, wrapper: str | None) -> Result:
    worker = [sys.executable, str(Path(__file__).with_name("peer_worker.py")), *name.split()]

    def method() -> Result:
        output, link = execute(worker + (["--data", options.data] if options.data else []), wrapper)
        return json.loads(output.splitlines()[-1]) | link

    return LEDGER.measure(name, method)


def tuned_rate(options: argparse.Namespace, method: str) -> float:
    """Double or halve the learning rate for as long as validation accuracy improves."""
    scores: dict[float, float] = {}
    best = 4e-3
    while untried := [rate for rate in (best, best / 2, best * 2) if rate not in scores]:
        name = f"{method} --lr {untried[0]} --holdout {VALIDATION:.4f}"
        scores[untried[0]] = peer(options, name, options.wrapper)["accuracy"]
        best = max(scores, key=scores.__getitem__)
    return best


def peers(options: argparse.Namespace) -> None:
    for method, setting in PEERS:
        name = f"{method} --setting {setting}"
        rate = tuned_rate(options, name)
        for seed in SEEDS:
            peer(options, f"{name} --lr {rate} --seed {seed}", options.wrapper)


def ours(options: argparse.Namespace) -> None:
    for seed in SEEDS:
        name = f"mnist seed={seed} --sites 4"
        LEDGER.measure(name, lambda name=name: train(name, options.data, options.wrapper))


PARTS = {"peers": peers, "ours": ours}

if __name__ == "__main__":
    command_line = parser(__doc__, PARTS)
    command_line.add_argument("--wrapper", help="runs a command on a fast link, then prints `link bytes: N`")
    command_line.add_argument("--slow-wrapper", help="the same, on the slow link")
    chosen = command_line.parse_args()
    for part in chosen.parts:
        PARTS[part](chosen)
