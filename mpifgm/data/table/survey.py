"""What each column of a table holds, from one pass over it. The label's holds classes as written, or a quantity."""

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from mpifgm.data.base import MAX_CLASSES, check_class_count, key_of
from mpifgm.data.config import DataConfig
from mpifgm.data.keys import mixed
from mpifgm.data.table import values
from mpifgm.data.table.agreement import MAX_CATEGORIES
from mpifgm.data.table.file import Chunk, TableFile
from mpifgm.data.table.spread import Spread
from mpifgm.data.table.values import DAY, MAY_BE_A_DATE, MISSING, NAMED_LIKE_AN_ID, Parsed, Words
from mpifgm.errors import Refusal

Kind = Literal["number", "word", "time"]

_FIRST_CELLS = 200
_MOST_TRACKED = 50_000  # distinct words; later ones are rare
_LEAST_COVER = 0.2  # of the rows, which a column's common words must fill, or else it is an identifier


class Survey:
    """Its `kind` is a guess from the first cells. If `verdict` differs, the column must be surveyed again as that."""

    def __init__(self, file: TableFile, position: int, kind: Kind | None, reads_dates: bool = True) -> None:
        self._file, self._position, self.kind, self._reads_dates = file, position, kind, reads_dates
        self._is_settled = kind is not None
        self._found: Counter[Kind] = Counter()
        self._oddity: tuple[int, str] | None = None
        self._words: Counter[str] = Counter()
        self._spreads = {order: Spread() for order in (False, True)}  # by whether a date's day comes first
        self.orders: set[bool | None] = set()
        self.day_first, self.guesses = False, set[bool]()  # The first is assumed where no date shows the order.
        self.is_plain = True
        self._rows = 0
        self._has_days = self._has_clock = False
        self.counts_rows: bool | None = None  # It goes by the first rows.
        self.is_named_like_an_id = bool(NAMED_LIKE_AN_ID.search(file.names[position]))

    def add(self, batch: Chunk) -> Parsed | None:
        column = batch.columns[self._position]
        self._rows += len(column)
        self.kind = self.kind or self._guess(column)
        self.is_plain &= self.kind == "number"
        if self.kind == "word":
            self._count(Words.of(column) if len(self._words) < _MOST_TRACKED or not self._is_identifier() else None)
        elif self.kind == "time":
            return self._add_times(batch, column)
        elif self.kind == "number":
            self._note(batch, parsed := self._file.numbers(batch, self._position), False)
            self.is_plain &= parsed.is_plain
            if self.counts_rows is None:
                self.counts_rows = values.counts_rows(parsed.values, self.is_named_like_an_id)
            return parsed
        elif column.null_count < len(column):
            self._count(Words.of(column))  # all empty so far, which is a category if the column turns out to be words
        return None

    def keys(self, batch: Chunk, parsed: Parsed | None) -> np.ndarray:
        """A hash of each cell, however it is written. An empty cell's is 0."""
        if parsed is None:
            return values.word_keys(batch.columns[self._position])
        exact = parsed.values if self.kind == "time" else parsed.values.astype(np.float32)
        bits = (exact + exact.dtype.type(0)).view(f"u{exact.itemsize}").astype(np.uint64) + np.uint64(1)
        return np.where(np.isnan(exact), np.uint64(0), mixed(bits) if self.kind == "time" else bits)

    def verdict(self) -> Kind:
        if self._is_settled or not self._found:
            return self.kind or "number"
        return max(("number", "time", "word"), key=self._found.__getitem__)

    def check(self) -> None:
        file, name = self._file, self._file.names[self._position]
        if self._oddity:
            raise (file.not_a_date if self.kind == "time" else file.not_a_number)(self._position, *self._oddity)
        if {True, False} <= self.orders:
            raise Refusal(f"{file.path}: column {name!r} has dates with the day first and last. Write all one way.")

    def summary(self, least_rows: int) -> dict[str, Any]:
        """It names no word that fewer than `least_rows` rows have."""
        if self.kind == "word":
            common = {word: count for word, count in self._words.most_common(MAX_CATEGORIES) if count >= least_rows}
            filled = {word: count for word, count in common.items() if word not in MISSING}
            present = self._rows - sum(self._words[word] for word in MISSING)
            common = common if least_rows == 1 or sum(filled.values()) >= _LEAST_COVER * present else {}
            first = [word for word in itertools.islice(self._words, _FIRST_CELLS) if word not in MISSING]
            dated = sum(bool(MAY_BE_A_DATE.fullmatch(word)) for word in first)
            doubt = not (common or self._is_settled) and 2 * dated > len(first)
            return {"kind": "word", "counts": common, "rest": self._rows - sum(common.values()), "may_be_dates": doubt}
        if self.kind == "time":  # A trend is not carried on beyond the dates that were seen.
            by_order = [spread.summary(least_rows, margin=1.0) for spread in self._spreads.values()]
            shown = {"days": self._has_days, "clock": self._has_clock, "orders": tuple(self.orders)}
            return {"kind": "time", "by_order": by_order} | shown
        return {"kind": "number", "identifies": bool(self.counts_rows)} | self._spreads[False].summary(least_rows)

    def _guess(self, column: pa.Array) -> Kind | None:
        if self._reads_dates and (pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)):
            return "time"
        for part in (column.slice(0, _FIRST_CELLS), column):
            if kinds := Counter(map(self._kind_of, (cell for cell in Words.of(part).distinct if _is_filled(cell)))):
                return kinds.most_common(1)[0][0]
        return None

    def _kind_of(self, cell: str) -> Kind:
        if values.looks_like_a_date(cell) and self._reads_dates:
            return "time"
        return "number" if values.looks_like_a_number(cell) else "word"

    def _tally(self, cells: Iterable[tuple[str, int]]) -> None:
        for cell, count in cells:
            if _is_filled(cell):
                self._found[self._kind_of(cell)] += count

    def _count(self, words: Words | None) -> None:
        if not words:
            return
        cells = list(zip(words.distinct, words.counts().tolist(), strict=True))
        if not self._is_settled:
            self._tally(cells)
        for cell, count in cells:
            if (key := values.category_key(cell)) in self._words or len(self._words) < _MOST_TRACKED:
                self._words[key] += count

    def _is_identifier(self) -> bool:
        return 2 * len(self._words) > self._words.total()

    def _note(self, batch: Chunk, parsed: Parsed, order: bool) -> None:
        assert self.kind
        self._found[self.kind] += self._spreads[order].add(parsed.values)
        if len(parsed.odd):
            self._oddity = self._oddity or self._file.first_odd(batch, self._position, parsed)
            odd = Words.of(batch.columns[self._position].take(parsed.odd))
            self._tally(zip(odd.distinct, odd.counts().tolist(), strict=True))

    def _add_times(self, batch: Chunk, column: pa.Array) -> Parsed:
        self.orders |= (orders := values.day_orders(column))
        day_first = True in orders or (False not in orders and self.day_first)
        self._note(batch, parsed := values.moments_in_time(column, day_first), day_first)
        undecided = None in orders and not {True, False} & orders
        otherwise = values.moments_in_time(column, not day_first) if undecided else parsed
        self._spreads[not day_first].add(otherwise.values)
        self.guesses |= {day_first} if undecided else set()
        known = parsed.values[~np.isnan(parsed.values)]
        self._has_days |= bool(((known < 0) | (known >= DAY)).any())
        self._has_clock |= bool((known % DAY).any())
        return parsed


def _is_filled(cell: str) -> bool:
    return cell.lower() not in MISSING


def label_words(batch: Chunk, position: int) -> Words:
    """1 and 1.0 are one class."""
    words = Words.of(batch.columns[position])
    return words._replace(distinct=list(map(values.without_zero_decimals, words.distinct)))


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
            target = self.survey.summary(1)
            return {"classes": None, "target": {"moments": target["moments"], "bounds": target["bounds"]}}
        # The mean of numbered classes is not told, as it would show the rare ones.
        return {"classes": {text: self._counts[key] for key, (_, text) in self._spellings.items()}, "target": None}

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
