"""Reading one table: which column is the label, what kind each is, and a site's own rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from mpifgm.data.base import (
    Reader,
    Schema,
    Summary,
    check_class_count,
    class_indices,
    key_of,
)
from mpifgm.data.config import DataConfig
from mpifgm.data.table.agreement import MAX_CATEGORIES, Moments, agreed_schema
from mpifgm.data.table.cells import MISSING, NUMBER_LIKE, Cells
from mpifgm.data.table.encoding import TableRows, encode, not_a_number, plain_numbers, position_of
from mpifgm.errors import Refusal

_MOST_NUMBERED_CLASSES = 100  # more whole-number labels than this could as well be a quantity


@dataclass
class _Survey:
    """What one column of the whole file holds."""

    numbers: int = 0
    words: int = 0
    oddity: tuple[int, str] | None = None  # the first cell that is neither empty nor a plain number
    categories: set[str] = field(default_factory=set)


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
            [np.empty((0, len(schema.columns))), *(encode(cells, c, schema) for c in cells.chunks())]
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
            "path": str(self.cells.path),
            "header": self.cells.has_header,
            "columns": columns,
            "label": self.cells.names[self._label],
            "classes": None if regression else list(self._classes.values()),
            "target": tuple(vars(moments[self._label]).values()) if self._label in moments else None,
        }

    @staticmethod
    def agree(summaries: dict[int, Summary], config: DataConfig) -> Schema:
        return agreed_schema(list(summaries.values()))

    def load(self, rows: np.ndarray, schema: Schema) -> TableRows:
        values = np.empty((len(rows), len(schema.columns)), np.float32)
        y = np.empty(len(rows), np.int64 if schema.classes else np.float32)
        label, start = position_of(self.cells, str(schema.label), "the training data"), 0
        for chunk in self._own(rows):
            part = slice(start, start := start + len(chunk))
            values[part] = encode(self.cells, chunk, schema)
            if schema.classes:
                y[part] = class_indices(self._label_texts(chunk[label]), schema, self.cells.path)
            else:
                y[part] = (plain_numbers(self.cells, chunk, label) - schema.target_mean) / schema.target_scale
        return TableRows(values, y, schema)

    def _named(self) -> list[int]:
        return [position for position, name in enumerate(self.cells.names) if name]

    def _find(self, name: str | int, key: str) -> int:
        if isinstance(name, str):
            return position_of(self.cells, name, key)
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
            raise not_a_number(self.cells, position, *survey.oddity)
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
