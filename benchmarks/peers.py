"""PyTorch's DDP, PowerSGD and periodic averager beside mpifgm: LeNet, 4 sites, 2,000 batches.

peers       tune each of PyTorch's methods on the validation split, then test it on three seeds
ours        the `mnist` preset under mpirun on three seeds, behind --wrapper
slow        its time behind --slow-wrapper and on shared memory; needs an otherwise idle machine
slow-peers  the peers' time behind --slow-wrapper
"""

import argparse
import json
import sys
from pathlib import Path

from harness import SEEDS, VALIDATION, Ledger, Result, average, execute, parser, train

LEDGER = Ledger("peers")
TOLERANCE = 0.0025  # of accuracy, within which PowerSGD counts as holding DDP's
# Whole runs would take from ten minutes to half a day on the slow link, so these are timed on their first batches.
# Each already takes longer than mpifgm's whole run. PowerSGD begins with two uncompressed steps.
SLOW_PEERS = ("ddp --batches 4", "powersgd --setting 2 --batches 12", "averager --setting 16 --batches 4")


def peer(options: argparse.Namespace, arguments: str, wrapper: str | None, note: str = "") -> Result:
    worker = [sys.executable, str(Path(__file__).with_name("peer_worker.py")), *arguments.split()]

    def method() -> Result:
        output, link = execute(worker + (["--data", options.data] if options.data else []), wrapper)
        return json.loads(output.splitlines()[-1]) | link

    return LEDGER.measure(arguments + note, method)


def validate(options: argparse.Namespace, method: str, rate: float) -> float:
    return peer(options, f"{method} --lr {rate} --holdout {VALIDATION:.4f}", options.wrapper)["accuracy"]


def tuned_rate(options: argparse.Namespace, method: str) -> float:
    """Double or halve the learning rate for as long as validation accuracy improves."""
    scores: dict[float, float] = {}
    best = 4e-3
    while untried := [rate for rate in (best, best / 2, best * 2) if rate not in scores]:
        scores[untried[0]] = validate(options, method, untried[0])
        best = max(scores, key=scores.__getitem__)
    return best


def tested(options: argparse.Namespace, method: str, rate: float) -> float:
    return average(
        (peer(options, f"{method} --lr {rate} --seed {seed}", options.wrapper) for seed in SEEDS), "accuracy"
    )


def peers(options: argparse.Namespace) -> None:
    ddp = tested(options, "ddp --setting 0", tuned_rate(options, "ddp --setting 0"))
    for rank in (1, 2, 4, 8):
        method = f"powersgd --setting {rank}"
        if tested(options, method, tuned_rate(options, method)) >= ddp - TOLERANCE:
            break
    methods = [f"averager --setting {period}" for period in (16, 64)]
    rate = tuned_rate(options, methods[0])
    tested(options, max(methods, key=lambda method: validate(options, method, rate)), rate)


def own(options: argparse.Namespace, seed: int, wrapper: str | None, note: str) -> None:
    # Like the peers, it is evaluated only at the end.
    words = f"mnist seed={seed} evaluation.every=0 --sites 4"
    LEDGER.measure(f"mpifgm seed={seed}{note}", lambda: train(words, options.data, wrapper))


def ours(options: argparse.Namespace) -> None:
    for seed in SEEDS:
        own(options, seed, options.wrapper, "")


def slow(options: argparse.Namespace) -> None:
    for seed in SEEDS[: options.seeds]:
        own(options, seed, None, " shared-memory")
        own(options, seed, options.slow_wrapper, " slow")


def slow_peers(options: argparse.Namespace) -> None:
    for arguments in SLOW_PEERS:
        peer(options, f"{arguments} --lr 0.004", options.slow_wrapper, " slow")


PARTS = {"peers": peers, "ours": ours, "slow": slow, "slow-peers": slow_peers}

if __name__ == "__main__":
    command_line = parser(__doc__, PARTS)
    command_line.add_argument("--wrapper", help="runs a command on a fast link, then prints `link bytes: N`")
    command_line.add_argument("--slow-wrapper", help="the same, on the slow link")
    command_line.add_argument("--seeds", type=int, default=len(SEEDS), help="for the slow link")
    chosen = command_line.parse_args()
    for part in chosen.parts:
        PARTS[part](chosen)
