"""One rank's parts of the checkpoints. Rank 0 writes its part last, so that one marks a whole set."""

import hashlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from mpifgm import serial
from mpifgm.errors import Refusal
from mpifgm.records.files import replacing

FORMAT = 1
_MAGIC = b"mpifgm checkpoint\n"


class Checkpoints:
    def __init__(self, folder: Path, rank: int) -> None:
        self.folder, self.rank = folder / "checkpoints", rank

    def path(self, number: int) -> Path:
        return self.folder / f"{number}.rank-{self.rank}.ckpt"

    def numbers(self) -> list[int]:
        """Newest first."""
        stems = (path.name.partition(".")[0] for path in self.folder.glob(f"*.rank-{self.rank}.ckpt"))
        return sorted((int(stem) for stem in stems if stem.isdecimal()), reverse=True)

    def intact(self) -> list[int]:
        return [number for number in self.numbers() if self._is_intact(number)]

    def save(self, number: int, state: dict[str, Any]) -> None:
        body = serial.dumps({"format": FORMAT} | state)
        self.folder.mkdir(exist_ok=True)
        with replacing(self.path(number)) as draft, draft.open("wb") as file:
            file.write(_MAGIC + hashlib.sha256(body).digest())
            file.write(body)

    def load(self, number: int) -> dict[str, Any]:
        start = len(_MAGIC) + hashlib.sha256().digest_size
        body = bytearray(self.path(number).stat().st_size - start)
        with self.path(number).open("rb") as file:
            file.seek(start)
            file.readinto(body)
        state = serial.loads(body)
        if state["format"] > FORMAT:
            raise Refusal(f"{self.path(number)} was written by a newer mpifgm. Upgrade to resume this run.")
        return state

    def keep_only(self, numbers: Collection[int]) -> None:
        stale = [self.path(number) for number in self.numbers() if number not in numbers]
        for path in (*stale, *self.folder.glob(f".*.rank-{self.rank}.ckpt.*.part")):
            path.unlink(missing_ok=True)

    def _is_intact(self, number: int) -> bool:
        with self.path(number).open("rb") as file:
            magic, checksum = file.read(len(_MAGIC)), file.read(hashlib.sha256().digest_size)
            return magic == _MAGIC and hashlib.file_digest(file, "sha256").digest() == checksum
