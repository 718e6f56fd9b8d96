"""The text in one file: plain text in pieces, or records that each hold a document."""

import codecs
import contextlib
import io
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
from pyarrow import ipc, parquet

from mpifgm.data.text.files import Content
from mpifgm.errors import Refusal

JSON = (".jsonl", ".ndjson", ".json")
RECORDS = (*JSON, ".parquet", ".pq", ".arrow", ".feather")
# A record that lacks data.text_column may have a document in the first of these groups of fields that it has.
_FORMS = (("messages",), ("conversations",), ("prompt", "completion"), ("instruction", "output"))
_FIELDS = ("system", "messages", "conversations", "prompt", "instruction", "input", "completion", "output")
_CHUNK, _LONGEST_RECORD, _ROWS = 1 << 20, 1 << 28, 256
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")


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
