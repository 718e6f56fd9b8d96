"""A live run, as its user watches it: a progress bar, and TensorBoard's events."""

import contextlib
import math
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from rich import progress
from rich.console import Console
from rich.filesize import decimal

_REDRAW_SECONDS, _LINE_SECONDS = 0.2, 10.0


def _on_a_terminal(launched: bool) -> bool:
    if launched:  # a rank's output is a pipe to mpirun, whose own shows where it ends up
        with contextlib.suppress(OSError):
            return Path(f"/proc/{os.getppid()}/fd/2").readlink().parent == Path("/dev/pts")
    return sys.stderr.isatty()


class ProgressBar:
    """Redrawn on a terminal, and written as a line now and then to a log file."""

    def __init__(self, total: int | None, first: int, launched: bool, may_redraw: bool = True) -> None:
        self._live = may_redraw and _on_a_terminal(launched)
        console = Console(stderr=True, force_terminal=self._live, width=None if self._live else 200)
        columns: list[progress.ProgressColumn] = [progress.BarColumn(12)] if self._live else []
        columns += [progress.TextColumn("{task.description}")]
        if total:
            columns.append(progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True))
        self._bar = progress.Progress(
            *columns, console=console, auto_refresh=False, redirect_stdout=False, disable=not self._live
        )
        self._task = self._bar.add_task("", total=total, completed=first)
        self._of_total, self._shown_at = f"/{total:,}" if total else "", time.monotonic()
        self._bar.start()
        console.show_cursor()  # or a rank that is killed would leave it hidden

    def is_due(self) -> bool:
        return time.monotonic() - self._shown_at > (_REDRAW_SECONDS if self._live else _LINE_SECONDS)

    def show(self, batches: int, rounds: int, size: int, accuracy: float) -> None:
        self._shown_at = time.monotonic()
        scored = "" if math.isnan(accuracy) else f"  accuracy {accuracy:.1%}"
        text = f"batches {batches:,}{self._of_total}{scored}  rounds {rounds:,}  sent {decimal(size)}"
        self._bar.update(self._task, completed=batches, description=text, refresh=True)
        if not self._live:
            self._bar.console.print(self._bar.get_renderable())

    def close(self) -> None:
        if self._live:
            self._bar.stop()


class Board:
    """With no folder, it writes nothing."""

    def __init__(self, out: Path | None, first: int) -> None:
        self._writer = None
        if out:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(out / "tensorboard", purge_step=first + 1, flush_secs=2)

    def plot(self, batches: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            if self._writer and not math.isnan(value):
                self._writer.add_scalar(name, value, batches)

    def close(self) -> None:
        if self._writer:
            self._writer.close()
