"""Prints the suite's tables from its recorded results, and draws docs/img/suite.png.

python -m suite.report
"""

import pandas as pd
from matplotlib.figure import Figure

from suite.__main__ import RESULTS, rows
from suite.tasks import REPORTED, TASKS

SWEPT = (100, 400, 1000, 3000, 10000)
ONE_SAVING = 150  # With nothing set, this is the geometric mean.


def allowed(name: str) -> float:
    """The gap that the task is meant to stay within."""
    task = TASKS[name]
    return {"loss": (3, 5), "accuracy": (1.5, 3)}[task.measure][task.hard]


runs = pd.DataFrame(rows("suite"))
runs = runs[runs["task"].isin([task.name for task in REPORTED])]
runs["asked"] = [keys.get("sync.saving", 0) for keys in runs["keys"]]
runs["is_loss"] = [TASKS[name].measure == "loss" for name in runs["task"]]
usual = runs[runs["keys"].map(len) == 0].groupby("task", sort=False)
table = usual[["score", "ddp", "gap", "saving"]].mean().assign(low=usual["gap"].min(), high=usual["gap"].max())
table = table.assign(seeds=usual.size(), allowed=table.index.map(allowed), warned=usual["warned"].sum().map(set))
print(table.round(3).to_string())
print(f"median gap {table['gap'].median():.2f}; geometric mean saving {table['saving'].prod() ** (1 / len(table)):.0f}")

steered = runs[(runs["asked"] == 0) & (runs["seed"] == 0)].set_index("task")
constant = runs[runs["asked"] == runs["task"].map(steered["saving"].round())].set_index("task")
compared = pd.concat({"steered": steered[["gap", "saving"]], "constant": constant[["gap", "saving"]]}, axis=1)
print(compared.round(1).to_string())

print(runs[runs["asked"] == ONE_SAVING].set_index("task")["gap"].round(1).to_string())

if len(fixed := runs[runs["asked"].isin(SWEPT)]):
    print(fixed.pivot(index="task", columns="asked", values="gap").round(1).to_string())
    behind = 100 * (fixed["score"] / fixed["ddp"] - 1) * fixed["is_loss"].map({True: 1, False: -1})
    starved = fixed["warned"].map(lambda words: "starved" in words)
    for label, chosen in (("10% or more behind", behind >= 10), ("within 3%", behind <= 3)):
        print(f"{label}: {starved[chosen].sum()} of {chosen.sum()} runs were warned")

figure = Figure(figsize=(8.5, 4.6), layout="constrained")
axes = figure.subplots()
for measure, label, marker in (("loss", "per cent more loss", "o"), ("accuracy", "points less accuracy", "s")):
    own = table[[TASKS[name].measure == measure for name in table.index]]
    errors = own["gap"] - own["low"], own["high"] - own["gap"]
    axes.errorbar(own["saving"], own["gap"], errors, fmt=marker, elinewidth=0.7, label=label)
NUDGES = {"mlp-disjoint": (-6, 3), "table-friedman": (-6, 5), "llama-fine-tune": (-6, -5), "words": (-6, 3)}
NUDGES |= {"llama": (-5, 3), "vit": (6, -6), "llama-corpora": (-6, 3), "llama-long": (6, -6)}
for name, row in table.iterrows():
    x, y = NUDGES.get(str(name), (6, 3))
    place = {"textcoords": "offset points", "ha": "left" if x > 0 else "right", "fontsize": 8}
    axes.annotate(str(name), (row["saving"], row["gap"]), (x, y), **place)
axes.axhline(0, color="0.4", linewidth=0.8)
axes.set(xscale="log", xlabel="times fewer bytes than DDP", ylabel="behind DDP (lower is better)", xlim=(25, 800))
axes.set_yscale("symlog", linthresh=3)
axes.set_xticks([30, 50, 100, 200, 300, 500], ["30", "50", "100", "200", "300", "500"])
axes.set_yticks([-1, 0, 1, 2, 3, 5, 10, 20], ["−1", "0", "1", "2", "3", "5", "10", "20"])
axes.set_ylim(-1.3, 30)
axes.minorticks_off()
axes.spines[["top", "right"]].set_visible(False)
axes.grid(alpha=0.25)
axes.legend(frameon=False, loc="lower left")
axes.set_title("With nothing set: the mean and the range of three seeds", loc="left", fontsize=10)
(images := RESULTS.resolve().parents[1] / "docs" / "img").mkdir(exist_ok=True)
figure.savefig(images / "suite.png", dpi=110)
