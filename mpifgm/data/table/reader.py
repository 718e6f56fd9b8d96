"""Reading one table: a first pass finds what its columns hold, and a second encodes a site's own rows.

Numbers are standardised, words are one-hot, and dates become cycles.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from mpifgm.compression.segments import checksum
from mpifgm.data import base, keys
from mpifgm.data.base import Column, Reader, Schema, Summary, class_indices, key_of
from mpifgm.data.config import DataConfig
from mpifgm.data.table.agreement import agreed_schema
from mpifgm.data.table.file import Chunk, TableFile, Untidy
from mpifgm.data.table.spread import are_wild
from mpifgm.data.table.survey import Kind, Labels, Survey, label_words
from mpifgm.data.table.values import DAY, MISSING, Words, category_key, day_orders
from mpifgm.errors import Refusal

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
        self._codes = {p: {word: n for n, word in enumerate(c.categories or ())} for p, c in self._columns.items()}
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


class Table(Reader):
    usual_validation = 0.12

    def __init__(self, path: Path, config: DataConfig) -> None:
        self.file, self.config = TableFile(path, config), config
        named = [place for place, name in enumerate(self.file.names) if name and place not in self.file.indices]
        self._label = self._find(config.label, "data.label") if config.label else max(named, default=0)
        ignored = {self._find(name, "data.ignore") for name in config.ignore}
        if self._label in ignored:
            raise Refusal(
                f"The label would be the column {self.file.names[self._label]!r} of {path}, which data.ignore lists. "
                "Set data.label to another column, or take it out of data.ignore."
            )
        self._inputs = [position for position in named if position not in (self._label, *ignored)]
        if not self._inputs:
            raise Refusal(f"{path} has only a label column. Separate its columns by commas, semicolons or tabs.")
        self._numeric = {self._find(name, "data.numeric") for name in config.numeric}
        self._kinds: dict[int, Kind] = {self._find(name, "data.categorical"): "word" for name in config.categorical}
        self._day_first = dict.fromkeys(self._inputs, bool(config.day_first))
        self._wild_rows: list[int] = []
        self._survey_until_settled()
        for survey in self._surveys.values():
            survey.check()
        self._unhashed = {position for position, survey in self._surveys.items() if survey.counts_rows}
        self._digest = checksum(self._keys, *self._keys_apart.values(), self.labels).hex()

    def lots(self) -> np.ndarray:
        apart = (cells for position, cells in self._keys_apart.items() if position not in self._unhashed)
        return keys.lots(sum(apart, self._keys))

    def follow(self, schema: Schema) -> bool:
        """A column of dates counts as the schema reads it, which may be as words."""
        dated = {key_of(column.name): column.day_first for column in schema.columns if column.time}
        names, unhashed = list(map(key_of, self.file.names)), set(map(key_of, schema.unhashed))
        times = [position for position, survey in self._surveys.items() if survey.kind == "time"]
        self._kinds |= {position: "word" for position in times if names[position] not in dated}
        self._day_first |= {p: dated.get(names[p], False) for p in times if not self._surveys[p].orders & {True, False}}
        before, self._unhashed = self._unhashed, {p for p, name in enumerate(names) if name in unhashed}
        if is_unsettled := self._is_unsettled() or not self._unhashed <= self._keys_apart.keys():
            self._survey_until_settled(self._unhashed)
        return is_unsettled or before != self._unhashed

    def digest(self) -> str:
        return self._digest

    def remarks(self) -> list[str]:
        remarks = base.doubts_of_classes(self._labels.summary()["classes"] or {})
        if wild := self._wild_rows:
            more = f", and so are {len(wild) - 1:,} more" if wild[1:] else ""
            first = self.file.place(min(wild))
            remarks.append(f"{first} is left out, as it is far beyond the rest, like a total{more}")
        return remarks

    def summarize(self, rows: np.ndarray) -> Summary:
        """Of the whole file, so that sites which share one agree at once."""
        names, least_rows = self.file.names, self.config.common
        columns = {names[position]: survey.summary(least_rows) for position, survey in self._surveys.items()}
        described = {"path": str(self.file.path), "header": self.file.has_header, "decimal": self.file.decimal}
        return described | {"columns": columns, "label": names[self._label]} | self._labels.summary()

    @staticmethod
    def agree(summaries: dict[int, Summary], config: DataConfig, is_new: bool = True) -> Schema:
        return agreed_schema(list(summaries.values()), config, is_new)

    def load(self, rows: np.ndarray, schema: Schema) -> TableRows:
        orders = {position: survey.orders for position, survey in self._surveys.items()}
        self._check_consent(schema)
        if self.is_private:
            orders = self._public_orders(schema)
        encoder, file = Encoder(self.file, schema, orders), self.file
        values = np.empty((len(rows), len(encoder.widths)), np.float32)
        y = np.empty(len(rows), np.int64 if schema.classes else np.float32)
        usable = np.ones(len(rows), bool)
        label, start = file.position(str(schema.label), "the training data"), 0
        for batch in self._own(rows):
            part = slice(start, start := start + len(batch.rows))
            is_wild = encoder.encode(batch, values[part])
            if schema.classes:
                words = label_words(batch, label)
                y[part] = words.mapped(class_indices(words.distinct, schema, file.path))
            else:
                targets = file.plain_numbers(batch, label)
                y[part] = (targets - schema.target_mean) / schema.target_scale
                if schema.target_bounds:
                    is_wild |= are_wild(targets, schema.target_mean, schema.target_bounds)
            usable[part] = ~is_wild
            self._wild_rows += batch.rows[is_wild].tolist()
        if start != len(rows):
            raise Refusal(f"{file.path} changed while it was being read. Start again when it is complete.")
        return TableRows(values, y, encoder.widths, usable)

    def _check_consent(self, schema: Schema) -> None:
        """The schema comes from the coordinator, so it may name a column that this site has kept back."""
        wanted = {column.name: self._inputs for column in schema.columns} | {str(schema.label): [self._label]}
        for name, offered in wanted.items():
            if self.file.position(name, "the training data") not in offered:
                raise Refusal(
                    f"The run would use the column {name!r} of {self.file.path} otherwise than this site's data.label "
                    "and data.ignore say. Set those as the other sites do."
                )

    def _public_orders(self, schema: Schema) -> dict[int, set[bool | None]]:
        """A private file is read as the config or the public sample says, or else not at all."""
        file, config, orders = self.file, self.config, {}
        if not config.decimal and file.decimal != schema.decimal and file.is_text:
            raise Refusal(f"{file.path} may have another decimal mark than the public sample. Set data.decimal.")
        for column in (column for column in schema.columns if column.time):
            position = file.position(column.name, "the training data")
            day_first = column.day_first if config.day_first is None else config.day_first
            if (not day_first) in self._surveys[position].orders:
                raise Refusal(
                    f"{file.path}: column {column.name!r} has a date with the day {'last' if day_first else 'first'}, "
                    "unlike the run's. Correct it, or set data.day_first."
                )
            orders[position] = {day_first}
        return orders  # type: ignore[return-value]

    def _find(self, name: str | int, key: str) -> int:
        if isinstance(name, str):
            return self.file.position(name, key)
        if name > len(self.file.names):
            raise Refusal(f"{key} = {name}, but {self.file.path} has {len(self.file.names)} columns. Count from 1.")
        return name - 1

    def _survey_until_settled(self, apart: Collection[int] = ()) -> None:
        """A column's first cells may mislead about its kind, or about whether the day comes first."""
        _again_if_tidied(lambda: self._survey(apart))
        surveys = self._surveys | {self._label: self._labels.survey}
        self._kinds |= {p: s.verdict() for p, s in surveys.items() if s.kind not in (None, s.verdict())}
        self._day_first |= {p: True in s.orders for p, s in self._surveys.items() if s.orders & {True, False}}
        if self._is_unsettled():
            self._survey_until_settled(apart)

    def _is_unsettled(self) -> bool:
        if self._kinds.get(self._label, self._labels.survey.kind) != self._labels.survey.kind:
            return True
        return any(
            self._kinds.get(p, survey.kind) != survey.kind or survey.guesses - {self._day_first[p]}
            for p, survey in self._surveys.items()
        )

    def _survey(self, apart: Collection[int]) -> None:
        """The keys of the columns that a run may leave out of a row's key are kept apart."""
        file, kinds = self.file, self._kinds
        self._surveys = {position: Survey(file, position, kinds.get(position)) for position in self._inputs}
        self._labels = Labels(file, self._label, kinds.get(self._label), self.config)
        for position, survey in self._surveys.items():
            survey.day_first = self._day_first[position]
            survey.counts_rows = False if position in self._numeric else None
        # Each column has a factor from its name, so that the order of the columns does not matter.
        factors = keys.of_texts(key_of(name) if file.has_header else name for name in file.names) | np.uint64(1)
        common, kept = list[np.ndarray](), dict[int, list[np.ndarray]]()
        for batch in file.batches():
            kept.setdefault(self._label, []).append(self._labels.add(batch) * factors[self._label])
            common.append(np.zeros(len(batch.rows), np.uint64))
            for position, survey in self._surveys.items():
                cells = survey.keys(batch, survey.add(batch)) * factors[position]
                if survey.kind == "time" or survey.counts_rows or survey.is_named_like_an_id or position in apart:
                    kept.setdefault(position, [np.zeros_like(part) for part in common[:-1]]).append(cells)
                else:
                    common[-1] += cells
        if not common:
            raise Refusal(f"{file.path} has a header but no rows. Check data.path.")
        self._keys, self.labels = np.concatenate(common), self._labels.values()
        self._keys_apart = {position: np.concatenate(parts) for position, parts in kept.items()}

    def _own(self, rows: np.ndarray) -> Iterator[Chunk]:
        start = 0
        for batch in self.file.batches([position for position, survey in self._surveys.items() if survey.is_plain]):
            low, high = np.searchsorted(rows, (start, start + len(batch.rows)))
            if high > low:
                yield batch.take(rows[low:high] - start)
            start += len(batch.rows)


class Unlabelled:
    """A table to predict: one example for each of its rows, whatever they hold."""

    def __init__(self, path: Path, config: DataConfig, schema: Schema, id_column: str | None) -> None:
        config = config.model_copy(update={"header": schema.header, "label": schema.label})
        self.file = file = TableFile(path, config, every_row=True, decimal=schema.decimal)
        inputs = [*(column.name for column in schema.columns), *schema.dropped]
        if not schema.header and len(file.names) == len(inputs):  # the label's column is absent
            file.rename(sorted(inputs, key=lambda name: (len(name), name)))
        self._carried = None if id_column is None else file.position(id_column, "--id")
        _again_if_tidied(lambda: self._read(schema))

    def _read(self, schema: Schema) -> None:
        dated = [self.file.position(column.name, "the training data") for column in schema.columns if column.time]
        orders: dict[int, set[bool | None]] = {position: set() for position in dated}
        for batch in self.file.batches() if dated else ():
            for position in dated:
                orders[position] |= day_orders(batch.columns[position])
        encoder = Encoder(self.file, schema, orders)
        parts, self.ids = [np.empty((0, len(encoder.widths)), np.float32)], []
        for batch in self.file.batches():
            parts.append(np.empty((len(batch.rows), len(encoder.widths)), np.float32))
            encoder.encode(batch, parts[-1])
            if self._carried is not None:
                words = Words.of(batch.columns[self._carried])
                self.ids += [words.distinct[code] for code in words.codes]
        values = np.concatenate(parts)
        self.examples = TableRows(values, np.zeros(len(values)), encoder.widths, np.ones(len(values), bool))
        self.doubts = encoder.doubts()


def _again_if_tidied(read: Callable[[], None]) -> None:
    try:
        read()
    except Untidy:
        read()
