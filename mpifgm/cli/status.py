"""Show a live run, or a site of one: the batches, the loss, the time left, and the warnings in force."""

import argparse
import datetime
from pathlib import Path
from typing import Any

from mpifgm.escaping import printable

EXAMPLE = "mpifgm status runs/hub"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="the --out folder of a run, or of a site")


def main(options: argparse.Namespace) -> int:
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
    from mpifgm.records.files import last_row, open_log
    from mpifgm.records.reader import Run
    from mpifgm.records.schema import find_logs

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
