"""The thesis's two experiments, under DMS and FGM.

lenet        `paper-cnn` on its first 2,000 batches, 4 sites, under mpirun
elm          `paper-elm` at full length, 16 simulated sites, all four drifts
lenet-full   `paper-cnn` at full length, on 4 and on 16 simulated sites; 20 minutes a run
mlp-grid     its grid of sites, thresholds and rates, with an MLP on 3,200 batches
elm-grid     the ELM's grid of drifts, sites and rates, on 3,200 batches

The last three are sweeps under --out: start one again to resume it, or draw it with `mpifgm report`.
"""

import argparse
import functools
import subprocess
import sys
from pathlib import Path

from harness import RESULTS, Ledger, execute, in_parallel, parser, train

LEDGER = Ledger("thesis")
HERE = Path(__file__).parent
COMPARE = HERE.parent / "analysis" / "compare.py"
DRIFTS = ("virtual", "recurring", "sudden", "hybrid")
LENET, SHORT_ELM = "paper-cnn optimizer.args.fused=true", "paper-elm stop.batches=3200 --sites 4,16,64"
FULL_LENET = f"{LENET} model.name=spectral_lenet.py:lenet"
SWEEPS = {
    "lenet-full": [f"{FULL_LENET} protocol.check_every={b} --sites {sites}" for sites, b in ((4, 1), (16, 2))],
    "mlp-grid": [
        f"{LENET} model.name=mlp model.hidden=64 stop.batches=3200 protocol.threshold=8e-4,8e-3,8e-2 "
        "data.rates=uniform,skewed --sites 4,16,64"
    ],
    "elm-grid": [
        f"{SHORT_ELM} data.drift={','.join(DRIFTS)} data.rates=uniform protocol.check_every=1",
        f"{SHORT_ELM} data.drift=hybrid data.rates=skewed protocol.check_every=1",
        f"{SHORT_ELM} data.drift=hybrid data.rates=uniform protocol.check_every=3",
    ],
}


def measure(options: argparse.Namespace, names: list[str]) -> None:
    def one(name: str) -> dict:
        return LEDGER.measure(name, lambda: train(f"{name} threads=1 evaluation.every=0", options.data))

    in_parallel(options.jobs, one, names)


def lenet(options: argparse.Namespace) -> None:
    measure(options, [f"paper-cnn stop.batches=2000 protocol.name={name} --sites 4" for name in ("dms", "fgm")])


def elm(options: argparse.Namespace) -> None:
    cases = [f"data.drift={drift} protocol.name={name}" for drift in DRIFTS for name in ("fgm", "dms")]
    measure(options, [f"paper-elm {case} --sites 16 --simulate" for case in cases])


def sweep(name: str, options: argparse.Namespace) -> None:
    out = options.out.resolve() / name
    for grid in SWEEPS[name]:
        words = f"{grid} protocol.name=fgm,dms threads=1 evaluation.every=0 --simulate --jobs {options.jobs}".split()
        words += [f"data.path={Path(options.data).resolve()}"] if options.data else []
        if status := subprocess.call([sys.executable, "-m", "mpifgm", "sweep", *words, "--out", out], cwd=HERE):
            sys.exit(status)
    comparison = execute([sys.executable, str(COMPARE), str(out), "--csv"])[0]
    (RESULTS / f"{name}.csv").write_text(comparison.strip() + "\n")
    print(comparison)


PARTS = {"lenet": lenet, "elm": elm} | {name: functools.partial(sweep, name) for name in SWEEPS}

if __name__ == "__main__":
    command_line = parser(__doc__, PARTS)
    command_line.add_argument("--out", type=Path, default=Path("runs/thesis"))
    chosen = command_line.parse_args()
    for part in chosen.parts:
        PARTS[part](chosen)
