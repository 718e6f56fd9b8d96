"""A table's cells as a model's inputs: numeric columns are standardised, and the others one-hot."""

import difflib
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from mpifgm.data.base import (
    Batch,
    Schema,
    key_of,
)
from mpifgm.data.table.cells import MISSING, Cells
from mpifgm.errors import Refusal


@dataclass
class TableRows:
    """Categories stay as codes until a batch is taken, so memory follows the table and not its one-hot width."""

    values: np.ndarray
    y: np.ndarray
    schema: Schema

    def __post_init__(self) -> None:
        widths = [1 if column.categories is None else len(column.categories) for column in self.schema.columns]
        self._starts = np.cumsum([0, *widths[:-1]])
        self._coded = np.array([column.categories is not None for column in self.schema.columns])

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: np.ndarray) -> Batch:
        values, x = self.values[rows], np.zeros((len(rows), *self.schema.shape), np.float32)
        x[:, self._starts[~self._coded]] = values[:, ~self._coded]
        codes = values[:, self._coded].astype(np.int64)
        row, column = np.nonzero(codes >= 0)  # a category that training never saw sets nothing
        x[row, self._starts[self._coded][column] + codes[row, column]] = 1
        return torch.from_numpy(x), torch.from_numpy(self.y[rows])


def position_of(cells: Cells, name: str, wanted_by: str) -> int:
    keys = [key_of(known) for known in cells.names]
    if key_of(name) not in keys:
        nearest = difflib.get_close_matches(name, cells.names, 1, 0)[0]
        raise Refusal(f"{cells.path} has no column {name!r}, which {wanted_by} names. Its nearest is {nearest!r}.")
    return keys.index(key_of(name))


def not_a_number(cells: Cells, position: int, line: int, cell: str) -> Refusal:
    return Refusal(
        f"{cells.place(line, position)}: {cell!r} is not a plain number with the decimal mark {cells.decimal!r}. "
        "Correct it, set data.decimal, or list the column in data.categorical."
    )


def plain_numbers(cells: Cells, chunk: pd.DataFrame, position: int) -> np.ndarray:
    numbers = cells.numbers(chunk[position])
    for line, cell in chunk[position][np.isnan(numbers)].items():
        if cell.lower() not in MISSING:
            raise not_a_number(cells, position, line, cell)
    return numbers


def encode(cells: Cells, chunk: pd.DataFrame, schema: Schema) -> np.ndarray:
    values = np.empty((len(chunk), len(schema.columns)), np.float32)
    positions = {key_of(name): position for position, name in enumerate(cells.names)}
    for index, column in enumerate(schema.columns):
        position = positions.get(key_of(column.name))
        position = position_of(cells, column.name, "the training data") if position is None else position
        if column.categories is None:  # an empty cell counts as the mean
            values[:, index] = np.nan_to_num((plain_numbers(cells, chunk, position) - column.mean) / column.scale)
        else:
            codes = {category: code for code, category in enumerate(column.categories)}
            values[:, index] = [codes.get(key_of(cell), -1) for cell in chunk[position]]
    return values
