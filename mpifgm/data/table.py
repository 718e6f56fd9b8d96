"""Tables: numeric columns are standardised, the others one-hot, by statistics that all sites agree on."""

import difflib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from mpifgm.data.base import (
    Batch,
    Column,
    Reader,
    Schema,
    Summary,
    check_class_count,
    class_indices,
    class_names,
    key_of,
)
from mpifgm.data.cells import MISSING, NUMBER_LIKE, Cells
from mpifgm.data.config import DataConfig
from mpifgm.errors import Refusal

MAX_CATEGORIES = 1_000
MAX_INPUTS = 100_000
_MOST_NUMBERED_CLASSES = 100  # more whole-number labels than this could as well be a quantity


@dataclass
class Moments:
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # of the deviations from the mean

    def absorb(self, other: "Moments") -> None:
        if total := self.count + other.count:
            gap = other.mean - self.mean
            self.squares += other.squares + gap**2 * self.count * other.count / total
            self.mean, self.count = self.mean + gap * other.count / total, total

    def add(self, values: np.ndarray) -> None:
        if len(values := values[~np.isnan(values)]):
            self.absorb(Moments(len(values), float(values.mean()), float(values.var() * len(values))))

    @property
    def scale(self) -> float:
        deviation = math.sqrt(self.squares / max(1, self.count))
        return deviation if deviation > 1e-12 * abs(self.mean) else 1.0


@dataclass
class _Survey:
    """What one column of the whole file holds."""

    numbers: int = 0
    words: int = 0
    oddity: tuple[int, str] | None = None  # the first cell that is neither empty nor a plain number
    categories: set[str] = field(default_factory=set)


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


class Table(Reader):
    def __init__(self, path: Path, config: DataConfig) -> None:
        self.cells, self.config = Cells(path, config), config
        self._label = self._find(config.label, "data.label") if config.label else max(self._named())
        ignored = {self._find(name, "data.ignore") for name in config.ignore}
        self._forced = {self._find(name, "data.categorical") for name in config.categorical}
        self._inputs = [position for position in self._named() if position not in (self._label, *ignored)]
        if not self._inputs:
            raise Refusal(f"{path} has only a label column. Separate its columns by commas, semicolons or tabs.")
        self._surveys = {position: _Survey() for position in (*self._inputs, self._label)}
        self._classes: dict[str, str] = {}
        labels = [self._survey(chunk) for chunk in self.cells.chunks()]
        if not labels:
            raise Refusal(f"{path} has a header but no rows. Check data.path.")
        self.labels = np.concatenate(labels)
        for position in self._surveys:
            self._check_column(position)

    @classmethod
    def inputs(cls, path: Path, config: DataConfig, schema: Schema) -> TableRows:
        cells = Cells(path, config.model_copy(update={"header": schema.header, "label": schema.label}))
        if not schema.header and len(cells.names) == len(schema.columns):  # the label's column is absent
            cells.names = [column.name for column in schema.columns]
        values = np.concatenate(
            [np.empty((0, len(schema.columns))), *(_encode(cells, c, schema) for c in cells.chunks())]
        )
        return TableRows(values, np.zeros(len(values)), schema)

    def summarize(self, rows: np.ndarray) -> Summary:
        moments = {position: Moments() for position in self._surveys if self._is_numeric(position)}
        for chunk in self._own(rows):
            for position, moment in moments.items():
                moment.add(self.cells.numbers(chunk[position]))
        columns = {
            self.cells.names[p]: tuple(vars(moments[p]).values()) if p in moments else set(self._surveys[p].categories)
            for p in self._inputs
        }
        regression = self._is_regression()
        return {
            **{"path": str(self.cells.path), "header": self.cells.has_header, "columns": columns},
            **{
                "label": self.cells.names[self._label],
                "classes": None if regression else list(self._classes.values()),
            },
            "target": tuple(vars(moments[self._label]).values()) if self._label in moments else None,
        }

    @staticmethod
    def agree(summaries: dict[int, Summary], config: DataConfig) -> Schema:
        first, *others = parts = list(summaries.values())
        for other in others:
            _check_same_columns(first, other)
        keyed = [{key_of(name): value for name, value in part["columns"].items()} for part in parts]
        names = sorted(first["columns"], key=key_of) if first["header"] else first["columns"]
        columns = [_agree_column(name, [part[key_of(name)] for part in keyed], parts) for name in names]
        width = sum(1 if column.categories is None else len(column.categories) for column in columns)
        if width > MAX_INPUTS:
            raise Refusal(
                f"{first['path']} makes {width:,} inputs; the limit is {MAX_INPUTS:,}. Add columns to data.ignore."
            )
        schema = Schema(shape=[width], columns=columns, label=first["label"], header=first["header"])
        if any(part["classes"] is None for part in parts):
            target = _agree_column(first["label"], [part["target"] or set() for part in parts], parts)
            return schema.model_copy(update={"target_mean": target.mean, "target_scale": target.scale})
        classes = class_names(name for part in parts for name in part["classes"])
        if len(classes) < 2:
            raise Refusal(
                f"{first['path']}: column {first['label']!r} holds a single class. "
                "Name the label's column in data.label."
            )
        return schema.model_copy(update={"classes": classes})

    def load(self, rows: np.ndarray, schema: Schema) -> TableRows:
        values = np.empty((len(rows), len(schema.columns)), np.float32)
        y = np.empty(len(rows), np.int64 if schema.classes else np.float32)
        label, start = _position(self.cells, str(schema.label), "the training data"), 0
        for chunk in self._own(rows):
            part = slice(start, start := start + len(chunk))
            values[part] = _encode(self.cells, chunk, schema)
            if schema.classes:
                y[part] = class_indices(self._label_texts(chunk[label]), schema, self.cells.path)
            else:
                y[part] = (_plain_numbers(self.cells, chunk, label) - schema.target_mean) / schema.target_scale
        return TableRows(values, y, schema)

    def _named(self) -> list[int]:
        return [position for position, name in enumerate(self.cells.names) if name]

    def _find(self, name: str | int, key: str) -> int:
        if isinstance(name, str):
            return _position(self.cells, name, key)
        if name > len(self.cells.names):
            raise Refusal(f"{key} = {name}, but {self.cells.path} has {len(self.cells.names)} columns. Count from 1.")
        return name - 1

    def _survey(self, chunk: pd.DataFrame) -> np.ndarray:
        """Returns a code for each row's label."""
        for position, survey in self._surveys.items():
            column = chunk[position]
            unparsed = column[np.isnan(self.cells.numbers(column))]
            odd = unparsed[[cell.lower() not in MISSING for cell in unparsed]] if len(unparsed) else unparsed
            number_like = sum(bool(NUMBER_LIKE.fullmatch(cell)) for cell in odd)
            survey.numbers += len(column) - len(unparsed) + number_like
            survey.words += len(odd) - number_like
            if len(odd) and not survey.oddity:
                survey.oddity = odd.index[0], odd.iloc[0]
            if len(survey.categories) <= MAX_CATEGORIES and position != self._label:
                survey.categories.update(map(key_of, column.unique()))
            if not self._is_numeric(position):
                self._check_column(position)
        labels = chunk[self._label]
        absent = MISSING if self._surveys[self._label].numbers > self._surveys[self._label].words else ("",)
        if (empty := labels.str.lower().isin(absent)).any():
            raise Refusal(
                f"{self.cells.place(labels.index[empty][0], self._label)}: the label is empty. "
                "Fill it in, or remove the row."
            )
        texts = self._label_texts(labels)
        for text in dict.fromkeys(texts):
            if len(self._classes) <= 10 * MAX_CATEGORIES:
                self._classes.setdefault(key_of(text), text)
        codes = {key: code for code, key in enumerate(self._classes)}
        numbers = self.cells.numbers(labels)
        return np.where(np.isnan(numbers), [codes.get(key_of(text), -1) for text in texts], numbers)

    def _label_texts(self, labels: pd.Series) -> list[str]:
        """1 and 1.0 are one class."""
        pairs = zip(labels, self.cells.numbers(labels), strict=True)
        return [text if math.isnan(number) else f"{number:.15g}" for text, number in pairs]

    def _is_numeric(self, position: int) -> bool:
        return position not in self._forced and self._surveys[position].numbers >= self._surveys[position].words

    def _check_column(self, position: int) -> None:
        survey = self._surveys[position]
        if position == self._label and self.config.task == "classification":
            return
        if self._is_numeric(position) and survey.oddity:
            raise _not_a_number(self.cells, position, *survey.oddity)
        if not self._is_numeric(position) and len(survey.categories) > MAX_CATEGORIES:
            raise Refusal(
                f"{self.cells.path}: column {self.cells.names[position]!r} has over {MAX_CATEGORIES:,} categories, "
                "which is the limit. If it is an identifier or free text, list it in data.ignore."
            )

    def _is_regression(self) -> bool:
        where = f"{self.cells.path}: the label column {self.cells.names[self._label]!r}"
        numeric, task = self._is_numeric(self._label), self.config.task
        if task == "regression" and not numeric:
            raise Refusal(f"{where} holds text, so it cannot be regressed on. Check data.label.")
        if task == "regression" or (task == "auto" and numeric and (self.labels % 1).any()):
            return True
        if task == "auto" and numeric and len(self._classes) > _MOST_NUMBERED_CLASSES:
            raise Refusal(f'{where} holds many whole numbers. Set data.task to "regression" or "classification".')
        check_class_count(len(self._classes))
        return False

    def _own(self, rows: np.ndarray) -> Iterator[pd.DataFrame]:
        start = 0
        for chunk in self.cells.chunks():
            low, high = np.searchsorted(rows, (start, start + len(chunk)))
            yield chunk.iloc[rows[low:high] - start]
            start += len(chunk)


def _position(cells: Cells, name: str, wanted_by: str) -> int:
    keys = [key_of(known) for known in cells.names]
    if key_of(name) not in keys:
        nearest = difflib.get_close_matches(name, cells.names, 1, 0)[0]
        raise Refusal(f"{cells.path} has no column {name!r}, which {wanted_by} names. Its nearest is {nearest!r}.")
    return keys.index(key_of(name))


def _not_a_number(cells: Cells, position: int, line: int, cell: str) -> Refusal:
    return Refusal(
        f"{cells.place(line, position)}: {cell!r} is not a plain number with the decimal mark {cells.decimal!r}. "
        "Correct it, set data.decimal, or list the column in data.categorical."
    )


def _plain_numbers(cells: Cells, chunk: pd.DataFrame, position: int) -> np.ndarray:
    numbers = cells.numbers(chunk[position])
    for line, cell in chunk[position][np.isnan(numbers)].items():
        if cell.lower() not in MISSING:
            raise _not_a_number(cells, position, line, cell)
    return numbers


def _encode(cells: Cells, chunk: pd.DataFrame, schema: Schema) -> np.ndarray:
    values = np.empty((len(chunk), len(schema.columns)), np.float32)
    positions = {key_of(name): position for position, name in enumerate(cells.names)}
    for index, column in enumerate(schema.columns):
        position = positions.get(key_of(column.name))
        position = _position(cells, column.name, "the training data") if position is None else position
        if column.categories is None:  # an empty cell counts as the mean
            values[:, index] = np.nan_to_num((_plain_numbers(cells, chunk, position) - column.mean) / column.scale)
        else:
            codes = {category: code for code, category in enumerate(column.categories)}
            values[:, index] = [codes.get(key_of(cell), -1) for cell in chunk[position]]
    return values


def _check_same_columns(first: Summary, other: Summary) -> None:
    ours, theirs = ({key_of(name) for name in (*part["columns"], part["label"])} for part in (first, other))
    if ours != theirs:
        name = min(ours ^ theirs)
        has, lacks = (first, other) if name in ours else (other, first)
        raise Refusal(
            f"{has['path']} has a column {name!r} that {lacks['path']} lacks. Give every site the same columns."
        )
    if key_of(first["label"]) != key_of(other["label"]):
        raise Refusal(
            f"The last column is {first['label']!r} in {first['path']} but {other['label']!r} in {other['path']}. "
            "Name the label's column in data.label."
        )


def _agree_column(name: str, found: list[set[str] | tuple[int, float, float]], parts: list[Summary]) -> Column:
    moments, categories = Moments(), set()
    for summary in found:
        if isinstance(summary, set):
            categories |= summary
        else:
            moments.absorb(Moments(*summary))
    worded = [part["path"] for part, summary in zip(parts, found, strict=True) if isinstance(summary, set)]
    if not worded:
        return Column(name=name, mean=moments.mean, scale=moments.scale)
    if moments.count:
        raise Refusal(
            f"Column {name!r} holds text in {worded[0]} but numbers at another site. "
            "Correct it, or list it in data.categorical."
        )
    if len(categories) > MAX_CATEGORIES:
        raise Refusal(
            f"Column {name!r} has over {MAX_CATEGORIES:,} categories in all, which is the limit. "
            "List it in data.ignore."
        )
    return Column(name=name, categories=sorted(categories))
