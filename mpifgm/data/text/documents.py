"""The text in one file: plain text in pieces, or a column of documents, which pyarrow reads."""

import codecs
import contextlib
import io
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO

import pyarrow as pa
from pyarrow import ipc, parquet
from pyarrow import json as arrow_json

from mpifgm.data.text.files import Content
from mpifgm.errors import Refusal

RECORDS = (".jsonl", ".ndjson", ".json", ".parquet", ".pq", ".arrow", ".feather")
_CHUNK = 1 << 20
_LONGEST_LINE = 1 << 28
_ROWS = 256
_CONTROL_CHARACTERS = re.compile(r"[\x01-\x08\x0e-\x1a\x1c-\x1f]")
_MOST_CONTROL = 0.01


def pieces(content: Content, encoding: str) -> Iterator[str]:
    """Each ends with a line, where there is one near, so that a tokenizer sees whole words."""
    remedy = 'Save it as UTF-8, name its encoding in data.encoding, such as "utf-16-le", or remove it.'
    try:
        reader = io.TextIOWrapper(content.file, "utf-8-sig" if encoding == "utf-8" else encoding)
        while text := reader.read(_CHUNK) + reader.readline(_CHUNK):
            start = text[:4096]
            if "\0" in text or len(_CONTROL_CHARACTERS.findall(start)) > 2 + _MOST_CONTROL * len(start):
                raise Refusal(f"{content.name} is binary, or not {encoding.upper()} text. {remedy}")
            yield text
    except UnicodeError as error:
        raise Refusal(f"{content.name} is not {encoding.upper()} text. {remedy}") from error


def holds_documents(content: Content, column: str) -> bool:
    """A .json file may be one that describes a data set, or part of a corpus of code."""
    if content.suffix != ".json":
        return content.suffix in RECORDS
    start = content.file.peek(_CHUNK).removeprefix(codecs.BOM_UTF8).lstrip()  # type: ignore[attr-defined]
    return start.startswith(b'{"') and json.dumps(column).encode() + b":" in start.partition(b"\n")[0]


def documents(content: Content, column: str) -> Iterator[pa.Array]:
    if content.suffix in (".jsonl", ".ndjson", ".json"):
        yield from _json_lines(content, column)
        return
    with _seekable(content.file) as file:
        if content.suffix in (".parquet", ".pq"):
            table = parquet.ParquetFile(file, buffer_size=_CHUNK, pre_buffer=False)
            _check_column(content, column, table.schema_arrow)
            batches = table.iter_batches(_ROWS, columns=[column], use_threads=False)
        else:
            batches = _arrow_batches(file)
        for batch in batches:
            _check_column(content, column, batch.schema)
            for start in range(0, len(batch), _ROWS):
                yield batch[column].slice(start, _ROWS).cast(pa.large_string())


def _json_lines(content: Content, column: str) -> Iterator[pa.Array]:
    schema = pa.schema({column: pa.large_string()})
    parsing = arrow_json.ParseOptions(schema, unexpected_field_behavior="ignore")
    first_line, has_text = b"", False
    while block := content.file.read(_CHUNK) + content.file.readline(_LONGEST_LINE):
        if not (block := block.removeprefix(codecs.BOM_UTF8).strip()):
            continue
        first_line = first_line or block.partition(b"\n")[0]
        try:
            reading = arrow_json.ReadOptions(use_threads=False, block_size=len(block) + 1)
            texts = arrow_json.read_json(pa.BufferReader(block), reading, parsing)[column].combine_chunks()
            texts.validate(full=True)
        except pa.ArrowInvalid as error:
            cause = re.sub(r" in row \d+", "", str(error))
            raise Refusal(
                f"{content.name} is not UTF-8 JSON Lines with text in {column!r} ({cause}). Write one object a line."
            ) from error
        has_text |= texts.null_count < len(texts)
        yield texts
    if first_line and not has_text:
        _check_column(content, column, arrow_json.read_json(pa.BufferReader(first_line)).schema)


def _arrow_batches(file: IO[bytes]) -> Iterator[pa.RecordBatch]:
    """Feather has Arrow's file format, and Hugging Face's datasets its stream format."""
    is_a_file = file.read(6) == b"ARROW1"
    file.seek(0)
    if not is_a_file:
        return iter(ipc.open_stream(file))
    reader = ipc.open_file(file)
    return map(reader.get_batch, range(reader.num_record_batches))


def _check_column(content: Content, column: str, schema: pa.Schema) -> None:
    kinds = {field.name: str(field.type) for field in schema}
    texts = [
        name
        for name, kind in kinds.items()
        if "string" in kind and not kind.startswith(("list", "large_list", "struct"))
    ]
    if column not in texts:
        raise Refusal(
            f"{content.name} has no column {column!r} of text. Name one in data.text_column; it has "
            f"{', '.join(map(repr, texts[:10])) or 'none'}."
        )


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
