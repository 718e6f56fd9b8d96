"""Which rows are held out, and which site gets each of the rest."""

import numpy as np

from mpifgm.data.config import DataConfig

_HOLDOUT_SEED = 0  # the same held-out rows for every seed, so that runs can be compared


def shuffled(count: int, random: np.random.Generator) -> np.ndarray:
    """What `random.permutation` gives, in half the memory. A large corpus has millions of rows."""
    order = np.arange(count, dtype=np.int32 if count < 2**31 else np.int64)
    random.shuffle(order)
    return order


def hold_out(count: int, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Training rows and held-out rows."""
    order = shuffled(count, np.random.default_rng(_HOLDOUT_SEED))
    held = min(round(count * share), max(0, count - 1))
    order[held:].sort()
    return order[held:], np.sort(order[:held])


def partition(labels: np.ndarray, sites: int, config: DataConfig, seed: int) -> list[np.ndarray]:
    """Positions in `labels` for each site. Every position goes to exactly one."""
    random = np.random.default_rng([seed, sites])
    order = shuffled(len(labels), random)
    if config.partition == "iid":
        return np.array_split(order, sites)
    order = order[np.argsort(labels[order], kind="stable")]
    if config.partition == "by-label":
        return np.array_split(order, sites)
    owners = np.empty(len(labels), np.int64)
    for rows in np.split(order, np.unique(labels[order], return_index=True)[1][1:]):
        owners[rows] = random.choice(sites, len(rows), p=random.dirichlet([config.alpha] * sites))
    first = random.permutation(len(labels))[:sites]
    owners[first] = np.arange(len(first))  # so that no draw leaves a site empty
    return [np.flatnonzero(owners == site) for site in range(sites)]
