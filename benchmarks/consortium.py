"""Sites with their own data, against Flower and against training alone. It needs `pip install flwr`.

fashion   Fashion-MNIST on 10 sites, with classes dealt by Dirichlet 0.5 and two to a site
heart     heart disease at four hospitals, over ten splits
local     sites whose labels mean different things, with a local head
guard     one site of four diverges or scales its updates, and what the guard costs a healthy run

MPIFGM_DATA names the folder that has heart/. Flower's settings are chosen on other seeds and other held-out rows than
are reported. Ours are the defaults.
"""

import argparse
import contextlib
import functools
import io
import tempfile
from pathlib import Path
from statistics import mean
from unittest import mock

import flower_peer
import numpy as np
import pandas as pd
import torch
from harness import SEEDS, Ledger, Result, parser
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from suite import models, sources, tasks
from suite.together import together
from suite.training import as_ddp, data_of, score

import mpifgm
from mpifgm import config as configs
from mpifgm.api.trained import Trained
from mpifgm.data.source import Source
from mpifgm.data.stream import held_out_batches
from mpifgm.learning.learners import NetworkLearner
from mpifgm.runtime.drivers.simulator import Simulator
from mpifgm.runtime.shared_model import initial_module

LEDGER = Ledger("consortium")
HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
TUNING_SEED, ADAM_RATE = 99, 3e-3


def simulated(out: Path, words: str, sites: int) -> mpifgm.Run:
    config = configs.load("demo", f"threads=1 checkpoint.every=0 {words}".split())
    with contextlib.redirect_stderr(io.StringIO()) as said:
        if Simulator(config, out, sites).run():
            raise RuntimeError(said.getvalue())
    return mpifgm.Run(out)


def fashion(options: argparse.Namespace) -> None:
    dealings = {"dirichlet": tasks.skewed(tasks.fashion), "two classes": tasks.in_pairs(tasks.fashion)}
    for name, deal in dealings.items():
        task = tasks.Classifier(name, functools.partial(models.cnn, torch.nn.Identity), deal, (0, 0, 0), 600, sites=10)
        shards, (x, y) = data_of(task)
        validation, test = (x[:5000], y[:5000]), (x[5000:], y[5000:])

        def flower(setting: flower_peer.Setting, seed: int, rows: sources.Examples, task=task, shards=shards) -> Result:
            torch.manual_seed(seed)
            size = flower_peer.train(model := task.model(), shards, setting, [task.steps] * 10, task.batch, seed)
            return {"accuracy": score(task, model, rows), "bytes": size}

        def ours(seed: int, task=task, test=test) -> Result:
            result = together(task, ADAM_RATE, seed, {}, test)
            return {"accuracy": result["score"], "bytes": result["bytes"]}

        tried = {
            setting: LEDGER.measure(
                f"{name} tuning {setting}", functools.partial(flower, setting, TUNING_SEED, validation)
            )
            for setting in flower_peer.GRID
        }
        best = max(tried, key=lambda setting: tried[setting]["accuracy"])
        for seed in SEEDS:
            LEDGER.measure(f"{name} flower {best} seed={seed}", functools.partial(flower, best, seed, test))
            LEDGER.measure(f"{name} mpifgm seed={seed}", functools.partial(ours, seed))
            pooled = functools.partial(as_ddp, task, ADAM_RATE, seed)
            LEDGER.measure(
                f"{name} pooled seed={seed}", lambda p=pooled, t=task, r=test: {"accuracy": score(t, p(), r)}
            )


def split_hospitals(folder: Path, seed: int) -> str:
    """Writes each hospital's two files, and returns the keys that name them."""
    for site, name in enumerate(HOSPITALS, 1):
        rows = pd.read_csv(sources.DATA / "heart" / f"processed.{name}.data", header=None, na_values="?").add_prefix(
            "c"
        )
        rows["c13"] = np.where(rows["c13"] > 0, "ill", "well")
        parts = train_test_split(rows, test_size=0.33, stratify=rows["c13"], random_state=seed)
        for part, own in zip(("train", "test"), parts, strict=True):
            own.to_csv(folder / f"{part}-{site}.csv", index=False)
    pd.concat(map(pd.read_csv, sorted(folder.glob("train-*.csv")))).to_csv(folder / "all.csv", index=False)
    return f"data.name=table optimizer.lr=2e-3 seed={seed}"


def heart_split(seed: int, settings: list[tuple[flower_peer.Setting, int]]) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        common = split_hospitals(folder := Path(scratch), seed)
        own_files = f"{common} data.path={folder}/train-{{site}}.csv data.test_path={folder}/test-{{site}}.csv"
        summary = simulated(folder / "run", own_files, 4).summary()
        pooled = mpifgm.load(simulated(folder / "all", f"{common} data.path={folder}/all.csv data.holdout=0", 1).path)
        result = {
            "mpifgm": mean(site["metrics"]["auc"] for site in summary["by_site"]),
            "alone": mean(site["alone"]["metrics"]["auc"] for site in summary["by_site"]),
            "pooled": mean(auc_of(pooled, folder / f"test-{site}.csv") for site in range(1, 5)),
            "bytes": summary["bytes_total"],
        }
        for name in ("accuracy", "loss"):
            result[name] = mean(site[name] for site in summary["by_site"])
            result[f"{name} alone"] = mean(site["alone"][name] for site in summary["by_site"])
        # Flower gets the same inputs and the same network.
        config, schema = configs.load(str(folder / "run/config.toml")), mpifgm.load(folder / "run")._schema
        readers = [Source(config.data, seed, site, 4) for site in range(1, 5)]
        examples = [reader.stream(schema).concepts.source for reader in readers]
        shards = [own.take(np.arange(len(own))) for own in examples]
        tests = [list(map(torch.cat, zip(*held_out_batches(r.held_out(schema), 0), strict=True))) for r in readers]
        for setting, batches in settings:
            model = initial_module(config, schema)
            size = flower_peer.train(model, shards, setting, [batches // 4] * 4, config.data.batch_size, seed)
            auc = mean(roc_auc_score(y, model.eval()(x).softmax(1)[:, 1].detach()) for x, y in tests)
            result |= {f"flower {setting} {batches}": auc, "flower_bytes": size}
    return result


def auc_of(trained: Trained, file: Path) -> float:
    predicted = trained.predict(file)
    ill = np.where(predicted["prediction"] == "ill", predicted["probability"], 1 - predicted["probability"])
    return float(roc_auc_score(pd.read_csv(file)["c13"] == "ill", ill))


def heart(options: argparse.Namespace) -> None:
    """Flower has no early stopping, so the length of its run is tuned too."""
    grid = [(setting, batches) for setting in flower_peer.GRID for batches in (200, 2000)]
    tried = [
        LEDGER.measure(f"heart tuning {seed}", functools.partial(heart_split, seed, grid)) for seed in (97, 98, 99)
    ]
    best = max(grid, key=lambda choice: mean(result[f"flower {choice[0]} {choice[1]}"] for result in tried))
    for seed in range(10):
        LEDGER.measure(f"heart seed={seed}", functools.partial(heart_split, seed, [best]))


def local(options: argparse.Namespace) -> None:
    """Each site has its own quarter of the digits' images, and its own names for the ten classes."""

    def one(seed: int) -> Result:
        (pixels, labels), random = load_digits(return_X_y=True), np.random.default_rng(seed)
        with tempfile.TemporaryDirectory() as scratch:
            for site, rows in enumerate(np.array_split(random.permutation(len(labels)), 4), 1):
                table = pd.DataFrame(pixels[rows]).add_prefix("p").assign(label=random.permutation(10)[labels[rows]])
                table.to_csv(f"{scratch}/{site}.csv", index=False)
            words = f'data.name=table data.path={scratch}/{{site}}.csv optimizer.lr=2e-3 seed={seed} local=["fc2.*"]'
            sites = simulated(Path(scratch, "run"), words, 4).summary()["by_site"]
        return {
            "together": [site["accuracy"] for site in sites],
            "alone": [site["alone"]["accuracy"] for site in sites],
        }

    for seed in SEEDS:
        LEDGER.measure(f"local seed={seed}", functools.partial(one, seed))


def guard(options: argparse.Namespace) -> None:
    faults = {"diverges": lambda number: min(1e4, 1.2 ** max(0, number - 100)), "scales by 100": lambda number: 100.0}
    prepare = NetworkLearner.prepare

    def one(seed: int, words: str, sites: int, fault: str | None = None) -> Result:
        def faulty(learner: NetworkLearner, number: int, span: object, site_seed: tuple[int, int], x: object) -> None:
            prepare(learner, number, span, site_seed, x)
            learner.optimizer.param_groups[0]["lr"] *= faults[fault](number) if fault and site_seed[1] == 4 else 1

        common = f"data.name=mnist data.path={sources.DATA} optimizer.lr=2e-3 evaluation.every=0 seed={seed}"
        with tempfile.TemporaryDirectory() as out, mock.patch.object(NetworkLearner, "prepare", faulty):
            return {
                "accuracy": simulated(Path(out), f"{common} {words} stop.batches={300 * sites}", sites).summary()[
                    "accuracy"
                ]
            }

    for seed in SEEDS:
        LEDGER.measure(f"guard healthy seed={seed}", functools.partial(one, seed, "", 4))
        LEDGER.measure(f"guard off seed={seed}", functools.partial(one, seed, "sync.guard=false", 4))
        LEDGER.measure(f"guard three sites seed={seed}", functools.partial(one, seed, "", 3))
        for fault in faults:
            LEDGER.measure(f"guard {fault} seed={seed}", functools.partial(one, seed, "", 4, fault))


PARTS = {part.__name__: part for part in (fashion, heart, local, guard)}

if __name__ == "__main__":
    torch.set_num_threads(1)
    chosen = parser(__doc__, PARTS).parse_args()
    for part in chosen.parts:
        PARTS[part](chosen)
