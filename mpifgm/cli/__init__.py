"""The command line, a module a command. Each imports what it needs, so that `--help` loads no MPI or torch."""

import argparse
import os
import sys
from collections.abc import Sequence

from mpifgm.cli import (
    check,
    connect,
    export,
    invite,
    launch,
    plan,
    predict,
    report,
    revoke,
    run,
    serve,
    status,
    stop,
    summary,
    sweep,
)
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
    looking = status, stop, export, summary, report, predict
    for module in (launch, run, sweep, *looking, invite, serve, connect, revoke, check, plan):
        name, about = module.__name__.rpartition(".")[2], module.__doc__
        command = commands.add_parser(
            name,
            help=about,
            description=about,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(command=module.main)
        module.configure(command)
        command.epilog = "\n\n".join(filter(None, (f"Example:\n  {module.EXAMPLE}", command.epilog)))
    return parser
