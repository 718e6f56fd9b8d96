"""The progress line: redrawn on a terminal, and written now and then to a log file."""

import contextlib
import os
import sys
import time
from pathlib import Path

from rich.filesize import decimal

_REDRAW_SECONDS, _LINE_SECONDS = 0.2, 10.0


def _on_a_terminal(launched: bool) -> bool:
    if launched:  # a rank's output is a pipe to mpirun, whose own shows where it ends up
        with contextlib.suppress(OSError):
            return Path(f"/proc/{os.getppid()}/fd/2").readlink().parent == Path("/dev/pts")
    return sys.stderr.isatty()


class ProgressLine:
    def __init__(self, total: int | None, first: int, launched: bool) -> None:
        self._total, self._first, self._live = total, first, _on_a_terminal(launched)
        self._began = self._shown_at = time.monotonic()

    def due(self) -> bool:
        return time.monotonic() - self._shown_at > (_REDRAW_SECONDS if self._live else _LINE_SECONDS)

    def show(self, batches: int, accuracy: float, rounds: int, size: int, last: bool = False) -> None:
        now = self._shown_at = time.monotonic()
        parts = [f"batches {batches:,}" + (f"/{self._total:,}" if self._total else "")]
        parts += [f"accuracy {accuracy:.1%}"] if accuracy == accuracy else []
        parts += [f"rounds {rounds:,}", f"sent {decimal(size)}"]
        if self._total and self._first < batches < self._total and not last:
            left = round((now - self._began) * (self._total - batches) / (batches - self._first))
            parts.append(f"{left // 60}:{left % 60:02} left")
        line = "  ".join(parts)
        # The cursor goes back to the start, so that any other message replaces the line.
        sys.stderr.write(f"\x1b[K{line}{chr(10) if last else chr(13)}" if self._live else f"{line}\n")
        sys.stderr.flush()
