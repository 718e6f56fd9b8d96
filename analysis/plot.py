"""Held-out accuracy against the bytes sent so far, one line a run. Copy it and change it.

python analysis/plot.py runs/a runs/b --out accuracy.png
"""

import argparse
import sys

from matplotlib.figure import Figure

import mpifgm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folders", nargs="+", help="of runs or sweeps")
parser.add_argument("--out", required=True, help="a .png or .pdf file")
options = parser.parse_args()
try:
    runs = mpifgm.read_runs(options.folders)
except mpifgm.Refusal as refusal:
    sys.exit(str(refusal))

figure = Figure(layout="constrained")
axes = figure.subplots()
for run in runs:
    evaluations = run.table("evaluations")
    axes.plot(
        evaluations["bytes_total"] / 1e6,
        evaluations["accuracy"],
        ".-",
        label=run.path.name.replace("$", r"\$"),
    )
axes.set(xscale="log", xlabel="MB sent", ylabel="held-out accuracy")
axes.legend()
figure.savefig(options.out)
