"""Holding rows out by what they are, and not by where they stand.

Each row has a key, which is a hash of its inputs. The key gives it a lot between 0 and 1, and the rows with the lowest
lots are held out. So a row stays on its side when others are added, removed or reordered, as happens from one month
to the next.
"""

from collections.abc import Iterable

import numpy as np
import pandas as pd


def of_texts(texts: Iterable[str] | np.ndarray) -> np.ndarray:
    cells = texts if isinstance(texts, np.ndarray) else list(texts)
    return pd.util.hash_array(np.asarray(cells, object), categorize=False)


def mixed(keys: np.ndarray) -> np.ndarray:
    """Any whole numbers as well-spread keys."""
    return pd.util.hash_array(keys.astype(np.uint64))


def lots(keys: np.ndarray) -> np.ndarray:
    """Equal rows are told apart by how many have come before, so that they do not all fall on one side."""
    earlier = pd.Series(keys).groupby(keys, sort=False).cumcount().to_numpy(np.uint64)
    return (mixed(keys + mixed(earlier + 1)) >> np.uint64(40)).astype(np.float32) / 2**24
