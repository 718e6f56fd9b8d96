"""Make a live run, or a site of one, save a checkpoint and end, as on a signal."""

import argparse
import time
from pathlib import Path

from mpifgm.cli.status import how_it_ended
from mpifgm.errors import FAILED
from mpifgm.escaping import printable

EXAMPLE = "mpifgm stop runs/demo"
_LONGEST_SECONDS = 120


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="the --out folder of a run, or of a site")


def main(options: argparse.Namespace) -> int:
    from mpifgm.records import requests, status
    from mpifgm.records.schema import find_logs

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
