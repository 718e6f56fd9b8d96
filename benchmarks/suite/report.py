"""Prints the suite's table from its recorded results, and draws docs/img/suite.png.

python -m suite.report
"""

import pandas as pd
from matplotlib.figure import Figure

from suite.baselines import RESULTS, rows
from suite.tasks import REPORTED

runs = pd.DataFrame(rows("suite"))
runs = runs[runs["task"].isin(order := [task.name for task in REPORTED])]
runs["setting"] = [
    ", ".join(f"{key}={value}" for key, value in keys.items()) or f"{link} link"
    for keys, link in zip(runs["keys"], runs["link"], strict=True)
]
runs["gain"] = runs["ddp"] - runs["alone"]
groups = runs.groupby(["task", "at", "setting"], sort=False)
table = groups[["score", "ddp", "alone", "gain", "saving"]].mean()
table["share"] = 100 * (table["score"] - table["alone"]) / table["gain"]
table["gap"] = 100 * (table["score"] / table["ddp"] - 1)
# A share of a gain that the seeds could explain says nothing, so there the plain gap counts.
table["is_noise"] = table["gain"].abs() < 2 * groups["gain"].sem()
print(table.round(3).to_string())
shares = table.loc[~table["is_noise"], "share"].unstack("setting")
shares = shares.reindex([key for name in order for key in shares.index if key[0] == name])
print(shares.round().to_string(), shares.describe().round().to_string(), sep="\n")

figure = Figure(figsize=(8.5, 5.2), layout="constrained")
axes, names = figure.subplots(), [f"{task}, {at} rate" for task, at in shares.index]
for setting, marker in zip(shares, "osD", strict=False):
    axes.plot(shares[setting].clip(-50, 250), names, marker, label=setting, alpha=0.8, markersize=5)
for share in (0, 100):
    axes.axvline(share, color="0.3", linewidth=0.8)
axes.set_xticks(
    [-50, 0, 50, 100, 150, 200, 250], ["−50% or less", "one site", "50%", "DDP", "150%", "200%", "250% or more"]
)
axes.set_xlabel("The share of DDP's gain over one site; further right is better")
axes.invert_yaxis()
axes.grid(axis="y", alpha=0.25)
axes.spines[["top", "right"]].set_visible(False)
figure.legend(loc="outside upper center", ncols=3, frameon=False)
figure.savefig(RESULTS.resolve().parents[1] / "docs" / "img" / "suite.png", dpi=110)
