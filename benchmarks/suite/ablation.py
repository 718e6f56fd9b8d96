"""Switches the default's rules off one at a time, each on a tuning task that it is meant for.

python -m suite.ablation
"""

import contextlib
from unittest import mock

import pandas as pd
import torch

from suite.baselines import record, rows
from suite.tasks import TASKS
from suite.together import together

RATES = {"gpt-short": 5e-3, "llama-fine-tune": 1e-2, "words": 1e-2, "cnn-disjoint": 3e-3, "cnn-sgd-digits": 0.05}
RATES |= {"cnn-12-steps": 3e-3, "cnn-5-steps": 3e-3}
# Each rule has its task, and what takes its place.
RULES = {
    "whitening": ("gpt-short", "whitening.whiten", lambda _: None),
    "lookahead": ("llama-fine-tune", "steering._MOST_INERTIA", 0.0),
    "stretch": ("words", "sparse.SiteMoments.count_normalised", lambda *_: 0),
    "gain": ("words", "sparse._GAIN", 0.0),
    "fading": ("llama-fine-tune", "steering._FADING", 1.0),
    "flush": ("cnn-12-steps", "steering.flush", lambda *_: 0.0),
    "flush, in a shorter run": ("cnn-5-steps", "steering.flush", lambda *_: 0.0),
    "flush, in a longer run": ("llama-fine-tune", "steering.flush", lambda *_: 0.0),
    "keeping close": ("cnn-disjoint", "heterogeneity.are_unlike", lambda *_: False),
    "shared moments": ("cnn-disjoint", "sparse._mean_moments", lambda _: None),
    "shared BatchNorm": ("cnn-sgd-digits", "batch_norm._can_share", lambda *_: False),
}


def scores(name: str, without: str | None) -> pd.Series:
    found = []
    for seed in range(3):
        run = {"task": name, "without": without, "seed": seed}
        if not any(run.items() <= row.items() for row in rows("ablation")):
            off = (
                mock.patch(f"mpifgm.sync.{RULES[without][1]}", RULES[without][2])
                if without
                else contextlib.nullcontext()
            )
            with off:
                record("ablation", run | {"score": together(TASKS[name], RATES[name], seed, {})["score"]})
        found += [row["score"] for row in rows("ablation") if run.items() <= row.items()]
    return pd.Series(found)


torch.set_num_threads(1)
for rule, (name, *_) in RULES.items():
    usual, ablated = scores(name, None), scores(name, rule)
    cost = 100 * (usual - ablated if TASKS[name].measure == "accuracy" else ablated / usual - 1)
    print(f"| {rule} | `{name}` | {cost.mean():.1f} | {cost.min():.1f} to {cost.max():.1f} |")
