"""A run's files: version 3 of the log format, which docs/logs.md explains, and writing a file whole or not at all.

A site that dialled in is given an *excerpt* of rank 0's log at the end, so that its own folder is a run's. It has the
run's course and its pooled results, and of the results by site only that site's own.
"""

import errno
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mpifgm.errors import Refusal
from mpifgm.migrations.metadata import upgraded_about

FORMAT = 3  # Version 1 had no metrics table, and version 2 no by_site.
CONFIG_FILE = "config.toml"
TRAINING_LOSS = "training_loss"  # A metric of this name is the loss of a batch.
LONGEST_METRIC_NAME = 64  # bytes
BYTE_COLUMNS = ("bytes_up", "bytes_down", "bytes_peer", "bytes_control", "bytes_runtime")
TIME_COLUMNS = ("compute_seconds", "transfer_seconds", "wait_seconds")
TIME_EVENTS = ("computing", "exchanging", "idle")  # Rank 0 notes each site's totals of those three.
_FLUSH_SECONDS = 2.0
_FLUSH_ROWS = 4096
_HEADROOM = 1 << 20
Excerpt = dict[str, bytes]

_EXCERPT_ROWS = 40
_EXCERPT_EVENTS = (b"joined", b"lost", b"kept", b"validation", b"waiting", b"starved", b"fed")


def _table(**columns: str) -> np.dtype:
    return np.dtype(list(columns.items()))


_TIMES = dict.fromkeys(TIME_COLUMNS, "f8")

TABLES = {
    "batches": _table(
        batch="i8", seconds="f8", round="i8", examples="i4", loss="f4", accuracy="f4", shared_accuracy="f4",
        monitored="f8", **_TIMES,
    ),
    "progress": _table(
        seconds="f8", train_seconds="f8", batches="i8", rounds="i8", subrounds="i8", rebalances="i8",
        **dict.fromkeys(BYTE_COLUMNS, "i8"), prequential_accuracy="f8", shared_prequential_accuracy="f8",
        training_loss="f8", **_TIMES,
    ),
    "events": _table(seconds="f8", batches="i8", round="i8", kind="S12", value="f8", threshold="f8", site="i4"),
    "evaluations": _table(seconds="f8", batches="i8", round="i8", bytes_total="i8", accuracy="f8", loss="f8"),
    "metrics": _table(seconds="f8", batches="i8", site="i4", name=f"S{LONGEST_METRIC_NAME}", value="f8"),
    "by_site": _table(seconds="f8", batches="i8", site="i4", name=f"S{LONGEST_METRIC_NAME}", value="f8"),
    "messages": _table(peer="i4", sent="?", message="S16", kind="S8", count="i8", bytes="i8"),
    "outcome": _table(seconds="f8", status="S12", reason="S1000"),
}  # fmt: skip

_NAME = re.compile(r"rank-(\d+)(?:\.(\d+))?\.h5")


def log_path(folder: Path, rank: int, attempt: int) -> Path:
    """Each start of a run writes new files, so that a killed one's are never opened for writing."""
    return folder / (f"rank-{rank}.{attempt}.h5" if attempt else f"rank-{rank}.h5")


def find_logs(folder: Path) -> dict[int, dict[int, Path]]:
    """Paths by rank and attempt."""
    found: dict[int, dict[int, Path]] = {}
    for path in folder.glob("rank-*.h5"):
        if match := _NAME.fullmatch(path.name):
            found.setdefault(int(match[1]), {})[int(match[2] or 0)] = path
    return found


@contextmanager
def open_log(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r", swmr=True, locking=False) as file:
            if file.attrs["format"] > FORMAT:
                raise Refusal(f"{path} was written by a newer mpifgm. Upgrade to read it.")
            yield file
    except (OSError, KeyError) as error:
        raise Refusal(f"{path} is not a readable mpifgm log ({error}). Copy it again, or remove it.") from error


def about(file: h5py.File) -> dict[str, Any]:
    return upgraded_about(json.loads(file.attrs["about"]))


def last_log(folder: Path, rank: int | None = None) -> Path | None:
    """Of the last start, at that rank or at the lowest that has any here."""
    found = find_logs(folder)
    logs = found.get(min(found, default=0) if rank is None else rank)
    return logs[max(logs)] if logs else None


def last_about(folder: Path, rank: int) -> dict[str, Any]:
    """What the rank's last start in this folder has noted, if there was one."""
    if not (log := last_log(folder, rank)):
        return {}
    with open_log(log) as file:
        return about(file)


def last_row(file: h5py.File, table: str) -> dict[str, Any]:
    if not len(file[table]):
        return {}
    row = file[table][-1]
    values = (row[name] for name in row.dtype.names)
    plain = (value.decode(errors="replace") if isinstance(value, np.bytes_) else value.item() for value in values)
    return dict(zip(row.dtype.names, plain, strict=True))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which then takes the place of `path`."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_whole(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, "utf-8")


class Log:
    """One rank's. It is readable while it is written, and after a kill, up to the last flush."""

    def __init__(self, folder: Path, rank: int, attempt: int, about: dict[str, Any]) -> None:
        self._folder, self.about = folder, about
        self._check_room()
        path = log_path(folder, rank, attempt)
        draft = path.with_suffix(".part")
        # SWMR orders its writes so that the file is whole at every moment. Network file systems lack locks.
        self._file = h5py.File(draft, "w", libver=("v110", "v110"), locking=False, rdcc_nbytes=0)
        self._file.attrs.update(format=FORMAT, rank=rank, attempt=attempt, about=json.dumps(about))
        self._tables = {
            name: self._file.create_dataset(name, (0,), dtype, maxshape=(None,), chunks=(8192 // dtype.itemsize,))
            for name, dtype in TABLES.items()
        }
        self._file.swmr_mode = True
        draft.replace(path)
        self._pending: dict[str, list[tuple[Any, ...]]] = {name: [] for name in TABLES}
        self._flushed_at = time.monotonic()

    def add(self, table: str, *row: Any) -> None:
        self._pending[table].append(row)
        if len(self._pending[table]) >= _FLUSH_ROWS:
            self.flush()
        self.flush_if_due()

    def flush_if_due(self) -> None:
        if time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> dict[str, int]:
        """Returns how many rows each table now has."""
        self._flushed_at = time.monotonic()
        for name, rows in self._pending.items():
            if rows:
                self._check_room()
                table = self._tables[name]
                start = len(table)
                table.resize((start + len(rows),))
                table[start:] = np.array(rows, TABLES[name])
                table.flush()
                rows.clear()
        return {name: len(table) for name, table in self._tables.items()}

    def rows(self, table: str) -> np.ndarray:
        self.flush()
        return self._tables[table][:]

    def close(self, seconds: float, status: str, reason: str) -> None:
        try:
            self.flush()  # the outcome is last, so that a run never looks ended before its rows are there
            self._pending["outcome"].append((seconds, status, reason.encode()))
            self.flush()
        finally:
            self._file.close()

    def _check_room(self) -> None:
        """HDF5 cannot undo a write that fails half-way, so stop before the disk is quite full."""
        if shutil.disk_usage(self._folder).free < _HEADROOM:
            raise OSError(errno.ENOSPC, "No space left on device", str(self._folder))


def excerpt_for(site: int, table: Callable[[str], np.ndarray]) -> Excerpt:
    progress, events, metrics, by_site = map(table, ("progress", "events", "metrics", "by_site"))
    savings = np.cumsum(events["kind"] == b"saving")
    is_saving = (events["kind"] == b"saving") & (savings % max(1, savings.max(initial=0) // _EXCERPT_ROWS) == 0)
    is_of_note = np.isin(events["kind"], _EXCERPT_EVENTS) | np.char.startswith(events["kind"], b"by ")
    rows = {
        "progress": progress[:: -max(1, len(progress) // _EXCERPT_ROWS)][::-1],
        "evaluations": table("evaluations")[-_EXCERPT_ROWS:],
        "events": events[is_saving | is_of_note],
        "metrics": metrics[metrics["site"] == 0],
        "by_site": by_site[by_site["site"] == site],
    }
    return {name: part.astype(TABLES[name]).tobytes() for name, part in rows.items()}


def write_excerpt(
    folder: Path, excerpt: Excerpt, about: dict[str, Any], own: dict[str, list[Any]], reason: str
) -> None:
    """`own` has rows that the site adds itself, such as scores that it has kept private."""
    log = Log(folder, 0, 0, about)
    for name, dtype in TABLES.items():
        for row in (*np.frombuffer(excerpt.get(name, b""), dtype).tolist(), *own.get(name, ())):
            log.add(name, *row)
    log.close(0.0, "finished", reason)
