"""Keeping users' text as text, on a terminal and in the CSV that mpifgm writes."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_SIGN_OR_NUMBER = re.compile(r"[+-](\d+(\.\d+)?)?")
# These are the control characters but tab and line feed, and those that turn the direction of text.
_OBEYED = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Characters that a terminal would obey are shown as Python writes them."""
    return _OBEYED.sub(lambda match: ascii(match[0])[1:-1], text)


def some_of(names: Sequence[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def inert(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    risky = isinstance(value, str) and _FORMULA.match(value) and not _SIGN_OR_NUMBER.fullmatch(value)
    return f"'{value}" if risky else value


def write_csv(rows: Iterable[Iterable[Any]], stream: TextIO) -> None:
    writer, is_shown = csv.writer(stream, lineterminator="\n"), stream.isatty()
    for row in rows:
        cells = map(inert, row)
        writer.writerow(printable(cell) if is_shown and isinstance(cell, str) else cell for cell in cells)
