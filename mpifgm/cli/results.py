"""The commands on a run's folder: those that look after a live run, and those that read its results."""

import argparse
import datetime
import sys
import time
import warnings
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from mpifgm.errors import FAILED
from mpifgm.escaping import printable, write_csv
from mpifgm.records import live
from mpifgm.records.files import find_logs, last_log, last_row, open_log
from mpifgm.records.live import say

_LONGEST_SECONDS = 120


def status_command(options: argparse.Namespace) -> int:
    if not (now := live.read_status(options.folder)):
        print(f"not running: {how_it_ended(options.folder)}")
        return 0
    is_stale = now["age"] > live.STALE_SECONDS
    print(f"it has been silent for {now['age']:.0f} s" if is_stale else printable(now["doing"]))
    _print_sites(now["sites"], now["age"])
    left = now.get("seconds_left")
    print(f"time left: {'not known' if left is None else datetime.timedelta(seconds=round(left))}")
    for warning in live.read_warnings(options.folder):
        if now.get("is_starved", True) or not warning.startswith("training is starved"):
            print(printable(f"warning: {warning}"))
    return 0


def how_it_ended(folder: Path) -> str:
    if not (log := last_log(folder)) or last_log(folder, 0):
        from mpifgm.records.reader import Run  # It loads pandas, which a look at a live run need not wait for.

        summary = Run(folder).summary()
        return f"{summary['status']} at batch {summary['batches']:,}"
    with open_log(log) as file:
        outcome, batch = last_row(file, "outcome"), last_row(file, "batches")
    return f"{outcome.get('status', 'incomplete')} at this site's batch {batch.get('batch', 0):,}"


def _print_sites(sites: list[dict[str, Any]], age: float) -> None:
    table = Table("site", "name", "state", "batches", "last heard", "loss", "held-out", box=None, pad_edge=False)
    for site in sites:
        heard = "never" if site["silent_seconds"] is None else f"{site['silent_seconds'] + age:.0f} s ago"
        loss = f"{site['training_loss']:.4g}" if "training_loss" in site else "-"
        score = f"loss {site['loss']:.4g}" if "loss" in site else "-"
        score += f", accuracy {site['accuracy']:.1%}" if "accuracy" in site else ""
        cells = str(site["site"]), site["name"] or "-", site["state"], f"{site['batches']:,}", heard, loss, score
        table.add_row(*(Text(printable(cell)) for cell in cells))
    Console().print(table)


def stop_command(options: argparse.Namespace) -> int:
    deadline = time.monotonic() + _LONGEST_SECONDS
    was_running = live.ask(options.folder, live.STOP, deadline)
    live.wait_for_the_end(options.folder, deadline)
    if live.is_live(options.folder):
        doing = (live.read_status(options.folder) or {}).get("doing") if was_running else "rank 0 does not answer"
        print(printable(f"not stopped after {_LONGEST_SECONDS} s: {doing}"))
        return FAILED
    if was_running and not find_logs(options.folder):
        print("stopped before training")
    else:
        print(f"{'stopped' if was_running else 'not running'}: {how_it_ended(options.folder)}")
    return 0


def export_command(options: argparse.Namespace) -> int:
    from mpifgm.api.trained import export

    export(options.folder, options.file)
    return 0


def summary_command(options: argparse.Namespace) -> int:
    from mpifgm.records.reader import read_runs
    from mpifgm.report.summary import print_summaries

    print_summaries([run.summary() for run in read_runs(options.folders)], options.form)
    return 0


def report_command(options: argparse.Namespace) -> int:
    from mpifgm.records.reader import read_runs
    from mpifgm.report.page import write_report

    for path in write_report(read_runs(options.folders), options.out):
        print(path)
    return 0


def predict_command(options: argparse.Namespace) -> int:
    from mpifgm.api.trained import load

    trained = load(options.folder, options.site)
    with warnings.catch_warnings(record=True) as doubts:
        predictions = trained.predict(options.data, options.id)
    for doubt in doubts:
        say(f"warning: {doubt.message}")
    write_csv([predictions.columns, *predictions.itertuples(index=False)], sys.stdout)
    return 0
