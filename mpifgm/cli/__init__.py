"""The command line. A command's module is loaded only when it is run, and MPI and torch only where they are needed."""

import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mpifgm.cli import parser
from mpifgm.errors import FINISHED, REFUSED, Refusal
from mpifgm.records.live import say
from mpifgm.runtime import signals

_TRAINING = ("launch", "run", "serve", "connect")


def main(arguments: Sequence[str] | None = None) -> int:
    options, extra = (commands := parser.build()).parse_known_args(arguments)
    if "overrides" in options and not any(word.startswith("-") for word in extra):
        options.overrides += extra  # They may come after the flags too.
    elif extra:
        commands.error(f"unrecognized arguments: {' '.join(extra)}")
    if options.command.partition(":")[2] in _TRAINING:
        options.on_interrupt = signals.listen().get(signal.SIGINT)  # This comes first, as loading torch takes seconds.
    try:
        return pkgutil.resolve_name(f"mpifgm.cli.{options.command}_command")(options)
    except Refusal as refusal:
        say(str(refusal))
        return REFUSED
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def summed_up(exit_status: int, out: Path) -> int:
    """Prints the summary of a run that has finished, and passes its status on."""
    from mpifgm.records.reader import read_runs
    from mpifgm.report.summary import print_summaries

    if exit_status == FINISHED:
        with suppress(Refusal):  # Rank 0 may have run on a host with another disk.
            print_summaries([run.summary() for run in read_runs([out])], "text")
    return exit_status
