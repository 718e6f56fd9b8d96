"""Draw runs as one HTML page, or as PDF or PNG figures."""

import argparse
from pathlib import Path

from mpifgm.cli.arguments import add_folders

EXAMPLE = "mpifgm report runs/demo --out report.html"


def configure(parser: argparse.ArgumentParser) -> None:
    add_folders(parser)
    parser.add_argument("--out", metavar="FILE", type=Path, required=True, help="ending in .html, .pdf or .png")


def main(options: argparse.Namespace) -> int:
    from mpifgm.records.reader import read_runs
    from mpifgm.report.page import write_report

    for path in write_report(read_runs(options.folders), options.out):
        print(path)
    return 0
