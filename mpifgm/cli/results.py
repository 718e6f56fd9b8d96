"""The commands that read a run's folder."""

import argparse
import sys
import warnings
from pathlib import Path

from mpifgm.cli.arguments import AddCommand, add_folders
from mpifgm.escaping import printable, write_csv


def configure(add: AddCommand) -> None:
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
