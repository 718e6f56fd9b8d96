"""The commands on a run's folder: those that look after a live run, and those that read its results."""

import argparse
import datetime
import sys
import time
import warnings
from pathlib import Path
from typing import Any

from mpifgm.cli.arguments import AddCommand, add_folders
from mpifgm.errors import FAILED
from mpifgm.escaping import printable, write_csv
from mpifgm.records import live

_LONGEST_SECONDS = 120


def configure(add: AddCommand) -> None:
    for function, arguments in (
        (status_command, "status runs/hub"),
        (stop_command, "stop runs/demo"),
        (export_command, "export runs/demo demo.safetensors"),
    ):
        parser = add(function, f"mpifgm {arguments}")
        parser.add_argument("folder", metavar="DIR", type=Path, help="the --out folder of a run, or of a site")
    parser.add_argument("file", metavar="FILE", type=Path, help="the file to write")

    parser = add(summary_command, "mpifgm summary runs/demo")
    add_folders(parser)
    forms = parser.add_mutually_exclusive_group()
    for form in ("json", "csv"):
        forms.add_argument(f"--{form}", dest="form", action="store_const", const=form, help=f"print {form.upper()}")

    parser = add(report_command, "mpifgm report runs/demo --out report.html")
    add_folders(parser)
    parser.add_argument("--out", metavar="FILE", type=Path, required=True, help="ending in .html, .pdf or .png")

    parser = add(predict_command, "mpifgm predict runs/hub new-patients.csv > predictions.csv")
    parser.add_argument("folder", metavar="DIR", type=Path, help="a finished run")
    parser.add_argument(
        "data", metavar="DATA", type=Path, help="a table, an image, a folder of images, or an HDF5 file"
    )
    parser.add_argument("--id", metavar="COLUMN", help="a column of the table to print beside each prediction")
    parser.add_argument("--site", metavar="N", type=int, help="whose calibration and local layers to use")


def status_command(options: argparse.Namespace) -> int:
    """Show a live run, or a site of one: the batches, the loss, the time left, and the warnings in force."""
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
    from mpifgm.records.files import find_logs, last_row, open_log
    from mpifgm.records.reader import Run

    logs = find_logs(folder)
    if not logs or 0 in logs:
        summary = Run(folder).summary()
        return f"{summary['status']} at batch {summary['batches']:,}"
    own = logs[min(logs)]
    with open_log(own[max(own)]) as file:
        outcome, batch = last_row(file, "outcome"), last_row(file, "batches")
    return f"{outcome.get('status', 'incomplete')} at this site's batch {batch.get('batch', 0):,}"


def _print_sites(sites: list[dict[str, Any]], age: float) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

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
    """Make a live run, or a site of one, save a checkpoint and end, as on a signal."""
    from mpifgm.records.files import find_logs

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
    """Write the newest shared model of a live, stopped or finished run as safetensors."""
    from mpifgm.api.trained import export

    export(options.folder, options.file)
    return 0


def summary_command(options: argparse.Namespace) -> int:
    """Say what runs learnt, and what that cost."""
    from mpifgm.records.reader import read_runs
    from mpifgm.report.summary import print_summaries

    print_summaries([run.summary() for run in read_runs(options.folders)], options.form)
    return 0


def report_command(options: argparse.Namespace) -> int:
    """Draw runs as one HTML page, or as PDF or PNG figures."""
    from mpifgm.records.reader import read_runs
    from mpifgm.report.page import write_report

    for path in write_report(read_runs(options.folders), options.out):
        print(path)
    return 0


def predict_command(options: argparse.Namespace) -> int:
    """Print a trained model's predictions as CSV, one row an example."""
    from mpifgm.api.trained import load

    trained = load(options.folder, options.site)
    with warnings.catch_warnings(record=True) as doubts:
        predictions = trained.predict(options.data, options.id)
    for doubt in doubts:
        print(printable(f"mpifgm: warning: {doubt.message}"), file=sys.stderr)
    write_csv([predictions.columns, *predictions.itertuples(index=False)], sys.stdout)
    return 0
