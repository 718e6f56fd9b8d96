"""The warnings that a run has given, one to a line, in a file for each rank that gave any."""

import contextlib
from pathlib import Path


class Warnings:
    """It holds those that come before the run has a folder."""

    def __init__(self) -> None:
        self._file: Path | None = None
        self._unwritten: list[str] = []

    def keep_in(self, folder: Path | None, rank: int = 0) -> None:
        self._file = folder / f"warnings-rank-{rank}.txt" if folder else None
        self._write()

    def add(self, text: str) -> None:
        self._unwritten.append(" ".join(text.split()))
        self._write()

    def _write(self) -> None:
        if self._file and self._unwritten:
            lines, self._unwritten = self._unwritten, []
            with contextlib.suppress(OSError), self._file.open("a", encoding="utf-8") as file:
                file.writelines(f"{line}\n" for line in lines)


def read(folder: Path) -> list[str]:
    files = sorted(folder.glob("warnings-rank-*.txt"))
    return list(dict.fromkeys(line for file in files for line in file.read_text("utf-8", "replace").splitlines()))
