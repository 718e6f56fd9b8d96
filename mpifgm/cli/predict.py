"""Print a trained model's predictions as CSV, one row an example."""

import argparse
import sys
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="a finished run")
    parser.add_argument(
        "data", metavar="DATA", type=Path, help="a table, an image, a folder of images, or an HDF5 file"
    )


def main(options: argparse.Namespace) -> int:
    from mpifgm.api.trained import load, write_csv

    write_csv(load(options.folder).predict(options.data), sys.stdout)
    return 0
