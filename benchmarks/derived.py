"""Prints the two tables of docs/benchmarks.md that are worked out from the results of gpt.py and size.py."""

import numpy as np
from gpt import curves
from harness import Ledger

LINKS = (10e6, 100e6, 1e9)  # bits a second, shared by all
SITES, ROUND_SECONDS, GPUS = 4, 8, 8


def time_to_one_loss() -> None:
    """The highest final loss. Every method computes as quickly as the others, and overlaps that with sending."""
    timed, recorded = Ledger("gpt").all()["mpifgm lockstep"], curves()
    batch_seconds, target = timed["train_seconds"] / timed["batches"], max(c[-1][2] for c in recorded.values())
    print(f"A loss of {target:.3f}, at {1000 * batch_seconds:.0f} ms a batch:")
    for label, curve in recorded.items():
        batches, sizes, losses = np.array(curve)[::-1].T
        needed, size = (np.interp(target, losses, column) for column in (batches, sizes))
        seconds = [max(needed / SITES * batch_seconds, 8 * size / link) for link in LINKS]
        print(f"| {label} | {needed:,.0f} | {size / 1e6:,.1f} MB |", *(f"{each:,.0f} s |" for each in seconds))


def plan() -> None:
    results = Ledger("size").all()
    whole, halved = (results[f"96 layers{note}, in use"]["extra_copies_training"] for note in ("", ", sharded"))
    copies = whole, 2 * halved
    for billions in (1, 7):
        for sites in (8, 64):
            cost = results[f"coordinator of {sites}"]
            scale, model = billions * 1e9 / cost["parameters"], 4 * billions
            rate = scale * 8 * (cost["bytes_up"] + cost["bytes_down"]) / ROUND_SECONDS / 1e6
            print(
                f"| {billions}B | {sites} | {rate:,.0f} Mbit/s | {sites * rate:,.0f} Mbit/s |",
                f"{scale * sites * cost['seconds_a_site']:.0f} s | {copies[0] * model:.0f} GB |",
                f"{copies[1] * model / GPUS:.1f} GB |",
            )


if __name__ == "__main__":
    time_to_one_loss()
    plan()
