"""One rank's parts of the checkpoints. Rank 0 writes its part last, so that one marks a whole set.

Layout: a magic line, the SHA-256 of all that follows, the state's length, the state, and a site's tensors.
"""

import functools
import hashlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from mpifgm import serial
from mpifgm.errors import Refusal
from mpifgm.migrations.checkpoints import FORMAT, upgraded
from mpifgm.records.files import replacing

_MAGIC = b"mpifgm checkpoint\n"
_LENGTH_AT = len(_MAGIC) + hashlib.sha256().digest_size
_STATE_AT = _LENGTH_AT + 8
Getter = Callable[[], Any]
Restorer = Callable[[Any], object]


class Saveable(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


class Registry:
    """What a checkpoint holds. Each part registers its own state under a name, and is restored as it does so.

    A resume is *whole* if every rank goes on exactly where it was. Otherwise the round that was under way is dropped.
    """

    def __init__(self, stored: Mapping[str, Any] | None = None, is_whole: bool = False) -> None:
        self.stored, self.is_whole = stored or {}, is_whole
        self._getters: dict[str, Getter] = {}

    def register(self, name: str, get: Getter, restore: Restorer | None = None, of_the_round: bool = False) -> None:
        self._getters[name] = get
        if restore and name in self.stored and (self.is_whole or not of_the_round):
            restore(self.stored[name])

    def state_dict(self) -> dict[str, Any]:
        return {name: get() for name, get in self._getters.items()}


class Checkpoints:
    """A site's files go by its number, and those of its further ranks by their `member` numbers too."""

    def __init__(self, folder: Path, site: int, member: int = 0) -> None:
        self.folder, self._owner = folder / "checkpoints", f"{site}-{member}" if member else site

    def path(self, number: int) -> Path:
        return self.folder / f"{number}.rank-{self._owner}.ckpt"

    def numbers(self) -> list[int]:
        """Newest first."""
        stems = (path.name.partition(".")[0] for path in self.folder.glob(f"*.rank-{self._owner}.ckpt"))
        return sorted((int(stem) for stem in stems if stem.isdecimal()), reverse=True)

    @functools.cached_property
    def intact(self) -> list[int]:
        """Newest first, as of the first call, which reads each file whole."""
        return [number for number in self.numbers() if self._is_intact(number)]

    @functools.cached_property
    def newest(self) -> dict[str, Any]:
        """Its state without its tensors, which is empty if there is no checkpoint."""
        return self.load(self.intact[0]) if self.intact else {}

    def save(self, number: int, state: dict[str, Any], append: Callable[[BinaryIO], None] | None = None) -> None:
        self.folder.mkdir(exist_ok=True)
        with replacing(self.path(number)) as draft, draft.open("w+b") as file:
            file.seek(_STATE_AT)
            serial.dump({"format": FORMAT} | state, file)
            length = file.tell() - _STATE_AT
            if append:
                append(file)
            file.seek(_LENGTH_AT)
            file.write(length.to_bytes(_STATE_AT - _LENGTH_AT, "little"))
            file.seek(_LENGTH_AT)
            checksum = hashlib.file_digest(file, "sha256").digest()
            file.seek(0)
            file.write(_MAGIC + checksum)

    def load(self, number: int, read_appendix: Callable[[BinaryIO], Any] | None = None) -> dict[str, Any]:
        with self.path(number).open("rb") as file:
            file.seek(_LENGTH_AT)
            body = bytearray(int.from_bytes(file.read(_STATE_AT - _LENGTH_AT), "little"))
            file.readinto(body)
            state = serial.loads(body)
            if state["format"] > FORMAT:
                raise Refusal(f"{self.path(number)} was written by a newer mpifgm. Upgrade to resume this run.")
            return upgraded(state | (read_appendix(file) if read_appendix else {}))

    def keep_only(self, numbers: Collection[int]) -> None:
        stale = [self.path(number) for number in self.numbers() if number not in numbers]
        for path in (*stale, *self.folder.glob(f".*.rank-{self._owner}.ckpt.*.part")):
            path.unlink(missing_ok=True)

    def _is_intact(self, number: int) -> bool:
        with self.path(number).open("rb") as file:
            magic, checksum = file.read(len(_MAGIC)), file.read(hashlib.sha256().digest_size)
            return magic == _MAGIC and hashlib.file_digest(file, "sha256").digest() == checksum
