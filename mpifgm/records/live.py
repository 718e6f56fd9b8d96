"""How a live run and its user reach each other, through small files in its folder.

The status is there only while the run is. A request is a file that the run removes once it has acted. Warnings stand
one to a line, in a file for each rank that gave any.
"""

import contextlib
import json
import math
import os
import socket
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from mpifgm.errors import Refusal
from mpifgm.escaping import printable

STATUS_FILE = "status.json"
STATUS_SECONDS = 1.0  # It is written this often.
STALE_SECONDS = 30
STOP, EXPORT = ".stop", ".export"
EXPORTED_FILE = "shared-model.safetensors"
_POLL_SECONDS = 0.1
_WARNING = "warning: "

_warnings_file: Path | None = None
_unkept: list[str] = []


def write_status(folder: Path, status: dict[str, Any]) -> None:
    owner = {"written": time.time(), "host": socket.gethostname(), "pid": os.getpid()}
    with contextlib.suppress(OSError):  # The log notices a full disk.
        draft = folder / f".{STATUS_FILE}"
        draft.write_text(json.dumps(owner | status))
        draft.replace(folder / STATUS_FILE)


def remove_status(folder: Path) -> None:
    with contextlib.suppress(OSError):
        (folder / STATUS_FILE).unlink()


def read_status(folder: Path) -> dict[str, Any] | None:
    """None if there is none, or if it was left by a process on this host that has been killed."""
    try:
        status = json.loads((folder / STATUS_FILE).read_text())
    except (OSError, ValueError):
        return None
    is_here = status.get("host") == socket.gethostname()
    if is_here and not psutil.pid_exists(status["pid"]):
        return None
    return status | {"age": max(0.0, time.time() - status["written"]), "is_here": is_here}


def is_live(folder: Path) -> bool:
    status = read_status(folder)
    return bool(status and (status["is_here"] or status["age"] < STALE_SECONDS))


def seconds_left(done: int, total: int | None, first: int, seconds: float) -> float | None:
    """The batches from `first` to `done` have taken `seconds`."""
    return max(0, total - done) * seconds / (done - first) if total and done > first else None


def ask(folder: Path, request: str, deadline: float = math.inf) -> bool:
    """Waits for the run to act. False if it is not running, or ends first."""
    if not is_live(folder):
        return False
    try:
        (folder / request).touch()
    except OSError as error:
        raise Refusal(f"Cannot write to {folder} ({error.strerror}). Run this as the user who started it.") from error
    try:
        while is_asked(folder, request) and is_live(folder) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return not is_asked(folder, request)
    finally:
        answer(folder, request)


def wait_for_the_end(folder: Path, deadline: float) -> None:
    while is_live(folder) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def is_asked(folder: Path, request: str) -> bool:
    return (folder / request).exists()


def answer(folder: Path, request: str) -> None:
    (folder / request).unlink(missing_ok=True)


def say(text: str) -> None:
    sys.stderr.write(f"mpifgm: {printable(text)}\n")  # It is one write, so that ranks' lines do not interleave.
    sys.stderr.flush()
    if text.startswith(_WARNING):
        _unkept.append(" ".join(printable(text.removeprefix(_WARNING)).split()) + "\n")
        keep_warnings_in(_warnings_file)


def keep_warnings_in(file: Path | None) -> None:
    """Those that come before the run has a folder are held until it has."""
    global _warnings_file, _unkept
    _warnings_file = file
    if file and _unkept:
        lines, _unkept = _unkept, []
        with contextlib.suppress(OSError), file.open("a", encoding="utf-8") as opened:
            opened.writelines(lines)


def read_warnings(folder: Path) -> list[str]:
    files = sorted(folder.glob("warnings-rank-*.txt"))
    return list(dict.fromkeys(line for file in files for line in file.read_text("utf-8", "replace").splitlines()))
