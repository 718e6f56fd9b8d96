"""The files of a corpus, through linked folders, archives and compression. Whatever is damaged is refused."""

import bz2
import gzip
import io
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple, Self

import pyarrow as pa

from mpifgm.errors import Refusal

DAMAGE = (OSError, EOFError, tarfile.TarError, zlib.error, lzma.LZMAError, pa.ArrowException)
_CHUNK = 1 << 20
_SHORTHANDS = {".tgz": ".gz", ".tbz2": ".bz2", ".txz": ".xz"}


def _unzstd(file: IO[bytes]) -> IO[bytes]:
    return io.BufferedReader(pa.CompressedInputStream(file, "zstd"))


_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _unzstd,
    ".zstd": _unzstd,
}


class Content(NamedTuple):
    name: str  # This is for messages.
    suffix: str
    file: IO[bytes]


def listed(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """In name order. A link is followed unless it leads back to a folder `above`."""
    if not path.exists():
        raise Refusal(f"{path} is a link to {path.readlink()}, which does not exist. Mend or remove it.")
    if not path.is_dir():
        yield path
    elif path.resolve() not in above:
        for entry in sorted(entry for entry in path.iterdir() if not _is_hidden(PurePath(entry.name))):
            yield from listed(entry, (*above, path.resolve()))


def inner_suffix(name: PurePath) -> str:
    """What a file holds once it is decompressed."""
    suffix = name.suffix.lower()
    if suffix in _SHORTHANDS:
        return ".tar"
    return name.with_suffix("").suffix.lower() if suffix in _DECOMPRESSORS else suffix


def contents(name: str, file: IO[bytes]) -> Iterator[Content]:
    """The file itself, or each of an archive's members."""
    outer, inner = PurePath(name).suffix.lower(), inner_suffix(PurePath(name))
    if decompress := _DECOMPRESSORS.get(_SHORTHANDS.get(outer, outer)):
        file = decompress(file)
    if inner != ".tar":
        yield Content(name, inner, file)
        return
    with tarfile.open(fileobj=file, mode="r|*", tarinfo=_StrictHeader) as archive:
        for member in archive:
            if member.isfile() and not _is_hidden(PurePath(member.name)) and (held := archive.extractfile(member)):
                if (suffix := PurePath(member.name).suffix.lower()) in (".tar", *_SHORTHANDS, *_DECOMPRESSORS):
                    raise Refusal(f"{name} holds the packed file {member.name}. Unpack {name}, and name that folder.")
                yield Content(f"{name}/{member.name}", suffix, held)
    while file.read(_CHUNK):  # A compressed file's checksum comes last.
        pass


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(str(error)) from error


def _is_hidden(path: PurePath) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts) or path.name in ("Thumbs.db", "desktop.ini")
