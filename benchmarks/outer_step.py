"""The default outer step against none, on small tasks: the mean of three seeds, simulated.

tuning    the tasks on which its rule was chosen
check     other tasks, which had no say in it
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
from harness import SEEDS, Ledger, Result, parser

import mpifgm
from mpifgm import config as configs
from mpifgm.runtime.drivers.simulator import Simulator

LEDGER = Ledger("outer_step")
NOISE, SPAM = "data.name=table data.path={noise}", "data.name=table data.path={table}"
TEXT = "gpt data.path={text} model.hidden=32 model.heads=1 model.depth=1 data.context=32 stop.batches=1200"
MNIST = "demo data.name=mnist data.path={data} data.holdout=0.1 stop.batches=800"
PARTS = {  # sites, and the config
    "tuning": {
        "noise": (2, f"demo {NOISE} optimizer.lr=2e-3"),
        "digits, high rate": (4, "demo optimizer.lr=0.1 stop.batches=800"),
        "digits, low rate": (4, "demo optimizer.lr=1e-3 stop.batches=800"),
        "mnist, high rate": (4, f"{MNIST} optimizer.lr=0.03"),
        "text, high rate": (4, f"{TEXT} optimizer.lr=0.03"),
    },
    "check": {
        "noise, 8 sites": (8, f"demo {NOISE} optimizer.lr=5e-3 model.hidden=96 stop.batches=1200"),
        "table, low rate": (4, f"demo {SPAM} optimizer.lr=5e-4 stop.batches=800"),
        "table, high rate": (2, f"demo {SPAM} optimizer.lr=0.1 stop.batches=800"),
        "table, 16 sites": (16, f"demo {SPAM} optimizer.lr=5e-3 stop.batches=1600"),
        "breast-cancer, SGD": (4, "demo data.name=breast-cancer optimizer.name=sgd optimizer.lr=1 stop.batches=400"),
        "digits, SGD near divergence": (2, "demo optimizer.name=sgd optimizer.lr=1.5 stop.batches=600"),
        "digits by label, 8 sites": (8, "demo data.partition=by-label stop.batches=1600"),
        "digits, LeNet": (2, "demo model.name=lenet optimizer.lr=0.01 data.batch_size=16 stop.batches=400"),
        "mnist, low rate": (2, f"{MNIST} optimizer.lr=5e-4"),
        "mnist, 16 sites": (16, f"{MNIST} optimizer.lr=0.02"),
        "text, low rate": (2, f"{TEXT} optimizer.lr=1e-3"),
        "text, 8 sites": (8, f"{TEXT} optimizer.lr=0.05"),
    },
}


def write_noise(path: Path) -> None:
    """Two columns of nearly unique words, and nothing to learn but that four rows in five say no."""
    random = np.random.default_rng(7)
    table = pd.DataFrame(random.normal(size=(900, 3)).round(2), columns=list("abc"))
    table = table.assign(**{name: [f"w{code}" for code in random.integers(4500, size=900)] for name in "de"})
    table.assign(y=np.where(random.random(900) < 0.8, "no", "yes")).to_csv(path, index=False)


def score(words: str, sites: int) -> float:
    """Accuracy in points; for text, the loss."""
    preset, *keys = f"{words} threads=1 evaluation.every=0 checkpoint.every=0".split()
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stderr(io.StringIO()):
        if Simulator(configs.load(preset, keys), Path(out), sites).run():
            return float("nan")
        summary = mpifgm.Run(out).summary()
    return summary["loss"] if preset == "gpt" else 100 * summary["accuracy"]


def compare(options: argparse.Namespace, name: str, sites: int, words: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_noise(noise := Path(scratch, "noise.csv"))
        words = words.format(noise=noise, **vars(options))
        for step, key in (("none", "sync.momentum=0"), ("default", "")):

            def method(key: str = key) -> Result:
                scores = [score(f"{words} {key} seed={seed}", sites) for seed in SEEDS]
                return {"mean": mean(scores), "scores": scores}

            LEDGER.measure(f"{name}: {step}", method)


if __name__ == "__main__":
    command_line = parser(__doc__, PARTS)
    command_line.add_argument("--table", help="UCI's spambase.data")
    command_line.add_argument("--text", help="a UTF-8 file")
    chosen = command_line.parse_args()
    for part in chosen.parts:
        for task, (count, settings) in PARTS[part].items():
            compare(chosen, task, count, settings)
