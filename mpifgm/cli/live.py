"""The commands that look after a live run."""

import argparse
import datetime
import time
from pathlib import Path
from typing import Any

from mpifgm.cli.arguments import AddCommand
from mpifgm.errors import FAILED
from mpifgm.escaping import printable

_LONGEST_SECONDS = 120


def configure(add: AddCommand) -> None:
    parser = add(status_command, "mpifgm status runs/hub")
    parser.add_argument("folder", metavar="DIR", type=Path, help="the --out folder of a run, or of a site")

    parser = add(stop_command, "mpifgm stop runs/demo")
    parser.add_argument("folder", metavar="DIR", type=Path, help="the --out folder of a run, or of a site")

    parser = add(export_command, "mpifgm export runs/demo demo.safetensors")
    parser.add_argument("folder", metavar="DIR", type=Path, help="the --out folder of a run, or of a site")
    parser.add_argument("file", metavar="FILE", type=Path, help="the file to write")


def status_command(options: argparse.Namespace) -> int:
    """Show a live run, or a site of one: the batches, the loss, the time left, and the warnings in force."""
    from mpifgm.records import status, warnings

    if not (now := status.read(options.folder)):
        print(f"not running: {how_it_ended(options.folder)}")
        return 0
    is_stale = now["age"] > status.STALE_SECONDS
    print(f"it has been silent for {now['age']:.0f} s" if is_stale else printable(now["doing"]))
    _print_sites(now["sites"], now["age"])
    left = now.get("seconds_left")
    print(f"time left: {'not known' if left is None else datetime.timedelta(seconds=round(left))}")
    for warning in warnings.read(options.folder):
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
    from mpifgm.records import requests, status
    from mpifgm.records.files import find_logs

    deadline = time.monotonic() + _LONGEST_SECONDS
    was_running = requests.ask(options.folder, requests.STOP, deadline)
    requests.wait_for_the_end(options.folder, deadline)
    if status.is_live(options.folder):
        doing = (status.read(options.folder) or {}).get("doing") if was_running else "rank 0 does not answer"
        print(printable(f"not stopped after {_LONGEST_SECONDS} s: {doing}"))
        return FAILED
    if was_running and not find_logs(options.folder):
        print("stopped before training")
    else:
        print(f"{'stopped' if was_running else 'not running'}: {how_it_ended(options.folder)}")
    return 0


def export_command(options: argparse.Namespace) -> int:
    """Write the newest shared model of a live, stopped or finished run as safetensors."""
    from mpifgm.api.export import export

    export(options.folder, options.file)
    return 0
