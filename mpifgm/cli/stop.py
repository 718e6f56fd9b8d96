"""Make a live run, or a site of one, save a checkpoint and end, as on a signal."""

import argparse
from pathlib import Path

from mpifgm.cli.status import how_it_ended

EXAMPLE = "mpifgm stop runs/demo"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="the --out folder of a run, or of a site")


def main(options: argparse.Namespace) -> int:
    from mpifgm.records import requests
    from mpifgm.records.schema import find_logs

    was_running = requests.ask(options.folder, requests.STOP)
    requests.wait_for_the_end(options.folder)
    if was_running and not find_logs(options.folder):
        print("stopped before training")
    else:
        print(f"{'stopped' if was_running else 'not running'}: {how_it_ended(options.folder)}")
    return 0
