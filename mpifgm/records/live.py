"""How a live run keeps its folder, and how it and its user reach each other, through small files there.

Each start of a run *claims* the folder by creating the next numbered file in `.claims`, which only one job can do. So
no file lock is needed. The status is there only while the run is. A request is a file that the run removes once it has
acted. Warnings stand one to a line, in a file for each rank that gave any.
"""

import contextlib
import json
import math
import os
import secrets
import socket
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from mpifgm.errors import Refusal, RunError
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
RENEWAL_SECONDS = 2.0
_UNRENEWED_SECONDS = 20.0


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


def _claim_path(folder: Path, attempt: int) -> Path:
    return folder / ".claims" / str(attempt)


def next_attempt(folder: Path, logged: int) -> int:
    """The number that a new start would take. Refuses if the last one is still running."""
    names = (path.name for path in (folder / ".claims").glob("*"))
    last = max((int(name) for name in names if name.isdecimal()), default=-1)
    if last >= 0 and _is_held(_claim_path(folder, last)):
        raise _in_use(folder)
    return max(last, logged) + 1


def is_shared(folder: Path, attempt: int, token: str) -> bool:
    """Whether `folder` is the very folder that rank 0 claimed."""
    return _claim_path(folder, attempt).exists() and token in _claim_path(folder, attempt).read_text()


class Claim:
    def __init__(self, folder: Path, attempt: int) -> None:
        self.folder, self.attempt, self.token = folder, attempt, secrets.token_hex(8)
        self._path = _claim_path(folder, attempt)
        owner = {"host": socket.gethostname(), "pid": os.getpid(), "born": psutil.Process().create_time()}
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Refusal(f"Cannot write to {folder} ({error.strerror}). Choose another --out.") from error
        try:
            with self._path.open("x") as file:
                json.dump(owner | {"token": self.token}, file)
        except FileExistsError:
            raise _in_use(folder) from None

    @property
    def is_in_place(self) -> bool:
        return self._path.exists()

    def renew(self) -> None:
        if _claim_path(self.folder, self.attempt + 1).exists():
            raise RunError(f"Another job took over {self.folder} while this one was silent.")
        self._path.touch()

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self._path.with_suffix(".released").touch()


def _in_use(folder: Path) -> Refusal:
    return Refusal(f"{folder} is in use by a job that is still running. Wait for it, or choose another --out.")


def _is_held(path: Path) -> bool:
    if path.with_suffix(".released").exists():
        return False
    with contextlib.suppress(ValueError):  # empty, if its owner has only just created it
        owner = json.loads(path.read_text())
        if owner["host"] == socket.gethostname():
            try:
                process = psutil.Process(owner["pid"])
                return abs(process.create_time() - owner["born"]) < 2 and process.status() != psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return False
    # Clocks differ between hosts, so watch for a renewal instead of trusting the file's age.
    seen, deadline = path.stat().st_mtime_ns, time.monotonic() + _UNRENEWED_SECONDS
    while time.monotonic() < deadline:
        time.sleep(RENEWAL_SECONDS / 4)
        with path.open() as file:  # opening makes NFS fetch the attributes anew
            if os.fstat(file.fileno()).st_mtime_ns != seen:
                return True
    return False
