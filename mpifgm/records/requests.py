"""What a user asks of a live run, through its folder. A request is a file, which the run removes once it has acted."""

import math
import time
from pathlib import Path

from mpifgm.errors import Refusal
from mpifgm.records import status

STOP, EXPORT = ".stop", ".export"
EXPORTED_FILE = "shared-model.safetensors"
_POLL_SECONDS = 0.1


def ask(folder: Path, request: str, deadline: float = math.inf) -> bool:
    """Waits for the run to act. False if it is not running, or ends first."""
    if not status.is_live(folder):
        return False
    try:
        (folder / request).touch()
    except OSError as error:
        raise Refusal(f"Cannot write to {folder} ({error.strerror}). Run this as the user who started it.") from error
    try:
        while is_asked(folder, request) and status.is_live(folder) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return not is_asked(folder, request)
    finally:
        answer(folder, request)


def wait_for_the_end(folder: Path, deadline: float) -> None:
    while status.is_live(folder) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def is_asked(folder: Path, request: str) -> bool:
    return (folder / request).exists()


def answer(folder: Path, request: str) -> None:
    (folder / request).unlink(missing_ok=True)
