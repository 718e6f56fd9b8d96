"""Keeping two live jobs out of one folder, without file locks.

Each start of a run creates the next numbered file in `.claims`, which only one job can do.
"""

import contextlib
import json
import os
import secrets
import socket
import time
from pathlib import Path

import psutil

from mpifgm.errors import Refusal, RunError

RENEWAL_SECONDS = 2.0
_STALE_SECONDS = 20.0


def _path(folder: Path, attempt: int) -> Path:
    return folder / ".claims" / str(attempt)


def next_attempt(folder: Path, logged: int) -> int:
    """The number that a new start would take. Refuses if the last one is still running."""
    names = (path.name for path in (folder / ".claims").glob("*"))
    last = max((int(name) for name in names if name.isdecimal()), default=-1)
    if last >= 0 and _is_live(_path(folder, last)):
        raise _in_use(folder)
    return max(last, logged) + 1


def is_shared(folder: Path, attempt: int, token: str) -> bool:
    """Whether `folder` is the very folder that rank 0 claimed."""
    return _path(folder, attempt).exists() and token in _path(folder, attempt).read_text()


class Claim:
    def __init__(self, folder: Path, attempt: int) -> None:
        self.folder, self.attempt, self.token = folder, attempt, secrets.token_hex(8)
        self._path = _path(folder, attempt)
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
        if _path(self.folder, self.attempt + 1).exists():
            raise RunError(f"Another job took over {self.folder} while this one was silent.")
        self._path.touch()

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self._path.with_suffix(".released").touch()


def _in_use(folder: Path) -> Refusal:
    return Refusal(f"{folder} is in use by a job that is still running. Wait for it, or choose another --out.")


def _is_live(path: Path) -> bool:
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
    seen, deadline = path.stat().st_mtime_ns, time.monotonic() + _STALE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(RENEWAL_SECONDS / 4)
        with path.open() as file:  # opening makes NFS fetch the attributes anew
            if os.fstat(file.fileno()).st_mtime_ns != seen:
                return True
    return False
