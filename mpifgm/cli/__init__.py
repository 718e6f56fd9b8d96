"""The command line. Each command imports what it needs, so that `--help` loads no MPI or torch."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence

from mpifgm.cli import check, consortium, launch, plan, results, run
from mpifgm.errors import REFUSED, Refusal
from mpifgm.escaping import printable
from mpifgm.version import VERSION


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, extra = parser.parse_known_args(arguments)
    if "overrides" in options and not any(word.startswith("-") for word in extra):
        options.overrides += extra  # they may come after the flags too
    elif extra:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    try:
        return options.command(options)
    except Refusal as refusal:
        print(printable(f"mpifgm: {refusal}"), file=sys.stderr)
        return REFUSED
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mpifgm",
        description="Train one model on many machines while sending almost nothing.",
        epilog="Example: mpifgm run demo --sites 4 --out runs/demo",
    )
    parser.add_argument("--version", action="version", version=f"mpifgm {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(function: Callable[[argparse.Namespace], int], example: str, *epilog: str) -> argparse.ArgumentParser:
        command = commands.add_parser(
            function.__name__.removesuffix("_command"),
            help=function.__doc__,
            description=function.__doc__,
            epilog="\n\n".join([f"Example:\n  {example}", *epilog]),
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(command=function)
        return command

    for module in (launch, run, results, consortium, check, plan):
        module.configure(add)
    return parser
