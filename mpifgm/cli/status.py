"""Show a live run: each site, its batches, when it was last heard, and what the round waits for."""

import argparse
import json
import time
from pathlib import Path

from mpifgm.escaping import printable

_STALE_SECONDS = 30

EXAMPLE = "mpifgm status runs/hub"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="the coordinator's --out folder")


def main(options: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from mpifgm.records.schema import STATUS_FILE

    try:
        status = json.loads((options.folder / STATUS_FILE).read_text())
    except (OSError, ValueError):
        from mpifgm.records.reader import Run

        summary = Run(options.folder).summary()
        print(f"not running: {summary['status']} at batch {summary['batches']:,}")
        return 0
    age = max(0.0, time.time() - status["written"])
    table = Table("site", "name", "state", "batches", "last heard", "held-out", box=None, pad_edge=False)
    for site in status["sites"]:
        heard = "never" if site["silent_seconds"] is None else f"{site['silent_seconds'] + age:.0f} s ago"
        score = f"loss {site['loss']:.4g}" if "loss" in site else "-"
        score += f", accuracy {site['accuracy']:.1%}" if "accuracy" in site else ""
        cells = str(site["site"]), site["name"] or "-", site["state"], f"{site['batches']:,}", heard, score
        table.add_row(*(Text(printable(cell)) for cell in cells))
    print(f"the coordinator has been silent for {age:.0f} s" if age > _STALE_SECONDS else printable(status["doing"]))
    Console().print(table)
    return 0
