"""A CSV, TSV or Parquet file as batches of columns, read by pyarrow.

A text table's first rows show its *dialect*: the delimiter, the header and the decimal mark.
"""

import contextlib
import csv
import difflib
import itertools
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute, parquet
from pyarrow import csv as arrow_csv

from mpifgm.data.base import key_of
from mpifgm.data.config import DataConfig
from mpifgm.data.loading import report_reading
from mpifgm.data.table import values
from mpifgm.data.table.values import MISSING, Parsed, Words
from mpifgm.errors import Refusal

LONGEST_ROW = 1 << 20  # bytes
_THOUSANDS = re.compile(r"[+\-]?[1-9]\d{0,2}[.,]\d{3}")
_ONE_MARK = re.compile(r"[^,.]*((,\d{3})*\.|(\.\d{3})*,)[^,.]*")
_SAMPLE_ROWS, _SAMPLE_CELLS, _LEAST_ROWS = 500, 30_000, 5
MAX_COLUMNS = 10_000
LARGEST_NUMBER = 1e38  # of a float32
_BATCH_CELLS = 2_000_000
_LEAST_BATCH_ROWS = 2_000  # of a wide table, so that the calls for each column are worth making


class Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]


class Dialect:
    """With `every_row`, a row is kept however little it holds. `usual_decimal` settles a doubt about the mark."""

    def __init__(self, path: Path, config: DataConfig, every_row: bool, usual_decimal: str | None) -> None:
        self.path, self._config = path, config
        samples = {mark: self._sample(mark) for mark in "\t;,|"}
        if not any(samples.values()):
            next(self.rows(","), None)
            raise Refusal(f"{path} has no rows. Check data.path.")
        usual = {mark: _usual_width(rows) for mark, rows in samples.items()}
        self.delimiter = max(usual, key=lambda mark: (usual[mark][0] > 1, usual[mark][1]))
        width, rows = usual[self.delimiter][0], samples[self.delimiter]
        is_bare = every_row and config.header is False
        rows = rows if is_bare else list(itertools.dropwhile(lambda row: _is_title(row.cells, width), rows))
        if not rows:
            raise Refusal(f"{path} has no table. Separate its columns by commas, semicolons or tabs.")
        first = (rows[0].cells + [""] * width)[: max(width, len(rows[0].cells))]
        self.has_header = self._is_header(first, rows[1:]) if config.header is None else config.header
        self.lines_above = 0 if is_bare else rows[0].last_line if self.has_header else rows[0].line - 1
        body = rows[self.has_header :]
        self.width = _usual_width(body)[0] if body else len(first)
        self.decimal = config.decimal or self._decimal_mark(body, usual_decimal)
        # One cell that can only be in thousands shows how the file writes them.
        cells = (cell for row in body for cell in row.cells)
        self.is_grouped = bool(config.decimal) or any(values.shows_grouping(cell, self.decimal) for cell in cells)
        used = {position for row in rows for position, cell in enumerate(row.cells) if cell}
        if not self.has_header:
            self.names = [f"column {number + 1}" for number in range(width if is_bare else min(width, max(used) + 1))]
            return
        if unnamed := [position for position, name in enumerate(first) if position and not name and position in used]:
            raise Refusal(f"{path}, line {rows[0].line}: column {unnamed[0] + 1} has values but no name. Name it.")
        # An unnamed column, such as a saved index or the one after a trailing delimiter, is named "".
        self.names = [" ".join(name.split()) for name in first]

    def rows(self, delimiter: str, strict: bool = False) -> Iterator[Row]:
        """Slow, but it knows each row's lines. With `strict`, a quotation mark that swallows rows is refused."""
        encoding, line = self._config.encoding, 1
        try:
            with self.path.open(encoding="utf-8-sig" if encoding == "utf-8" else encoding, newline="") as file:
                lines = (text.rstrip(" \r\n") + "\n" for text in iter(lambda: file.readline(LONGEST_ROW), ""))
                reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
                while True:
                    try:
                        cells = next(reader)
                    except StopIteration:
                        return
                    except csv.Error as error:
                        if reader.line_num > line:
                            fault = "a quotation mark opens here and swallows the rows below"
                            raise Refusal(f"{self.path}, line {line}: {fault}. Close or remove it.") from error
                        if not strict:
                            raise Refusal(f"{self.path}, line {line}: {error}. Shorten that cell.") from error
                    else:
                        yield Row(line, reader.line_num, [cell.strip() for cell in cells])
                    line = reader.line_num + 1
        except UnicodeError as error:
            raise self.not_text() from error
        except OSError as error:
            raise Refusal(f"Cannot read {self.path} ({error.strerror}). Check the path.") from error

    def not_text(self) -> Refusal:
        return Refusal(
            f"{self.path} is not {self._config.encoding.upper()} text. Save it as CSV in UTF-8, or name its encoding "
            'in data.encoding, such as "cp1252" or "utf-16".'
        )

    def _sample(self, delimiter: str) -> list[Row]:
        rows, cells = [], 0
        try:
            for row in self.rows(delimiter):
                rows += [row] * any(row.cells)
                cells += len(row.cells)
                if len(rows) >= _SAMPLE_ROWS or (cells > _SAMPLE_CELLS and len(rows) >= _LEAST_ROWS):
                    break
        except Refusal as refusal:  # by the wrong delimiter, a wide row is one long cell
            if not isinstance(refusal.__cause__, csv.Error):
                raise
        return rows

    def _is_header(self, first: list[str], rest: list[Row]) -> bool:
        label = self._config.label
        if isinstance(label, str) and key_of(label) in map(key_of, first):
            return True
        if len(numbered := first[not first[0] : -1]) > 2 and numbered == list(map(str, range(len(numbered)))):
            return True  # pandas' default names
        columns = list(zip(*(row.cells for row in rest if len(row.cells) >= len(first)), strict=False))
        below = list(zip(first, columns, strict=False))
        above_values = [top for top, cells in below if 2 * sum(map(_is_value, cells)) > len(cells)]
        tops = [top for top in above_values if top.lower() not in MISSING]
        if not all(map(_is_value, tops)):
            return True
        unseen = [top for top, cells in below if top and key_of(top) not in map(key_of, cells)]
        if not tops:
            return len(unseen) == sum(map(bool, first)) if below else not any(map(_is_value, first))
        # Above numbers stand numbers, such as years. A word that a column of few kinds never repeats may be a name.
        for top, cells in below:
            is_word = not _is_value(top) and top.lower() not in MISSING
            if is_word and top in unseen and 10 * len(set(cells)) < len(cells):
                raise Refusal(f"{self.path}: the first row, with {top!r}, could be names or values. Set data.header.")
        return False

    def _decimal_mark(self, rows: list[Row], usual: str | None) -> str:
        cells = [(row.line, cell) for row in rows for cell in row.cells]
        marked = [(line, c) for line, c in cells if _ONE_MARK.fullmatch(c) and values.looks_like_a_number(c)]
        certain = Counter(max(",.", key=cell.rfind) for _, cell in marked if not _THOUSANDS.fullmatch(cell))
        certain.update(mark for mark in ",." for _, cell in cells if values.shows_grouping(cell, mark))
        if certain:
            return certain.most_common(1)[0][0]
        for line, cell in marked:
            if ("," in cell or self.delimiter == ";") and (usual or "?") not in cell:
                raise Refusal(
                    f"{self.path}, line {line}: {cell!r} could be a decimal or a number of thousands. "
                    'Set data.decimal to "." or ",".'
                )
        return usual if usual and (not marked or usual in marked[0][1]) else "."


def _is_value(cell: str) -> bool:
    return values.looks_like_a_number(cell) or values.looks_like_a_date(cell)


def _usual_width(rows: list[Row]) -> tuple[int, float]:
    """The commonest number of cells in a row, and the share of rows that have it."""
    widths = Counter(len(row.cells) for row in rows)
    width, count = max(widths.items(), key=lambda pair: pair[::-1], default=(1, 0))
    return width, count / max(1, len(rows))


def _is_title(cells: list[str], width: int) -> bool:
    filled = [cell for cell in cells if cell]
    sparse = width > 1 and (len(filled) == 1 or 2 * len(filled) < width or 2 * len(cells) == width)
    is_a_row = len(cells) == width and any(map(_is_value, filled))
    return sparse and not (is_a_row or values.looks_like_a_number(filled[0]))


class Chunk(NamedTuple):
    columns: list[pa.Array]
    rows: np.ndarray  # their numbers in the file, from 0

    def take(self, places: np.ndarray) -> "Chunk":
        if len(places) == len(self.rows):
            return self
        return Chunk([column.take(pa.array(places)) for column in self.columns], self.rows[places])


class Untidy(Exception):
    """The file has been tidied, and must be read again from its start."""


class TableFile:
    """With `every_row`, as for predicting, rows of empty cells count too."""

    def __init__(self, path: Path, config: DataConfig, every_row: bool = False, decimal: str | None = None) -> None:
        self.path, self._config, self._every_row = path, config, every_row
        is_parquet = path.suffix.lower() in (".parquet", ".pq")
        self._dialect = dialect = None if is_parquet else Dialect(path, config, every_row, decimal)
        self._tidied: IO[str] | None = None
        self._has_blank_rows = False
        self.indices: set[int] = set()  # columns that pandas kept as an index
        self.names = self._dialect.names if self._dialect else self._parquet_names()
        self.decimal, self.has_header = (dialect.decimal, dialect.has_header) if dialect else (".", True)
        if len(self.names) > MAX_COLUMNS:
            raise Refusal(
                f'{path} has {len(self.names):,} columns; the limit is {MAX_COLUMNS:,}. Use data.name = "hdf5".'
            )
        for name, count in Counter(key_of(name) for name in self.names if name).items():
            if count > 1:
                raise Refusal(f"{path} has {count} columns named {name!r}. Rename all but one.")
        self._positions = {key_of(name): position for position, name in enumerate(self.names)}

    @property
    def is_text(self) -> bool:
        return self._dialect is not None

    def rename(self, names: list[str]) -> None:
        self.names, self._positions = names, {key_of(name): position for position, name in enumerate(names)}

    def position(self, name: str, wanted_by: str) -> int:
        if key_of(name) not in self._positions:
            nearest = difflib.get_close_matches(name, self.names, 1, 0)[0]
            raise Refusal(f"{self.path} has no column {name!r}, which {wanted_by} names. Its nearest is {nearest!r}.")
        return self._positions[key_of(name)]

    def batches(self, plain: Sequence[int] = ()) -> Iterator[Chunk]:
        """A whole pass that raises `Untidy` once at most. An earlier one has found plain numbers in `plain`."""
        start, plain = 0, () if self._has_blank_rows else plain
        for table, share in self._text_batches(self._dialect, plain) if self._dialect else self._parquet_batches():
            report_reading(self.path, share)
            columns = [column.combine_chunks() for column in table.columns[: len(self.names)]]
            batch = Chunk(columns, np.arange(start, start := start + len(table)))
            if len((batch := batch if self._every_row else batch.take(_filled(columns))).rows):
                yield batch
            self._has_blank_rows |= len(batch.rows) < len(table)

    def numbers(self, batch: Chunk, position: int) -> Parsed:
        column, dialect = batch.columns[position], self._dialect
        parsed = values.numbers(column, self.decimal, grouped=bool(dialect and dialect.is_grouped))
        if dialect and not dialect.is_grouped and len(parsed.odd):  # The first rows may have had only small numbers.
            odd = Words.of(column.take(parsed.odd)).distinct
            dialect.is_grouped = any(values.shows_grouping(cell, self.decimal) for cell in odd)
            parsed = values.numbers(column, self.decimal, grouped=True) if dialect.is_grouped else parsed
        if np.fmax.reduce(np.abs(parsed.values), initial=0) <= LARGEST_NUMBER:
            return parsed
        large = np.abs(parsed.values) > LARGEST_NUMBER
        return Parsed(np.where(large, np.nan, parsed.values), np.union1d(parsed.odd, np.flatnonzero(large)))

    def plain_numbers(self, batch: Chunk, position: int) -> np.ndarray:
        parsed = self.numbers(batch, position)
        if len(parsed.odd):
            raise self.not_a_number(position, *self.first_odd(batch, position, parsed))
        return parsed.values

    def seconds(self, batch: Chunk, position: int, day_first: bool) -> np.ndarray:
        parsed = values.moments_in_time(batch.columns[position], day_first)
        if len(parsed.odd):
            raise self.not_a_date(position, *self.first_odd(batch, position, parsed))
        return parsed.values

    def first_odd(self, batch: Chunk, position: int, parsed: Parsed) -> tuple[int, str]:
        return batch.rows[parsed.odd[0]], Words.of(batch.columns[position].take(parsed.odd[:1])).distinct[0]

    def not_a_number(self, position: int, row: int, cell: str) -> Refusal:
        with contextlib.suppress(ValueError):
            if abs(float(cell.replace(self.decimal, "."))) > LARGEST_NUMBER:
                fault = f"{cell!r} is beyond {LARGEST_NUMBER:g}, the largest number that a model can take"
                return Refusal(f"{self.place(row, position)}: {fault}. Correct it, or leave the cell empty.")
        return Refusal(
            f"{self.place(row, position)}: {cell[:80]!r} is not a plain number with the decimal mark {self.decimal!r}. "
            "Correct it, set data.decimal, or list the column in data.categorical."
        )

    def not_a_date(self, position: int, row: int, cell: str) -> Refusal:
        remedy = "Correct it, leave the cell empty, or list the column in data.categorical."
        return Refusal(f"{self.place(row, position)}: {cell[:80]!r} is not a date or a time. {remedy}")

    def place(self, row: int, position: int | None = None) -> str:
        where = f"row {row + 1}"
        if self._dialect and (found := next(itertools.islice(self._body(self._dialect), row, None), None)):
            where = f"line {found.line}"
        return f"{self.path}, {where}" + ("" if position is None else f", column {self.names[position]!r}")

    def _parquet_names(self) -> list[str]:
        with self._parquet_errors():
            schema = parquet.read_schema(self.path)
        index = (schema.pandas_metadata or {}).get("index_columns", ())
        self.indices = {position for position, name in enumerate(schema.names) if name in index}
        return ["" if name.startswith("__index_level_") else name.strip() for name in schema.names]

    def _parquet_batches(self) -> Iterator[tuple[pa.Table, float]]:
        with self._parquet_errors(), parquet.ParquetFile(self.path, page_checksum_verification=True) as file:
            read = 0
            for batch in file.iter_batches(max(_LEAST_BATCH_ROWS, _BATCH_CELLS // len(self.names)), use_threads=False):
                yield pa.Table.from_batches([batch]), (read := read + len(batch)) / file.metadata.num_rows

    @contextlib.contextmanager
    def _parquet_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            raise Refusal(f"{self.path} is not a readable Parquet file ({error}). Write it again.") from error

    def _text_batches(self, dialect: Dialect, plain: Sequence[int]) -> Iterator[tuple[pa.Table, float]]:
        named = max(position for position, name in enumerate(self.names, 1) if name)
        if not (self._tidied or named <= dialect.width):
            self._tidy(dialect, named)
        path = Path(self._tidied.name) if self._tidied else self.path
        width, size, read = len(self.names) if self._tidied else dialect.width, path.stat().st_size, 0
        names = list(map(str, range(width)))
        reading = arrow_csv.ReadOptions(use_threads=False, block_size=LONGEST_ROW, column_names=names)
        if not self._tidied:
            reading.skip_rows, reading.encoding = dialect.lines_above, self._config.encoding
        parsing = arrow_csv.ParseOptions(delimiter=dialect.delimiter)
        parsing.newlines_in_values = bool(self._tidied or not plain)
        parsing.ignore_empty_lines = not (self._every_row and width == 1)
        types = dict.fromkeys(names, pa.string()) | {names[position]: pa.float64() for position in plain}
        converting = arrow_csv.ConvertOptions(column_types=types)
        pending: list[pa.RecordBatch] = []
        try:
            with arrow_csv.open_csv(path, reading, parsing, converting) as reader:
                for batch in itertools.chain(reader, [None]):
                    pending += [batch] if batch else []
                    rows = sum(map(len, pending))
                    if rows and (batch is None or rows >= max(_LEAST_BATCH_ROWS, _BATCH_CELLS // width // 4)):
                        table, read, pending = pa.Table.from_batches(pending), read + len(pending) * LONGEST_ROW, []
                        if not (self._tidied or plain) and _is_irregular(table, len(self.names)):
                            raise pa.ArrowInvalid("it needs a closer look")
                        yield table, min(1.0, read / size)
        except UnicodeError as error:
            raise dialect.not_text() from error
        except pa.ArrowInvalid as error:
            if "Empty CSV" in str(error):
                return
            if self._tidied:
                raise Refusal(f"{self.path} cannot be read ({error}). A row may have {LONGEST_ROW:,} bytes.") from error
            self._tidy(dialect, named)
            raise Untidy from error

    def _tidy(self, dialect: Dialect, named: int) -> None:
        """Copies a file whose rows pyarrow would not take as they stand, or says which is at fault."""
        for _ in dialect.rows(dialect.delimiter, strict=True):
            pass
        self._tidied = tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="")  # noqa: SIM115
        writer, width = csv.writer(self._tidied, delimiter=dialect.delimiter), len(self.names)
        for line, _, cells in self._body(dialect):
            if any(cells) and (len(cells) < named or any(cells[width:])):
                remedy = "Correct or remove it."
                raise Refusal(f"{self.path}, line {line}: {len(cells)} cells, where the table has {named}. {remedy}")
            writer.writerow((cells + [""] * width)[:width])
            if line % 10_000 == 0:
                report_reading(self.path, 0)
        self._tidied.flush()

    def _body(self, dialect: Dialect) -> Iterator[Row]:
        keeps_blank_lines = self._every_row and len(self.names) == 1
        rows = dialect.rows(dialect.delimiter)
        return (row for row in rows if row.line > dialect.lines_above and (row.cells or keeps_blank_lines))


def _filled(columns: list[pa.Array]) -> np.ndarray:
    """The rows that have anything in them."""
    blank = np.arange(len(columns[0]))
    for column in reversed(columns):
        if len(blank) and pa.types.is_string(column.type):
            cells = compute.utf8_trim_whitespace(column if len(blank) == len(column) else column.take(blank))
            blank = blank[compute.equal(cells, "").fill_null(True).to_numpy(zero_copy_only=False)]
        elif len(blank):
            blank = blank[column.is_null().to_numpy(zero_copy_only=False)[blank]]
    return np.delete(np.arange(len(columns[0])), blank)


def _is_irregular(table: pa.Table, width: int) -> bool:
    """A cell with a line break or a quotation mark may come from a stray one, and none may lie beyond the names."""
    for position, column in enumerate(table.columns):
        for chunk in column.chunks:
            text = (chunk.buffers()[2] or pa.py_buffer(b"")).to_pybytes()
            if text.strip() if position >= width else b"\n" in text or b'"' in text:
                return True
    return False
