"""The text of a corpus: plain text in pieces, or records that each hold a document.

Files are found through linked folders, archives and compression. Whatever is damaged is refused.
"""

import bz2
import codecs
import contextlib
import gzip
import io
import json
import lzma
import re
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple, Self

import pyarrow as pa
from pyarrow import ipc, parquet

from mpifgm.errors import Refusal

DAMAGE = (OSError, EOFError, tarfile.TarError, zlib.error, lzma.LZMAError, pa.ArrowException)
_SHORTHANDS = {".tgz": ".gz", ".tbz2": ".bz2", ".txz": ".xz"}
JSON = (".jsonl", ".ndjson", ".json")
RECORDS = (*JSON, ".parquet", ".pq", ".arrow", ".feather")
# A record that lacks data.text_column may have a document in the first of these groups of fields that it has.
_FORMS = (("messages",), ("conversations",), ("prompt", "completion"), ("instruction", "output"))
_FIELDS = ("system", "messages", "conversations", "prompt", "instruction", "input", "completion", "output")
_CHUNK, _LONGEST_RECORD, _ROWS = 1 << 20, 1 << 28, 256
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")


def _unzstd(file: IO[bytes]) -> IO[bytes]:
    return io.BufferedReader(pa.CompressedInputStream(file, "zstd"))


_DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DECOMPRESSORS |= dict.fromkeys((".zst", ".zstd"), _unzstd)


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


def pieces(content: Content, encoding: str) -> Iterator[str]:
    """Each ends with a line, where there is one near, so that a tokenizer sees whole words."""
    decoder = codecs.getincrementaldecoder("utf-8-sig" if encoding == "utf-8" else encoding)()
    newlines, file = io.IncrementalNewlineDecoder(decoder, translate=True), content.file
    try:
        while block := file.read(_CHUNK) + file.readline(_CHUNK):
            if "\0" in (text := newlines.decode(block)):
                raise UnicodeError
            yield text
        yield newlines.decode(b"", final=True)
    except UnicodeError as error:
        raise Refusal(
            f"{content.name} is not {encoding.upper()} text, and may be binary. Save it as UTF-8, name its encoding in "
            'data.encoding, such as "utf-16-le", or remove it.'
        ) from error


def records(content: Content, column: str, encoding: str) -> Iterator[list[Any]]:
    if content.suffix in JSON:
        yield from _json_records(content, encoding)
        return
    with _seekable(content.file) as file:
        if content.suffix in (".parquet", ".pq"):
            table = parquet.ParquetFile(file, buffer_size=_CHUNK, pre_buffer=False, page_checksum_verification=True)
            batches = table.iter_batches(_ROWS, columns=_wanted(table.schema_arrow, column), use_threads=False)
        else:
            batches = _arrow_batches(file)
        for batch in batches:
            for start in range(0, len(batch), _ROWS):
                yield batch.select(_wanted(batch.schema, column)).slice(start, _ROWS).to_pylist()


def document_in(record: Any, column: str) -> str | None:
    if not isinstance(record, dict):
        return _text_of(record) or None
    if column in record:
        return value if isinstance(value := record[column], str) else _text_of(value) or None
    if any(all(field in record for field in form) for form in _FORMS):
        return _text_of([record.get(field) for field in _FIELDS]) or None
    return None


def _text_of(value: Any) -> str:
    """A chat has a line for each turn, which begins with who speaks."""
    if isinstance(value, list):
        return "\n".join(filter(None, map(_text_of, value)))
    if isinstance(value, dict):
        speaker = value.get("role") or value.get("from")
        said = _text_of(value.get("content") or value.get("value") or value.get("text"))
        return f"{speaker}: {said}" if speaker and said else said
    return value if isinstance(value, str) else ""


def _json_records(content: Content, encoding: str) -> Iterator[list[Any]]:
    """They may stand one to a line, or in one array, which is never held whole."""
    decode, rest, depth, line = json.JSONDecoder().raw_decode, "", 0, 1
    skip: Any = _BETWEEN_RECORDS.match
    for piece in pieces(content, encoding):
        text, at, found = rest + piece, 0, []
        if piece and len(piece) < len(rest) < _LONGEST_RECORD and len(text).bit_length() == len(rest).bit_length():
            rest = text  # A long record is tried again only when the text has doubled.
            continue
        try:
            while True:
                between = skip(text, at)[0]
                at, depth = at + len(between), depth + between.count("[") - between.count("]")
                if at == len(text):
                    break
                record, at = decode(text, at)
                found.append(record)
        except (ValueError, RecursionError) as error:
            where = getattr(error, "pos", at)
            may_go_on = piece and (not text.endswith("\n") or not text[where:].strip())
            if not may_go_on or len(text) - at > _LONGEST_RECORD:
                line += text.count("\n", 0, where)
                fault = getattr(error, "msg", "it is too deep or too long")
                raise Refusal(f"{content.name}, line {line}: this is not JSON ({fault}). Correct it.") from error
        rest, line = text[at:], line + text.count("\n", 0, at)
        yield found
    if rest or depth:
        raise Refusal(f"{content.name} ends in the middle of its JSON. Copy it again.")


def _wanted(schema: pa.Schema, column: str) -> list[str]:
    """Where the text is not to be found, all columns are read, so that the refusal can name them."""
    return [column] if column in schema.names else [name for name in schema.names if name in _FIELDS] or schema.names


def _arrow_batches(file: IO[bytes]) -> Iterator[pa.RecordBatch]:
    """Feather has Arrow's file format, and Hugging Face's datasets its stream format, under the same suffix."""
    is_a_file = file.read(6) == b"ARROW1"
    file.seek(0)
    if not is_a_file:
        return iter(ipc.open_stream(file))
    reader = ipc.open_file(file)
    return map(reader.get_batch, range(reader.num_record_batches))


@contextlib.contextmanager
def _seekable(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """These formats are read from their end, so a compressed one is unpacked first."""
    if isinstance(getattr(file, "raw", None), io.FileIO):
        yield file
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.seek(0)
        yield copy
