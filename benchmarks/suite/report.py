"""Prints the suite's tables from its recorded results, and draws docs/img/suite.png.

python -m suite.report
"""

import pandas as pd
from matplotlib.figure import Figure

from suite.__main__ import RESULTS, rows
from suite.tasks import REPORTED, TASKS

runs = pd.DataFrame(rows("suite"))
runs = runs[runs["task"].isin([task.name for task in REPORTED])]
is_usual = (runs["keys"].map(len) == 0) & (runs["longer"] == 1) & ~runs["at_pooled_rate"]
usual = runs[is_usual].groupby("task", sort=False)
table = usual[["score", "ddp", "pooled", "gap", "saving"]].mean()
table = table.assign(low=usual["gap"].min(), high=usual["gap"].max(), said=usual["warned"].sum().map(set))
print(table.round(3).to_string())
real = table[[TASKS[name].is_real for name in table.index]]
for label, part in (("all tasks", table), ("real models", real)):
    saving = part["saving"].prod() ** (1 / len(part))
    print(f"{label}: median gap {part['gap'].median():.2f}; geometric mean saving {saving:.0f}")
columns = ["task", "seed", "keys", "longer", "at_pooled_rate", "score", "gap", "saving"]
print(runs.loc[~is_usual, columns].round(3).to_string())

table = table.sort_values("gap", ascending=False)
names = [f"{name} (real)" if TASKS[name].is_real else name for name in table.index]
figure = Figure(figsize=(8.5, 4.4), layout="constrained")
gaps, savings = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
colours = ["C0" if TASKS[name].measure == "loss" else "C1" for name in table.index]
gaps.bar_label(gaps.barh(names, table["gap"], color=colours), fmt="%+.1f", padding=3, fontsize=8)
gaps.axvline(0, color="0.3", linewidth=0.8)
gaps.set_xlabel("behind DDP: per cent of loss (blue), or points (orange)")
savings.bar_label(savings.barh(names, table["saving"], color="0.6"), fmt="%.0f", padding=3, fontsize=8)
savings.set_xlabel("times fewer bytes than DDP")
for axes in (gaps, savings):
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.12, y=0.01)
gaps.set_title("With nothing set; lower is better", loc="left", fontsize=10)
figure.savefig(RESULTS.resolve().parents[1] / "docs" / "img" / "suite.png", dpi=110)
