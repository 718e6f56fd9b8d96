"""LeNet on augmented MNIST under the `mnist` preset, in harder conditions and under other protocols.

Runs are simulated, except for the slow site, which needs real time.

delay       messages take 20 ticks
skew        dirichlet and by-label shards, against uncompressed averaging at the same number of rounds
sixteen     16 sites
long        a longer stream, under a budget of 25 MB
auto        threshold = "auto" against a sweep, on LeNet and the demo, each at two learning rates
period      a period, tuned on the validation split, under the same compression
protocols   every other protocol, with its defaults
slow-site   one site ten times slower, under mpirun
"""

import argparse
from collections.abc import Iterable
from pathlib import Path

from harness import SEEDS, VALIDATION, Ledger, Result, in_parallel, parser, train

import mpifgm

LEDGER = Ledger("synchronisation")
UNCOMPRESSED = "sync.bits=32 sync.low_rank=0 sync.momentum=0 sync.max_lag=0"
BATCHES_A_SITE = 500


def median_threshold(out: Path) -> Result:
    thresholds = mpifgm.Run(out).table("events").query("kind == 'round' and threshold < inf")["threshold"]
    return {"median_threshold": thresholds.median()} if len(thresholds) else {}


def simulate(options: argparse.Namespace, cases: Iterable[str], sites: int = 4) -> list[Result]:
    def one(case: str) -> Result:
        name, data = f"{case} --sites {sites} --simulate", None if case.startswith("demo") else options.data
        command = f"{name} threads=1 evaluation.every=0"
        return LEDGER.measure(name, lambda: train(command, data, inspect=median_threshold))

    return in_parallel(options.jobs, one, cases)


def seeded(options: argparse.Namespace, case: str) -> list[str]:
    return [f"{case} seed={seed}" for seed in SEEDS[: options.seeds]]


def delay(options: argparse.Namespace) -> None:
    simulate(options, seeded(options, "mnist timing=lockstep network.delay=20"))


def skew(options: argparse.Namespace) -> None:
    for kind in ("by-label", "dirichlet"):
        cases = seeded(options, f"mnist data.partition={kind}")
        periods = [-(-BATCHES_A_SITE // result["rounds"]) for result in simulate(options, cases)]
        averaging = f"{UNCOMPRESSED} protocol.name=periodic protocol.period="
        simulate(options, [f"{case} {averaging}{period}" for case, period in zip(cases, periods, strict=True)])


def sixteen(options: argparse.Namespace) -> None:
    simulate(options, seeded(options, "mnist"), sites=16)


def long(options: argparse.Namespace) -> None:
    simulate(options, ["mnist stop.batches=8000 sync.budget=25MB"])


def auto(options: argparse.Namespace) -> None:
    """The sweep is centred on the thresholds that `auto` chose. The demo is cheap, so its sweep is finer."""
    for preset, rates, factors in (
        ("demo", (1e-2, 1e-3), (1 / 16, 1 / 4, 1, 4, 16)),
        ("mnist", (4e-3, 4e-4), (1 / 4, 4)),
    ):
        for rate in rates:
            base = f"{preset} optimizer.lr={rate}"
            centre = simulate(options, seeded(options, base))[0]["median_threshold"]
            simulate(
                options,
                [case for f in factors for case in seeded(options, f"{base} protocol.threshold={centre * f:.2g}")],
            )


def period(options: argparse.Namespace) -> None:
    cases = [f"mnist protocol.name=periodic protocol.period={length}" for length in (16, 28)]
    scores = simulate(options, [f"{case} data.holdout={VALIDATION:.4f}" for case in cases])
    simulate(
        options,
        seeded(options, max(zip(cases, scores, strict=True), key=lambda pair: pair[1]["accuracy"])[0]),
    )


def protocols(options: argparse.Namespace) -> None:
    names = ("fda", "async", "consensus protocol.period=28", "dms", "gm")
    simulate(options, [*(f"mnist protocol.name={name}" for name in names), "diloco"])


def slow_site(options: argparse.Namespace) -> None:
    model = f"model.name={Path(__file__).with_name('troubled_sites.py')}:slow_lenet"
    for case in seeded(options, "mnist"):
        LEDGER.measure(
            f"{case} slow-site",
            lambda case=case: train(f"{case} {model} evaluation.every=0 --sites 4", options.data),
        )


PARTS = {
    part.__name__.replace("_", "-"): part for part in (delay, skew, sixteen, long, auto, period, protocols, slow_site)
}

if __name__ == "__main__":
    command_line = parser(__doc__, PARTS)
    command_line.add_argument("--seeds", type=int, default=len(SEEDS))
    chosen = command_line.parse_args()
    for part in chosen.parts:
        PARTS[part](chosen)
