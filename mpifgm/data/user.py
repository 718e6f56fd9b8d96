"""Examples from the user's own function: a Dataset, or any iterable."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from mpifgm.data.base import Batch, Reader, Schema, Summary, check_class_count
from mpifgm.data.config import DataConfig
from mpifgm.errors import Refusal

_SCANNED = 2_000  # examples looked at to count the classes, where no list of labels is at hand
_MAX_HELD_OUT = 20_000


def _tensors(pair: Any) -> Batch:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise Refusal(f"The data function gave a {type(pair).__name__}. It must give (input, target) pairs.")
    x, y = (torch.as_tensor(part) for part in pair)
    return x.float() if x.dtype == torch.float64 else x, y.float() if y.is_floating_point() else y.long()


@dataclass
class _Rows:
    data: Any
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: np.ndarray) -> Batch:
        return _tensors(default_collate([_tensors(self.data[int(row)]) for row in self.rows[rows]]))


class UserData(Reader):
    def __init__(self, data: Any, config: DataConfig, site: int) -> None:
        self.data, self.config, self.site = data, config, site
        if isinstance(self.data, DataLoader) and self.data.num_workers and not self.data.multiprocessing_context:
            self.data.multiprocessing_context = "spawn"  # a forked copy of an MPI process can crash
        indexed = hasattr(self.data, "__getitem__") and hasattr(self.data, "__len__")
        self.iterable = isinstance(self.data, IterableDataset) or not indexed or self._holds_batches()
        if not indexed and not hasattr(self.data, "__iter__"):
            raise Refusal(f"The data function returned {self.data!r}. Return a Dataset or an iterable.")
        self.labels = np.zeros(0 if self.iterable else len(self.data), np.int8)
        self.batches = self._batches()

    def _holds_batches(self) -> bool:
        return isinstance(self.data, list) and bool(self.data) and self._is_batch(_tensors(self.data[0]))

    def _is_batch(self, pair: Batch) -> bool:
        if self.config.batched is not None:
            return self.config.batched
        x, y = pair
        return isinstance(self.data, DataLoader) or (x.ndim >= 2 and y.ndim >= 1 and len(x) == len(y))

    def _batches(self, again: bool = True) -> Iterator[Batch]:
        """One pass over an iterator; pass after pass over whatever can be iterated anew."""
        while True:
            pairs = map(_tensors, self.data)
            first = next(pairs, None)
            if first is None:
                return
            items = itertools.chain([first], pairs)
            if self._is_batch(first):
                yield from items
            else:
                while chunk := list(itertools.islice(items, self.config.batch_size)):
                    yield _tensors(default_collate(chunk))
            if not again:
                return

    def materialize(self) -> None:
        """Turn held-out data into a list, so that it can be scored more than once."""
        if self.iterable:
            examples = (pair for x, y in self._batches(again=False) for pair in zip(x, y, strict=True))
            self.data = list(itertools.islice(examples, _MAX_HELD_OUT))
            self.labels = np.zeros(len(self.data), np.int8)

    def summarize(self, rows: np.ndarray) -> Summary:
        if self.iterable:
            seen = list(itertools.islice(self.batches, max(1, _SCANNED // self.config.batch_size)))
            self.batches = itertools.chain(seen, self.batches)
        else:
            spread = _Rows(self.data, np.random.default_rng(0).permutation(len(self.data))[:_SCANNED])
            seen = [(x[:1].clone(), y) for x, y in (spread.take(np.array([i])) for i in range(len(spread)))]
        if not seen:
            raise Refusal(f"The data function gave site {self.site} no examples. Every site needs some.")
        x, y = seen[0]
        inputs = {"shape": tuple(x.shape[1:]), "integer_inputs": not x.is_floating_point()}
        if self.config.task == "regression" or (self.config.task == "auto" and y.is_floating_point()):
            return inputs | {"classes": [], "targets": y[0].numel()}
        count = 1 + max(int(y.max()) for _, y in seen)
        check_class_count(count)
        return inputs | {"classes": [str(label) for label in range(count)]}

    def load(self, rows: np.ndarray, schema: Schema) -> _Rows:
        return _Rows(self.data, rows)


class IterableStream:
    """Batches in the iterable's own order. A resume skips those already trained on."""

    examples = 1  # Their number is not known.

    def __init__(self, data: UserData, member: int = 0, ranks: int = 1) -> None:
        if data.config.augment or data.config.drift != "none":
            raise Refusal("data.augment and data.drift need a Dataset, not an iterable. Turn them off.")
        # A site's ranks take batches in turn, and all end where there are too few for each to have one.
        self._batches = (dealt[member] for dealt in zip(*[data.batches] * ranks, strict=False))
        self._number = -1
        self._current: Batch | None = None

    def batch(self, number: int) -> Batch | None:
        if number > self._number:
            self._current = next(itertools.islice(self._batches, number - self._number - 1, None), None)
            self._number = number
        return self._current
