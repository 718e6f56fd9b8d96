"""Print a trained model's predictions as CSV, one row an example."""

import argparse
import sys
import warnings
from pathlib import Path

from mpifgm.escaping import printable, write_csv

EXAMPLE = "mpifgm predict runs/hub new-patients.csv > predictions.csv"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="a finished run")
    parser.add_argument(
        "data", metavar="DATA", type=Path, help="a table, an image, a folder of images, or an HDF5 file"
    )
    parser.add_argument("--id", metavar="COLUMN", help="a column of the table to print beside each prediction")
    parser.add_argument("--site", metavar="N", type=int, help="whose calibration and local layers to use")


def main(options: argparse.Namespace) -> int:
    from mpifgm.api.trained import load

    trained = load(options.folder, options.site)
    with warnings.catch_warnings(record=True) as doubts:
        predictions = trained.predict(options.data, options.id)
    for doubt in doubts:
        print(printable(f"mpifgm: warning: {doubt.message}"), file=sys.stderr)
    write_csv([predictions.columns, *predictions.itertuples(index=False)], sys.stdout)
    return 0
