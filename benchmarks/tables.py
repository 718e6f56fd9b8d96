"""The no-code path.

quality   six tables on 4 simulated sites with the defaults, against scikit-learn on the same rows; three seeds
load      reading 30 columns into one site, against pandas.read_csv: time, and the peak above the imports' memory
"""

import argparse
import contextlib
import io
import json
import re
import tempfile
import time
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
import psutil
from harness import SEEDS, Ledger, Result, parser, script
from sklearn import datasets, ensemble, linear_model, metrics, pipeline, preprocessing

import mpifgm
from mpifgm import config as configs
from mpifgm.data.config import DataConfig
from mpifgm.data.source import Source
from mpifgm.data.table.reader import Table
from mpifgm.runtime.drivers.simulator import Simulator

LEDGER = Ledger("tables")


def labelled(x: np.ndarray, y: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def customers(rows: int = 6000) -> pd.DataFrame:
    """Words, a skewed amount, and a label that follows a product of two columns."""
    random = np.random.default_rng(0)
    plan, region = random.integers(4, size=rows), random.integers(30, size=rows)
    spent, age = random.lognormal(3, 1, rows), random.uniform(18, 80, rows)
    odds = (plan - 1.5) * (age - 49) / 25 + random.normal(size=30)[region] - np.log(spent) + 2
    words = {"plan": [f"plan {code}" for code in plan], "region": [f"region {code}" for code in region]}
    return pd.DataFrame(words | {"spent": spent, "age": age, "y": (random.logistic(size=rows) < odds).astype(int)})


def tables(options: argparse.Namespace) -> dict[str, pd.DataFrame]:
    spam = np.loadtxt(options.table, delimiter=",")
    rare = datasets.make_classification(10_000, 20, n_informative=8, weights=[0.97], flip_y=0.005, random_state=0)
    x, y = datasets.load_diabetes(return_X_y=True)
    return {
        "spambase": labelled(spam[:, :-1], spam[:, -1].astype(int)),
        "breast cancer": labelled(*datasets.load_breast_cancer(return_X_y=True)),
        "3% positives": labelled(*rare),
        "customers": customers(),
        "diabetes": labelled(x, y),
        "friedman": labelled(*datasets.make_friedman1(5000, noise=1, random_state=0)),
    }


def compare(table: pd.DataFrame) -> Result:
    table, regression = table.sample(frac=1, random_state=0), table["y"].dtype.kind == "f"
    cut, x = len(table) * 4 // 5, pd.get_dummies(table.drop(columns="y")).to_numpy(float)
    truth, ours = table["y"].iloc[cut:], []
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        table.iloc[:cut].to_csv(f"{folder}/train.csv", index=False)
        table.iloc[cut:].to_csv(f"{folder}/test.csv", index=False)
        keys = "name = 'table'\npath = 'train.csv'\ntest_path = 'test.csv'\n" + "task = 'regression'" * regression
        Path(folder, "a.toml").write_text(f"threads = 1\n[data]\n{keys}")
        for seed in SEEDS:
            config, out = configs.load(f"{folder}/a.toml", [f"seed={seed}"]), Path(folder, str(seed))
            assert Simulator(config, out, 4).run() == 0
            ours.append(mpifgm.Run(out).summary()["metrics"]["rmse" if regression else "auc"])

    def score(model: object) -> float:
        fitted = pipeline.make_pipeline(preprocessing.StandardScaler(), model).fit(x[:cut], table["y"].iloc[:cut])
        if regression:
            return metrics.root_mean_squared_error(truth, fitted.predict(x[cut:]))
        return metrics.roc_auc_score(truth, fitted.predict_proba(x[cut:])[:, 1])

    linear = linear_model.RidgeCV() if regression else linear_model.LogisticRegression(max_iter=1000)
    boosted = ensemble.HistGradientBoostingRegressor if regression else ensemble.HistGradientBoostingClassifier
    peers = {"linear": score(linear), "boosting": mean(score(boosted(random_state=seed)) for seed in SEEDS)}
    return {"metric": "rmse" if regression else "auc", "rows": len(table), "ours": mean(ours), "seeds": ours} | peers


def quality(options: argparse.Namespace) -> None:
    for name, table in tables(options).items():
        LEDGER.measure(name, lambda table=table: compare(table))


def read(reader: str, path: str) -> None:
    """In a process of its own."""
    config, before, start = DataConfig(name="table", path=path), psutil.Process().memory_info().rss, time.process_time()
    if reader == "pandas":
        pd.read_csv(path)
    else:
        source = Source(config, 0, 1, 1)
        source.stream(Table.agree({1: source.summary()}, config))
    # Not ru_maxrss, which starts at the parent's.
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 - before
    print(json.dumps({"processor_seconds": time.process_time() - start, "peak_bytes": peak}))


def load(options: argparse.Namespace) -> None:
    random, rows = np.random.default_rng(0), 100_000
    part = labelled(random.normal(size=(rows, 24)).round(4), random.integers(2, size=rows))
    for number in range(5):
        part.insert(0, f"kind {number}", random.choice(["north", "south", "east", "west"], rows))
    header, body = part.to_csv(index=False).split("\n", 1)
    for copies in (1, 10):
        with tempfile.NamedTemporaryFile("w", suffix=".csv") as file:
            print(header, body * copies, sep="\n", end="", file=file, flush=True)
            for reader in ("pandas", "mpifgm"):
                words = __file__, "load", "--read", reader, file.name
                LEDGER.measure(f"{reader} rows={copies * rows}", lambda w=words: script(1, *w, allocator={})[0][0])


PARTS = {"quality": quality, "load": load}

if __name__ == "__main__":
    command_line = parser(__doc__, PARTS)
    command_line.add_argument("--table", help="UCI's spambase.data")
    command_line.add_argument("--read", nargs=2, help=argparse.SUPPRESS)
    chosen = command_line.parse_args()
    for part in chosen.parts:
        read(*chosen.read) if chosen.read else PARTS[part](chosen)
