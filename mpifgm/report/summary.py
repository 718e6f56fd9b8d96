"""Summaries of runs as text, JSON or CSV."""

import csv
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from mpifgm.settings import flatten
from mpifgm.spreadsheet import inert

Summary = Mapping[str, Any]

_MOST_CLASSES = 10  # of the worst, whose recall is shown


def shown(field: str, value: Any) -> str:
    if value is None or value == []:
        return "-"
    if field.startswith("metrics."):
        return f"{value:.4g}"
    if field.startswith("bytes"):
        return decimal(round(value))
    if field.endswith(("accuracy", "_share")):
        return f"{value:.2%}"
    if field.endswith("seconds"):
        return f"{value:,.1f} s"
    return f"{value:,}" if type(value) is int else f"{value:.4g}" if isinstance(value, float) else str(value)


def results(summary: Summary) -> list[tuple[str, Any]]:
    """The fields that are not settings, with each metric as one."""
    fields = list(flatten({field: value for field, value in summary.items() if field != "config"}))
    by_class = sorted((pair for pair in fields if pair[0].startswith("metrics.recall.")), key=lambda pair: pair[1] or 0)
    hidden = {field for field, _ in by_class[_MOST_CLASSES:]}
    return [(field, value) for field, value in fields if field not in hidden]


def differing_keys(summaries: Sequence[Summary]) -> list[dict[str, Any]]:
    """For each run, its value of just those settings that are not the same in all."""
    settings = [{"sites": summary["sites"], **dict(flatten(summary["config"]))} for summary in summaries]
    keys = [key for key in {k: None for s in settings for k in s} if len({repr(s.get(key)) for s in settings}) > 1]
    return [{key: setting.get(key) for key in keys} for setting in settings]


def print_summaries(summaries: Sequence[Summary], form: str | None) -> None:
    if form == "json":
        print(json.dumps(summaries, indent=2))
    elif form == "csv":
        rows = [dict(flatten(summary)) for summary in summaries]
        columns = list({key: None for row in rows for key in row})
        csv.writer(sys.stdout, lineterminator="\n").writerows(
            [list(map(inert, columns)), *([inert(row.get(c)) for c in columns] for row in rows)]
        )
    else:
        table = _one(summaries[0]) if len(summaries) == 1 else _many(summaries)
        Console(width=None if sys.stdout.isatty() else 1000).print(table)


def _one(summary: Summary) -> Table:
    table = Table(box=None, show_header=False, pad_edge=False)
    for field, value in results(summary):
        if value not in (None, []):
            table.add_row(
                Text(field),
                Text(shown(field, value), overflow="fold"),
                style="bold" * (field in ("accuracy", "bytes_total")),
            )
    return table


def _many(summaries: Sequence[Summary]) -> Table:
    fields = (
        "path",
        "status",
        "protocol",
        "sites",
        "batches",
        "rounds",
        "bytes_total",
        "accuracy",
        "train_seconds",
    )
    table = Table(box=None, pad_edge=False)
    for position, field in enumerate(fields):
        table.add_column(field, justify="left" if position < 3 else "right", overflow="fold")
    for summary in summaries:
        table.add_row(*(Text(shown(field, summary[field])) for field in fields))
    return table
