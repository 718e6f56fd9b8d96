"""A table's label column: classes as they were written, or a quantity."""

from collections import Counter
from typing import Any

import numpy as np

from mpifgm.data.base import MAX_CLASSES, check_class_count, key_of
from mpifgm.data.config import DataConfig
from mpifgm.data.table.file import Chunk, TableFile
from mpifgm.data.table.survey import Kind, Survey
from mpifgm.data.table.values import MISSING, Words, without_zero_decimals
from mpifgm.errors import Refusal


def label_words(batch: Chunk, position: int) -> Words:
    """1 and 1.0 are one class."""
    words = Words.of(batch.columns[position])
    return words._replace(distinct=list(map(without_zero_decimals, words.distinct)))


class Labels:
    def __init__(self, file: TableFile, position: int, kind: Kind | None, config: DataConfig) -> None:
        self._file, self._position, self._config = file, position, config
        self.survey = Survey(file, position, "word" if config.task == "classification" else kind, reads_dates=False)
        self._spellings: dict[str, tuple[int, str]] = {}
        self._counts: Counter[str] = Counter()
        self._parts: list[np.ndarray] = []
        self._has_fractions = False

    def add(self, batch: Chunk) -> np.ndarray:
        """Returns a hash of each label."""
        parsed = None if self._config.task == "classification" else self.survey.add(batch)
        self._has_fractions |= parsed is not None and bool(np.nan_to_num(parsed.values % 1).any())
        if parsed is not None:
            empty = np.setdiff1d(np.flatnonzero(np.isnan(parsed.values)), parsed.odd)
        if parsed is None or not (self._has_fractions or self._config.task == "regression"):
            words = label_words(batch, self._position)
            codes = words.mapped(self._codes(words))
        if parsed is None:
            cells = [cell for cell in words.distinct if cell.lower() not in MISSING]
            absent = MISSING if cells and all(cell.lstrip("-").isdecimal() for cell in cells) else ("",)
            empty = np.flatnonzero(words.mapped([cell.lower() in absent for cell in words.distinct]))
        if len(empty):
            place = self._file.place(batch.rows[empty[0]], self._position)
            raise Refusal(f"{place}: the label is empty. Fill it in, or remove the row.")
        self._parts.append((codes if parsed is None else parsed.values).astype(np.float32))
        return self.survey.keys(batch, parsed)

    def values(self) -> np.ndarray:
        """Equal for the rows of one class."""
        parts, self._parts = self._parts, []
        return np.concatenate(parts)

    def summary(self) -> dict[str, Any]:
        if self._is_regression():
            return {"classes": None, "target": self._target()}
        # The mean of numbered classes is not told, as it would show the rare ones.
        return {"classes": {text: self._counts[key] for key, (_, text) in self._spellings.items()}, "target": None}

    def _target(self) -> dict[str, Any]:
        return {key: value for key, value in self.survey.summary(1).items() if key in ("moments", "bounds")}

    def _codes(self, words: Words) -> list[int]:
        codes = []
        for text, count in zip(words.distinct, words.counts().tolist(), strict=True):
            if (key := key_of(text)) in self._spellings or len(self._spellings) <= MAX_CLASSES:
                self._spellings.setdefault(key, (len(self._spellings), text))
                self._counts[key] += count
            codes.append(self._spellings.get(key, (-1,))[0])
        return codes

    def _is_regression(self) -> bool:
        where = f"{self._file.path}: the label column {self._file.names[self._position]!r}"
        numeric, task = self.survey.kind == "number", self._config.task
        if numeric:
            self.survey.check()
        if task == "regression" and not numeric:
            raise Refusal(f"{where} holds text, so it cannot be regressed on. Check data.label.")
        if task == "regression" or (numeric and self._has_fractions):
            return True
        check_class_count(len(self._spellings))
        return False
