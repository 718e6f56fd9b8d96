"""Streams that change.

elm       the `elm` preset at full length, 16 simulated sites, all four drifts
relabel   FGM against two periods, on labels that are dealt anew three times; draws docs/img/relabel.png
"""

import argparse
from pathlib import Path

from harness import IMAGES, Ledger, Result, in_parallel, parser, train
from matplotlib.figure import Figure
from thesis import DRIFTS

import mpifgm

LEDGER = Ledger("drift")
DRIFT_AT, RECOVERY = 15_625, 2_000
RELABEL = (
    "demo data.name=mnist data.drift=relabel data.drift_at=3000 stop.batches=12000 model.hidden=64 timing=lockstep "
    "optimizer.name=sgd optimizer.lr=0.1 optimizer.schedule=constant evaluation.shared_prequential=true "
    "sync.bits=32 sync.low_rank=0 sync.momentum=0 sync.max_lag=0 threads=1 evaluation.every=0 --sites 8 --simulate"
)
RELABEL_CASES = {
    "FGM, T = 0.3": "protocol.threshold=0.3",
    "period 10": "protocol.name=periodic protocol.period=10",
    "period 30": "protocol.name=periodic protocol.period=30",
}


def recovery(out: Path) -> Result:
    """The first evaluation after the drift from which accuracy stays within 3 points of its final value."""
    scores = mpifgm.Run(out).table("evaluations").query(f"batches > {DRIFT_AT}")
    last_low = scores["batches"][scores["accuracy"] < scores["accuracy"].iloc[-1] - 0.03].max()
    return {"recovered_after": int(scores["batches"][~(scores["batches"] <= last_low)].min()) - DRIFT_AT}


def elm(options: argparse.Namespace) -> None:
    def one(drift: str) -> Result:
        name, watched = f"elm data.drift={drift} --sites 16 --simulate", drift == "sudden"
        command = f"{name} threads=1 evaluation.every={RECOVERY // 4 * watched}"
        return LEDGER.measure(name, lambda: train(command, options.data, inspect=recovery if watched else None))

    in_parallel(options.jobs, one, sorted(DRIFTS, key=lambda drift: drift != "sudden"))


def round_ends(out: Path) -> Result:
    return {"round_ends": mpifgm.Run(out).table("events").query("kind == 'round'")["batches"].tolist()}


def relabel(options: argparse.Namespace) -> None:
    def one(case: str) -> Result:
        return LEDGER.measure(f"relabel {case}", lambda: train(f"{RELABEL} {case}", options.data, inspect=round_ends))

    axes = Figure(figsize=(7.5, 2.4), layout="constrained").subplots()
    results = in_parallel(options.jobs, one, RELABEL_CASES.values())
    axes.eventplot([result["round_ends"] for result in results], linewidths=0.8, linelengths=0.7)
    labels = [
        f"{name}\n{result['shared_prequential_accuracy']:.1%}, {result['bytes_total'] / 1e6:,.0f} MB"
        for name, result in zip(RELABEL_CASES, results, strict=True)
    ]
    axes.set_yticks(range(len(labels)), labels)
    axes.scatter([3000, 6000, 9000], [-0.6] * 3, marker="v", color="tab:red")
    axes.set(xlabel="batches, all sites", xlim=(0, 12_000), ylim=(2.5, -0.8))
    axes.set_title("Each line is a synchronisation; the labels change at the triangles", loc="left", fontsize=10)
    axes.figure.savefig(IMAGES / "relabel.png", dpi=120)


PARTS = {"elm": elm, "relabel": relabel}

if __name__ == "__main__":
    chosen = parser(__doc__, PARTS).parse_args()
    for part in chosen.parts:
        PARTS[part](chosen)
