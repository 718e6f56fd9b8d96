"""How a text table is written, from its first rows: the delimiter, the header and the decimal mark."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mpifgm.data.base import key_of
from mpifgm.data.config import DataConfig
from mpifgm.data.table.values import MISSING, looks_like_a_date, looks_like_a_number, shows_grouping
from mpifgm.errors import Refusal

LONGEST_ROW = 1 << 20  # bytes
_THOUSANDS = re.compile(r"[+\-]?[1-9]\d{0,2}[.,]\d{3}")
_ONE_MARK = re.compile(r"[^,.]*((,\d{3})*\.|(\.\d{3})*,)[^,.]*")
_SAMPLE_ROWS, _SAMPLE_CELLS, _LEAST_ROWS = 500, 30_000, 5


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
        self.is_grouped = bool(config.decimal) or any(shows_grouping(c, self.decimal) for r in body for c in r.cells)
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
        tops = [
            top for top, cells in below if 2 * sum(map(_is_value, cells)) > len(cells) and top.lower() not in MISSING
        ]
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
        marked = [(row.line, c) for row in rows for c in row.cells if _ONE_MARK.fullmatch(c) and looks_like_a_number(c)]
        certain = Counter(max(",.", key=cell.rfind) for _, cell in marked if not _THOUSANDS.fullmatch(cell))
        certain.update(mark for mark in ",." for row in rows for cell in row.cells if shows_grouping(cell, mark))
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
    return looks_like_a_number(cell) or looks_like_a_date(cell)


def _usual_width(rows: list[Row]) -> tuple[int, float]:
    """The commonest number of cells in a row, and the share of rows that have it."""
    widths = Counter(len(row.cells) for row in rows)
    width, count = max(widths.items(), key=lambda pair: pair[::-1], default=(1, 0))
    return width, count / max(1, len(rows))


def _is_title(cells: list[str], width: int) -> bool:
    filled = [cell for cell in cells if cell]
    sparse = width > 1 and (len(filled) == 1 or 2 * len(filled) < width or 2 * len(cells) == width)
    return sparse and not looks_like_a_number(filled[0]) and not (len(cells) == width and any(map(_is_value, filled)))
