"""A corpus, in the forms that people have it, is read whole or is refused."""

import gzip
import io
import json
import os
import random
import resource
import tarfile

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather, ipc, parquet
from tokenizers import Tokenizer, models

from mpifgm import Refusal
from mpifgm.data.config import DataConfig
from mpifgm.data.text import cache, documents
from mpifgm.data.text.reader import Text

DOCUMENTS = ['Ένα "δύο"\nthree\\', "four", "five\n"] * 30
MARKED = "".join(f"{text}\0" for text in DOCUMENTS).encode()
TABLE = pa.table({"id": range(len(DOCUMENTS)), "text": DOCUMENTS})
LINES = "".join(json.dumps({"id": [n], "text": text}) + "\n" for n, text in enumerate(DOCUMENTS)).encode()


def read(path, **keys):
    return Text(path, DataConfig(name="text", path=str(path), **keys))


def written(write):
    write(TABLE, buffer := io.BytesIO())
    return buffer.getvalue()


def as_a_stream(table, file):
    with ipc.new_stream(file, table.schema) as writer:
        writer.write(table)


def archived(members, mode="w"):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        for name, content in members.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


ARRAY = json.dumps([{"text": text} for text in DOCUMENTS], indent=2).encode()
FORMS = {
    "array.json": ARRAY,
    "one-line.json": json.dumps(DOCUMENTS).encode(),
    "nan.jsonl": LINES.replace(b"[7]", b"NaN").replace(b"[8]", b'"eight"'),
    "late.json.gz": gzip.compress(LINES.replace(b"[0]", json.dumps(list(range(9000))).encode())),
    "a.jsonl": LINES,
    "windows.JSONL": b"\xef\xbb\xbf" + LINES.replace(b"}\n", b"}\r\n") + b"\r\n",
    "a.jsonl.gz": gzip.compress(LINES),
    "a.json.gz": gzip.compress(LINES),
    "a.jsonl.zst": pa.compress(LINES, "zstd", asbytes=True),
    "a.parquet": written(parquet.write_table),
    "a.parquet.gz": gzip.compress(written(parquet.write_table)),
    "a.feather": written(feather.write_feather),
    "a.arrow": written(as_a_stream),
    "a.arrow.zst": pa.compress(written(as_a_stream), "zstd", asbytes=True),
    "a.tgz": archived({"part.jsonl": LINES}, "w:gz"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_documents_each_with_its_end(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name])
    assert read(tmp_path / name).tokens.tobytes() == MARKED


def test_a_data_sets_descriptions_are_passed_over_and_that_is_said(tmp_path):
    for name, content in {"README.md": b"About", "info.json": b"{}", "a.jsonl": LINES + b'{"id": 1}\n'}.items():
        (tmp_path / name).write_bytes(content)
    (said,) = read(tmp_path).remarks()
    assert f"1 file, 90 documents and {len(MARKED):,} tokens" in said and "2 other files and 1 row without" in said


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", LINES.replace(b'"text"', b'"body"'), "data.text_column; it has 'body'"),
        ("a.jsonl", LINES[:-9] + b"\n" + LINES, "line 90: this is not JSON"),
        ("a.json", ARRAY[:-2], "ends in the middle"),
        ("a.json.gz", gzip.compress(LINES.replace(b'"text"', b'"body"')), "data.text_column"),
        ("a.tar", archived({"a.jsonl.gz": FORMS["a.jsonl.gz"]}), "Unpack"),
        ("a.parquet", FORMS["a.parquet"][:-20], "damaged"),
        ("a.jsonl.zst", FORMS["a.jsonl.zst"][:-20], "damaged"),
        ("a.txt", "plain words".encode("utf-16-le"), "data.encoding"),
        ("a.txt", bytes(range(256)), "binary"),
        ("a.tar", archived({"a.txt": b"a" * 512, "b.txt": b"b"})[:1024], "damaged"),
        ("a.tar", archived({"a.txt": b"a", "b.txt": b"b"}).replace(b"b.txt", b"c.txt"), "damaged"),
        ("a.bin", np.arange(200, dtype="<i4").tobytes(), "token_bits = 32"),
        ("a.bin", np.arange(200, dtype="<i8").tobytes(), "token_bits = 64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_the_text_that_it_seems_is_refused(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Refusal, match=words):
        read(tmp_path / name)


@pytest.mark.parametrize("kind", ["gz", "xz", "bz2"])
def test_one_flipped_bit_anywhere_in_an_archive_is_noticed(tmp_path, kind):
    books = {f"{n}.txt": "".join(random.Random(n).choices("abc \n", k=20_000)).encode() for n in range(4)}
    whole = archived(books, f"w:{kind}")
    for place in range(1, 8):
        damaged = bytearray(whole)
        damaged[len(whole) * place // 8] ^= 0x10
        (path := tmp_path / f"{place}.tar.{kind}").write_bytes(damaged)
        with pytest.raises(Refusal):
            read(path)


def test_linked_folders_are_read_once_and_a_broken_link_is_refused(tmp_path):
    for name in ("corpus", "elsewhere"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.txt").write_text(name)
    (tmp_path / "corpus/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "corpus")
    assert read(tmp_path / "corpus").tokens.tobytes() == b"corpuselsewhere"
    (tmp_path / "corpus/gone").symlink_to(tmp_path / "unmounted")
    with pytest.raises(Refusal, match="does not exist"):
        read(tmp_path / "corpus")


def test_shards_of_ids_are_one_corpus(tmp_path):
    ids = np.arange(1, 201)
    ids[:70].astype("<i4").tofile(tmp_path / "0.bin")
    np.save(tmp_path / "1.npy", ids[70:])
    x, y = read(tmp_path, token_bits=32, context=8).load(np.arange(24), None).take(np.arange(24))
    assert x.flatten().tolist() == list(range(1, 193)) and (y == x + 1).all()


def test_a_corpus_is_tokenised_again_only_when_it_has_changed(tmp_path, monkeypatch):
    calls, write = [], cache._keep
    monkeypatch.setattr(cache, "_keep", lambda *given: calls.append(1) or write(*given))
    (path := tmp_path / "a.txt").write_text("first")
    assert [read(path).tokens.tobytes() for _ in range(2)] == [b"first"] * 2 and len(calls) == 1
    path.write_text("other")
    assert read(path).tokens.tobytes() == b"other"


def test_records_are_found_wherever_a_piece_of_the_file_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "_CHUNK", 7)
    for name in ("array.json", "one-line.json", "a.jsonl", "late.json.gz"):
        (tmp_path / name).write_bytes(FORMS[name])
        assert read(tmp_path / name).tokens.tobytes() == MARKED


TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"messages": TURNS}, "user: Hi\nassistant: Hello"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}, "user: Hi"),
        ({"conversations": [{"from": "human", "value": "Hi"}]}, "human: Hi"),
        ({"output": "4", "input": "2 + 2", "instruction": "Add"}, "Add\n2 + 2\n4"),
        ({"prompt": "Hi", "completion": "Hello"}, "Hi\nHello"),
    ],
)
def test_fine_tuning_records_are_documents(tmp_path, record, text):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    parquet.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    assert {read(tmp_path / name).tokens.tobytes() for name in ("a.jsonl", "a.parquet")} == {f"{text}\0".encode()}


def test_a_flipped_bit_in_a_parquet_page_is_noticed(tmp_path):
    plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    parquet.write_table(TABLE, path := tmp_path / "a.parquet", write_page_checksum=True, **plain)
    path.write_bytes(path.read_bytes().replace(b"four", b"fous", 1))
    with pytest.raises(Refusal, match="damaged"):
        read(path)


@pytest.mark.parametrize("end", ["<stop>", {"content": "<stop>"}])
def test_a_document_ends_with_the_token_that_the_tokenizers_config_names(tmp_path, end):
    tokenizer = Tokenizer(models.WordLevel({"word": 0, "</s>": 1, "<stop>": 2}, "word"))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": end}))
    (tmp_path / "a.jsonl").write_text('{"text": "word"}')
    assert read(tmp_path / "a.jsonl", tokenizer=str(tmp_path / "tokenizer.json")).tokens.tolist() == [0, 2]


@pytest.fixture
def kept(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "a.jsonl").write_bytes(LINES)
    return lambda: sorted(file for file in (tmp_path / "cache").rglob("*.*") if file.suffix != ".lock")


@pytest.mark.parametrize("harm", ["the ids are cut", "the counts are cut", "a kill before the counts"])
def test_a_cache_that_is_not_whole_is_made_again(tmp_path, kept, harm):
    read(tmp_path / "a.jsonl")
    ids, counts = kept()
    counts.unlink() if "kill" in harm else os.truncate(ids if "ids" in harm else counts, 20)
    assert read(tmp_path / "a.jsonl").tokens.tobytes() == MARKED and kept() == [ids, counts]


def test_a_full_disk_is_named_and_leaves_nothing(tmp_path, kept):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(Refusal, match="Cannot keep the tokens.*XDG_CACHE_HOME"):
            read(tmp_path / "a.jsonl")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not kept()
