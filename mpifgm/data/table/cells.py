"""A CSV, TSV or Parquet file as chunks of text cells: its delimiter, header and decimal mark."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from pyarrow import ArrowException, parquet

from mpifgm.data.base import key_of
from mpifgm.data.config import DataConfig
from mpifgm.errors import Refusal

MAX_COLUMNS = 10_000
MISSING = ("", "na", "n/a", "nan", "null", "none", "?", "-", "#n/a")
# Wider than what is parsed, so that "12%" or "1 000" is reported instead of being taken for a category.
NUMBER_LIKE = re.compile(r"[(+\-−]?[$€£]? ?[+\-−]?[.,]?\d[\d.,'’ \u00a0\u202f]*([eE][+\-]?\d+)? ?[%$€£]?\)?-?")
_THOUSANDS = re.compile(r"[+\-]?[1-9]\d{0,2}[.,]\d{3}")
_SAMPLE_ROWS = 500
_CHUNK_CELLS = 100_000

Row = tuple[int, list[str]]  # with its line


class Cells:
    def __init__(self, path: Path, config: DataConfig) -> None:
        self.path, self._config = path, config
        self.is_parquet = path.suffix.lower() in (".parquet", ".pq")
        self.decimal, self.has_header, self._delimiter, self._first_line = ".", True, ",", 0
        self.names = self._parquet_names() if self.is_parquet else self._text_names()
        if len(self.names) > MAX_COLUMNS:
            raise Refusal(
                f'{path} has {len(self.names):,} columns; the limit is {MAX_COLUMNS:,}. Use data.name = "hdf5".'
            )
        for name, count in Counter(key_of(name) for name in self.names if name).items():
            if count > 1:
                raise Refusal(f"{path} has {count} columns named {name!r}. Rename all but one.")

    def chunks(self) -> Iterator[pd.DataFrame]:
        """Stripped cells, with columns by position and indexed by line."""
        size = max(1, _CHUNK_CELLS // len(self.names))
        if self.is_parquet:
            start = 1
            for batch in parquet.ParquetFile(self.path).iter_batches(size):
                columns = [
                    ["" if v is None else str(v).strip() for v in column.to_pylist()] for column in batch.columns
                ]
                yield pd.DataFrame(dict(enumerate(columns)), range(start, start + len(batch)), dtype=object)
                start += len(batch)
            return
        rows = (self._fitted(row) for row in self._rows(self._delimiter) if row[0] >= self._first_line)
        while chunk := list(itertools.islice(rows, size)):
            yield pd.DataFrame([cells for _, cells in chunk], [line for line, _ in chunk], dtype=object)

    def numbers(self, column: pd.Series) -> np.ndarray:
        """NaN wherever a cell is not a finite number."""
        grouping = "," if self.decimal == "." else "."
        if self._config.decimal:  # only then is it certain what the other mark means
            grouped = column.str.fullmatch(rf"[+\-]?\d{{1,3}}(\{grouping}\d{{3}})+(\{self.decimal}\d*)?")
            column = column.mask(grouped, column.str.replace(grouping, "", regex=False))
        if self.decimal == ",":
            column = column.str.translate(str.maketrans(",.", ".,"))
        values = pd.to_numeric(column, errors="coerce").to_numpy(np.float64, copy=True)
        values[~np.isfinite(values)] = np.nan
        return values

    def place(self, line: int, position: int) -> str:
        return f"{self.path}, {'row' if self.is_parquet else 'line'} {line}, column {self.names[position]!r}"

    def _parquet_names(self) -> list[str]:
        try:
            names = parquet.read_schema(self.path).names
        except (OSError, ArrowException) as error:
            raise Refusal(f"{self.path} is not a readable Parquet file ({error}). Write it again.") from error
        return ["" if name.startswith("__index_level_") else name.strip() for name in names]

    def _text_names(self) -> list[str]:
        """An unnamed column, such as a saved index or the one after a trailing delimiter, is named ""."""
        samples = {mark: list(itertools.islice(self._rows(mark, strict=False), _SAMPLE_ROWS)) for mark in "\t;,|"}
        if not samples[","]:
            raise Refusal(f"{self.path} has no rows. Check data.path.")
        usual = {mark: _usual_width(rows) for mark, rows in samples.items()}
        self._delimiter = max(usual, key=lambda mark: (usual[mark][0] > 1, usual[mark][1]))
        width = usual[self._delimiter][0]
        rows = list(itertools.dropwhile(lambda row: _is_title(row[1], width), samples[self._delimiter]))
        if not rows:
            raise Refusal(f"{self.path} has no table. Separate its columns by commas, semicolons or tabs.")
        first = (rows[0][1] + [""] * width)[: max(width, len(rows[0][1]))]
        self.has_header = self._is_header(first, rows[1:]) if self._config.header is None else self._config.header
        self._first_line = rows[0][0] + self.has_header
        self.decimal = self._config.decimal or self._decimal_mark(rows[self.has_header :])
        used = {position for _, cells in rows for position, cell in enumerate(cells) if cell}
        if not self.has_header:
            return [f"column {position + 1}" for position in range(min(width, max(used) + 1))]
        if unnamed := [position for position, name in enumerate(first) if position and not name and position in used]:
            raise Refusal(f"{self.path}, line {rows[0][0]}: column {unnamed[0] + 1} has values but no name. Name it.")
        return [" ".join(name.split()) for name in first]

    def _rows(self, delimiter: str, strict: bool = True) -> Iterator[Row]:
        line = 1
        try:
            with self.path.open(encoding="utf-8-sig", newline="") as file:
                reader = csv.reader(
                    (text.rstrip(" \r\n") + "\n" for text in file), delimiter=delimiter, skipinitialspace=True
                )
                for cells in reader:
                    if any(cells := [cell.strip() for cell in cells]):
                        if strict and any(cell.count("\n") > 2 and delimiter in cell for cell in cells):
                            raise csv.Error("a quotation mark opens here and swallows the rows below")
                        yield line, cells
                    line = reader.line_num + 1
        except UnicodeError as error:
            raise Refusal(f"{self.path} is not UTF-8 text. Save it as CSV in UTF-8, or as Parquet.") from error
        except (csv.Error, OSError) as error:
            raise Refusal(f"{self.path}, line {line}: {error}. Correct the file.") from error

    def _fitted(self, row: Row) -> Row:
        line, cells = row
        width = len(self.names)
        named = max(position for position, name in enumerate(self.names, 1) if name)
        if len(cells) < named or any(cells[width:]):
            raise Refusal(
                f"{self.path}, line {line}: {len(cells)} cells, where the table has {named}. Correct or remove it."
            )
        return line, (cells + [""] * (width - named))[:width]

    def _is_header(self, first: list[str], rest: list[Row]) -> bool:
        label = self._config.label
        if isinstance(label, str) and key_of(label) in map(key_of, first):
            return True
        if len(first) > 3 and first[:-1] == [str(number) for number in range(len(first) - 1)]:
            return True  # pandas' default names
        columns = list(zip(*(cells for _, cells in rest if len(cells) >= len(first)), strict=False))
        below = list(zip(first, columns, strict=False))
        tops = [
            top for top, cells in below if 2 * sum(map(_is_number, cells)) > len(cells) and top.lower() not in MISSING
        ]
        if not all(map(_is_number, tops)):
            return True
        unseen = [top for top, cells in below if top and key_of(top) not in map(key_of, cells)]
        if not tops:
            return len(unseen) == sum(map(bool, first)) if below else not any(map(_is_number, first))
        # Above numbers stand numbers, such as years. A word that a column of few kinds never repeats may be a name.
        for top, cells in below:
            if (
                top in unseen
                and not _is_number(top)
                and top.lower() not in MISSING
                and 10 * len(set(cells)) < len(cells)
            ):
                raise Refusal(f"{self.path}: the first row, with {top!r}, could be names or values. Set data.header.")
        return False

    def _decimal_mark(self, rows: list[Row]) -> str:
        marked = [(line, cell) for line, cells in rows for cell in cells if _is_number(cell) and {",", "."} & set(cell)]
        certain = Counter(max(",.", key=cell.rfind) for _, cell in marked if not _THOUSANDS.fullmatch(cell))
        if certain:
            return certain.most_common(1)[0][0]
        for line, cell in marked:
            if "," in cell or self._delimiter == ";":
                raise Refusal(
                    f"{self.path}, line {line}: {cell!r} could be a decimal or a number of thousands. "
                    'Set data.decimal to "." or ",".'
                )
        return "."


def _is_number(cell: str) -> bool:
    return bool(NUMBER_LIKE.fullmatch(cell))


def _usual_width(rows: list[Row]) -> tuple[int, float]:
    """The commonest number of cells in a row, and the share of rows that have it."""
    width, count = max(Counter(len(cells) for _, cells in rows).items(), key=lambda pair: pair[::-1], default=(1, 0))
    return width, count / max(1, len(rows))


def _is_title(cells: list[str], width: int) -> bool:
    filled = [cell for cell in cells if cell]
    sparse = width > 1 and (len(filled) == 1 or 2 * len(filled) < width or 2 * len(cells) == width)
    return sparse and not _is_number(filled[0]) and not (len(cells) == width and any(map(_is_number, filled)))
