"""Reading one log file, and writing any file so that it appears whole or not at all."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mpifgm.errors import Refusal
from mpifgm.migrations.logs import upgraded
from mpifgm.records.schema import FORMAT, find_logs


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
    return upgraded(json.loads(file.attrs["about"]))


def last_about(folder: Path, rank: int) -> dict[str, Any]:
    """What the rank's last start in this folder has noted, if there was one."""
    if not (logs := find_logs(folder).get(rank)):
        return {}
    with open_log(logs[max(logs)]) as file:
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
