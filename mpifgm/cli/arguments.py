"""What the commands share."""

import argparse
import contextlib
from collections.abc import Callable
from pathlib import Path

from mpifgm.errors import FINISHED, Refusal

STATUSES = "Exit status: 0 finished, 1 failed, 2 refused before training, 75 stopped with a checkpoint saved."

# It takes a function named NAME_command, an example, and perhaps a last paragraph for the help.
AddCommand = Callable[..., argparse.ArgumentParser]


def add_config(parser: argparse.ArgumentParser, value: str, example: str) -> None:
    presets = ", ".join(sorted(path.stem for path in Path(__file__).parent.with_name("presets").glob("*.toml")))
    parser.add_argument("config", metavar="CONFIG", help=f"a TOML file, or a preset: {presets}")
    parser.add_argument(
        "overrides", metavar=f"KEY={value}", nargs="*", default=[], help=f"such as protocol.name={example}"
    )
    parser.add_argument("--out", metavar="DIR", type=Path, help="the folder for logs and models (default: under runs/)")
    parser.add_argument("--simulate", action="store_true", help="run all ranks in one process, without MPI")


def add_folders(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="DIR", nargs="+", type=Path, help="the folder of a run or of a sweep")


def out_folder(options: argparse.Namespace, suffix: str = "") -> Path:
    return options.out or Path("runs", Path(options.config).stem + suffix)


def summed_up(exit_status: int, out: Path) -> int:
    """Prints the summary of a run that has finished, and passes its status on."""
    from mpifgm.records.reader import read_runs
    from mpifgm.report.summary import print_summaries

    if exit_status == FINISHED:
        with contextlib.suppress(Refusal):  # Rank 0 may have run on a host with another disk.
            print_summaries([run.summary() for run in read_runs([out])], "text")
    return exit_status


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"should be a whole number from 1, not {text!r}")
    return int(text)
