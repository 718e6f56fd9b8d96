"""The thesis's two experiments, under DMS and FGM.

lenet   `paper-cnn` on its first 2,000 batches, 4 sites, under mpirun
elm     `paper-elm` at full length, 16 simulated sites, all four drifts
"""

import argparse

from harness import Ledger, in_parallel, parser, train

LEDGER = Ledger("thesis")
DRIFTS = ("virtual", "recurring", "sudden", "hybrid")


def measure(options: argparse.Namespace, names: list[str]) -> None:
    def one(name: str) -> dict:
        return LEDGER.measure(name, lambda: train(f"{name} threads=1 evaluation.every=0", options.data))

    in_parallel(options.jobs, one, names)


def lenet(options: argparse.Namespace) -> None:
    measure(options, [f"paper-cnn stop.batches=2000 protocol.name={name} --sites 4" for name in ("dms", "fgm")])


def elm(options: argparse.Namespace) -> None:
    cases = [f"data.drift={drift} protocol.name={name}" for drift in DRIFTS for name in ("fgm", "dms")]
    measure(options, [f"paper-elm {case} --sites 16 --simulate" for case in cases])


PARTS = {"lenet": lenet, "elm": elm}

if __name__ == "__main__":
    chosen = parser(__doc__, PARTS).parse_args()
    for part in chosen.parts:
        PARTS[part](chosen)
