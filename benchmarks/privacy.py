"""Differential privacy on 4 sites: what it costs, and whether an attack finds more than it should.

spambase, fashion   accuracy and bytes at three epsilons: ours, uncompressed averaging, and one site alone
audit               planted examples and a membership test, as in Steinke et al., arXiv 2305.08846

MPIFGM_DATA names the folder that has spambase.data. The noise has no seed, so results vary from run to run.
"""

import argparse
import functools
import math
import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch
from consortium import simulated
from harness import SEEDS, Ledger, Result, parser
from scipy.stats import beta
from suite import sources
from torch.nn import functional

import mpifgm

LEDGER = Ledger("privacy")
COMMON = "data.name=hdf5 data.holdout=0 model.hidden=64 optimizer.lr=5e-3 data.batch_size=128 evaluation.every=0"
STEPS, CANARIES, GUESSES = 200, 800, 200
METHODS = {
    "mpifgm": ("", 4),
    "uncompressed": ("sync.bits=32 sync.momentum=0 sync.max_lag=0 protocol.name=periodic protocol.period=8", 4),
    "alone": ("sync.bits=32 sync.momentum=0", 1),
}


def trained(
    training: sources.Examples, public: sources.Examples, words: str, sites: int
) -> tuple[torch.nn.Module, Result]:
    """Each site has a quarter of the rows, however many sites there are."""
    with tempfile.TemporaryDirectory() as scratch:
        parts = {str(site + 1): [side[site::4] for side in training] for site in range(sites)} | {"public": public}
        for name, (x, y) in parts.items():
            with h5py.File(f"{scratch}/{name}.h5", "w") as file:
                file["x"], file["y"] = x.flatten(1).numpy(), y.numpy()
        paths = f"data.path={scratch}/{{site}}.h5 data.public_path={scratch}/public.h5"
        run = simulated(Path(scratch, "run"), f"{COMMON} {paths} stop.batches={STEPS * sites} {words}", sites)
        summary = run.summary()
        spent = max(site["epsilon"] or math.inf for site in summary["by_site"])
        return mpifgm.load(run.path).model, {
            "bytes": summary["bytes_total"],
            "spent": spent if spent < math.inf else None,
        }


def accuracy(name: str, options: argparse.Namespace) -> None:
    training, (x, y) = sources.spambase() if name == "spambase" else sources.images("fashion")

    def one(words: str, sites: int) -> Result:
        model, result = trained(training, (x[:200], y[:200]), words, sites)
        return result | {"accuracy": (model(x[200:].flatten(1)).argmax(1) == y[200:]).float().mean().item()}

    for seed in SEEDS if name == "spambase" else SEEDS[:1]:
        for epsilon in (1, 4, 8):
            for method, (words, sites) in METHODS.items():
                run = functools.partial(one, f"{words} privacy.epsilon={epsilon} seed={seed}", sites)
                LEDGER.measure(f"{name} {method} epsilon={epsilon} seed={seed}", run)


def audit(options: argparse.Namespace) -> None:
    """Half of the canaries are trained on. The attack calls those with the lowest losses members."""

    def one(words: str) -> Result:
        (x, y), held_out = sources.images("fashion")
        random = torch.Generator().manual_seed(0)
        canaries, labels = (
            2 * torch.randn(CANARIES, *x.shape[1:], generator=random),
            torch.randint(10, (CANARIES,), generator=random),
        )
        is_in = torch.rand(CANARIES, generator=random) < 0.5
        training = torch.cat([x[:2000], canaries[is_in]]), torch.cat([y[:2000], labels[is_in]])
        model, result = trained(training, held_out, words, 4)
        order = functional.cross_entropy(model(canaries.flatten(1)), labels, reduction="none").argsort()
        right = int(is_in[order[: GUESSES // 2]].sum() + (~is_in[order[-GUESSES // 2 :]]).sum())
        rate = beta.ppf(0.05, right, GUESSES - right + 1)  # With 95% confidence, a guess is right at least this often.
        return result | {"right": right, "guesses": GUESSES, "lower_bound": max(0.0, float(np.log(rate / (1 - rate))))}

    for words in ("", "privacy.epsilon=1", "privacy.epsilon=4", "privacy.epsilon=8"):
        LEDGER.measure(f"audit {words or 'without privacy'}", functools.partial(one, words))


PARTS = {name: functools.partial(accuracy, name) for name in ("spambase", "fashion")} | {"audit": audit}

if __name__ == "__main__":
    torch.set_num_threads(1)
    chosen = parser(__doc__, PARTS).parse_args()
    for part in chosen.parts:
        PARTS[part](chosen)
