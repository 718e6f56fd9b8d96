"""Say what runs learnt, and what that cost."""

import argparse

from mpifgm.cli.arguments import add_folders

EXAMPLE = "mpifgm summary runs/demo"


def configure(parser: argparse.ArgumentParser) -> None:
    add_folders(parser)
    forms = parser.add_mutually_exclusive_group()
    for form in ("json", "csv"):
        forms.add_argument(f"--{form}", dest="form", action="store_const", const=form, help=f"print {form.upper()}")


def main(options: argparse.Namespace) -> int:
    from mpifgm.records.reader import read_runs
    from mpifgm.report.summary import print_summaries

    print_summaries([run.summary() for run in read_runs(options.folders)], options.form)
    return 0
