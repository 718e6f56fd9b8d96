"""The small file that `mpifgm status` reads. It is there only while the run is."""

import contextlib
import json
import os
import socket
import time
from pathlib import Path
from typing import Any

import psutil

FILE = "status.json"
SECONDS = 1.0  # It is written this often.
STALE_SECONDS = 30


def write(folder: Path, status: dict[str, Any]) -> None:
    owner = {"written": time.time(), "host": socket.gethostname(), "pid": os.getpid()}
    with contextlib.suppress(OSError):  # The log notices a full disk.
        draft = folder / f".{FILE}"
        draft.write_text(json.dumps(owner | status))
        draft.replace(folder / FILE)


def remove(folder: Path) -> None:
    with contextlib.suppress(OSError):
        (folder / FILE).unlink()


def read(folder: Path) -> dict[str, Any] | None:
    """None if there is none, or if it was left by a process on this host that has been killed."""
    try:
        status = json.loads((folder / FILE).read_text())
    except (OSError, ValueError):
        return None
    is_here = status.get("host") == socket.gethostname()
    if is_here and not psutil.pid_exists(status["pid"]):
        return None
    return status | {"age": max(0.0, time.time() - status["written"]), "is_here": is_here}


def is_live(folder: Path) -> bool:
    status = read(folder)
    return bool(status and (status["is_here"] or status["age"] < STALE_SECONDS))


def seconds_left(done: int, total: int | None, first: int, seconds: float) -> float | None:
    """The batches from `first` to `done` have taken `seconds`."""
    return max(0, total - done) * seconds / (done - first) if total and done > first else None
