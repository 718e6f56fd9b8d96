"""FGM against DMS, each pair beside the same rows of Konidaris's thesis. Copy it and change it.

python analysis/compare.py runs/thesis/lenet-full [--csv]

published.csv holds the result tables of that thesis, which the manual cites. Published figures are shown
only beside runs of the thesis's own length and model.
"""

import argparse
import sys
from pathlib import Path

import pandas as pd

import mpifgm

SETTING = ["model", "drift", "rates", "sites", "threshold", "check_every"]
FULL_LENGTH = {"lenet": 34_687, "elm": 31_250}


def row(run: mpifgm.Run) -> dict:
    summary, config = run.summary(), run.config
    model, protocol = config["model"]["name"].rpartition(":")[2], config["protocol"]  # of file.py:lenet, "lenet"
    counted = summary["bytes_total"]
    if model != "elm":  # the thesis's network tables leave out the broadcasts of the shared model
        messages = run.table("messages", 0)
        counted = messages.query("kind == 'model' and message not in ('Step', 'Weights')")["bytes"].sum()
    rates = str(config["data"]["rates"]).replace("auto", "uniform")  # The thesis's sites have equal shards.
    return {
        **{"model": model, "drift": config["data"]["drift"], "rates": rates},
        **{"threshold": protocol["threshold"], "check_every": protocol["check_every"]},
        **{key: summary[key] for key in ("sites", "protocol", "batches", "rounds", "bytes_total")},
        **{"bytes": counted, "accuracy_percent": 100 * summary["accuracy"]},
    }


def paired(rows: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """One row a setting, averaged over seeds, with FGM's saving in per cent for each count of bytes."""
    wide = rows.pivot_table(columns, SETTING, "protocol", sort=False)
    wide.columns = [f"{protocol}_{column}" for column, protocol in wide.columns]
    for column in (column for column in columns if column.startswith("bytes")):
        wide[column.replace("bytes", "saving")] = 100 * (1 - wide[f"fgm_{column}"] / wide[f"dms_{column}"])
    return wide


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folders", nargs="+", help="of runs or sweeps")
parser.add_argument("--csv", action="store_true")
options = parser.parse_args()
try:
    runs = mpifgm.read_runs(options.folders)
except mpifgm.Refusal as refusal:
    sys.exit(str(refusal))
runs = [run for run in runs if run.config["protocol"]["name"] in ("fgm", "dms") and run.summary()["accuracy"]]
ours = pd.DataFrame(row(run) for run in runs if run.summary()["status"] == "finished")
if ours.empty or ours["protocol"].nunique() < 2:
    sys.exit("There is nothing to compare. Name folders with finished runs of both fgm and dms.")

columns = ["accuracy_percent", "rounds", "bytes"]
table = paired(ours, [*columns, "bytes_total"]).sort_index()
if (ours["batches"] == ours["model"].map(FULL_LENGTH)).all():
    published = pd.read_csv(Path(__file__).with_name("published.csv"))
    table = table.join(paired(published, columns).add_prefix("published_"))
print(table.round(2).to_csv() if options.csv else table.round(2).reset_index().to_string(index=False))
