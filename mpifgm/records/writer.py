"""One rank's log. It is readable while it is written, and after a kill, up to the last flush."""

import errno
import json
import shutil
import time
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mpifgm.records.files import FORMAT, TABLES, log_path

_FLUSH_SECONDS = 2.0
_FLUSH_ROWS = 4096
_HEADROOM = 1 << 20


class Log:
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
