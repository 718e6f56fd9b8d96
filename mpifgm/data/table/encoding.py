"""A table's cells as a model's inputs: numbers are standardised, words are one-hot, and dates become cycles."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from mpifgm.data import base
from mpifgm.data.base import Column, Schema, key_of
from mpifgm.data.table.file import Chunk, TableFile
from mpifgm.data.table.spread import are_wild
from mpifgm.data.table.values import DAY, MISSING, Words, category_key

_YEAR = 365.2425 * DAY
_NONE = -1  # a code that sets no input


@dataclass
class TableRows:
    """Categories stay as codes until a batch is taken, so memory follows the table and not its one-hot width."""

    values: np.ndarray
    y: np.ndarray
    widths: list[int | None]  # of each stored value when it is one-hot; none for a number
    usable: np.ndarray

    def __post_init__(self) -> None:
        self._starts = np.cumsum([0, *(1 if width is None else width for width in self.widths)])
        self._coded = np.array([width is not None for width in self.widths], bool)

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: np.ndarray) -> base.Batch:
        values, x, starts = self.values[rows], np.zeros((len(rows), self._starts[-1]), np.float32), self._starts[:-1]
        x[:, starts[~self._coded]] = values[:, ~self._coded]
        codes = values[:, self._coded].astype(np.int64)
        row, column = np.nonzero(codes != _NONE)
        x[row, starts[self._coded][column] + codes[row, column]] = 1
        return torch.from_numpy(x), torch.from_numpy(self.y[rows])


class Encoder:
    """`orders` has what the file's own dates show of whether the day comes first."""

    def __init__(self, file: TableFile, schema: Schema, orders: Mapping[int, set[bool | None]]) -> None:
        self._file, self._orders = file, orders
        self._columns = {file.position(column.name, "the training data"): column for column in schema.columns}
        self._codes = {
            p: {word: code for code, word in enumerate(c.categories or ())} for p, c in self._columns.items()
        }
        self._filled, self._unseen = Counter[int](), Counter[int]()
        self._numeric = sum(c.categories is None and not c.time and not c.is_unused for c in schema.columns)
        self.widths = [width for column in schema.columns for width in column.widths]

    def encode(self, batch: Chunk, into: np.ndarray) -> np.ndarray:
        """Returns which rows are wild in most of their numbers, as a row of totals is."""
        self._wild_cells = np.zeros(len(into), np.int64)
        stored = (values for position, column in self._columns.items() for values in self._of(batch, position, column))
        by_column = np.empty(into.shape[::-1], np.float32)
        with np.errstate(over="ignore"):  # a prediction that is not finite is refused
            for row, values in zip(by_column, stored, strict=True):
                row[:] = values
        into[:] = by_column.T
        return self._wild_cells > max(1, self._numeric / 2)

    def doubts(self) -> list[str]:
        return [
            f"{self._unseen[position]:,} of the {filled:,} values in column {self._file.names[position]!r} are unlike "
            "any in training; check that it is written as it was then"
            for position, filled in self._filled.items()
            if self._unseen[position] / max(1, filled) > (1 + self._columns[position].pooled) / 2
        ]

    def _of(self, batch: Chunk, position: int, column: Column) -> Iterator[np.ndarray]:
        """An empty cell counts as the mean."""
        if column.categories is not None:
            yield self._category_codes(Words.of(batch.columns[position]), position, column)
            return
        if not column.time:
            yield self._standardised(self._file.plain_numbers(batch, position), position, column)
            return
        shown = self._orders.get(position, set()) - {None}
        seconds = self._file.seconds(batch, position, bool(shown.pop() if shown else column.day_first))
        yield _or_zero((np.clip(seconds, *column.bounds or (None, np.inf)) - column.mean) / column.scale)
        for kind, period in (("days", _YEAR), ("clock", DAY)):
            if kind in column.time:
                counts = kind == "clock" or column.has_seasons
                yield from (counts * _or_zero(wave(2 * np.pi * seconds / period)) for wave in (np.sin, np.cos))
        if "days" in column.time:
            yield np.nan_to_num(seconds // DAY % 7, nan=_NONE)

    def _standardised(self, values: np.ndarray, position: int, column: Column) -> np.ndarray:
        if column.bounds:
            is_wild = are_wild(values, column.mean, column.bounds)
            self._wild_cells += is_wild & (not column.is_unused)
            self._filled[position] += len(values)
            self._unseen[position] += int(is_wild.sum())
            values = np.clip(values, *column.bounds)
        return _or_zero((values - column.mean) / column.scale)

    def _category_codes(self, words: Words, position: int, column: Column) -> np.ndarray:
        known, other = self._codes[position], len(self._codes[position]) if column.pooled else _NONE
        keys = [key if (key := key_of(word)) in known else category_key(word) for word in words.distinct]
        for key, count in zip(keys, words.counts().tolist(), strict=True):
            self._filled[position] += count * (key not in MISSING)
            self._unseen[position] += count * (key not in MISSING and key not in known)
        return words.mapped([known.get(key, other) for key in keys])


def _or_zero(values: np.ndarray) -> np.ndarray:
    values[np.isnan(values)] = 0
    return values
