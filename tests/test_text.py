"""Text as users have it, and the language model that learns from it."""

import io
import math
import tarfile

import numpy as np
import pytest
import torch
from support import simulate, simulator
from tokenizers import Tokenizer, models, pre_tokenizers

import mpifgm
from mpifgm import config as configs
from mpifgm.data.base import Reader
from mpifgm.data.config import DataConfig
from mpifgm.data.source import Source
from mpifgm.runtime.drivers.simulator import Simulator

WORDS = ["the", "café", "opens", "at", "noon", "and", "closes", "late"]
TEXT = "".join(" ".join(np.roll(WORDS, line % 5)) + "\n" for line in range(400))
TINY = "data.name=text model.name=gpt model.hidden=32 model.heads=2 model.depth=1 data.context=16"


def examples(path, rank=1, sites=1, **keys):
    config = DataConfig(name="text", path=str(path), context=16, batch_size=10**6, **keys)
    source = Source(config, 0, rank, sites)
    return source.stream(Reader.agree({1: source.summary()}, config)).batch(0)


def archive(path):
    with tarfile.open(path, "w:bz2") as file:
        for name, content in (("books/a.txt", TEXT.encode()), ("books/._a.txt", b"\xff")):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            file.addfile(member, io.BytesIO(content))


def folder(path):
    (path / "more").mkdir(parents=True)
    for name, text in (("a.txt", TEXT[:999]), ("more/b.txt", TEXT[999:]), (".DS_Store", "stray")):
        (path / name).write_text(text, "utf-8")


FORMS = {
    "windows.txt": lambda path: path.write_text(TEXT, "utf-8-sig", newline="\r\n"),
    "books.tar.bz2": archive,
    "books": folder,
    "ids.npy": lambda path: np.save(path, np.array(list(TEXT.encode()))),
    "ids.bin": lambda path: np.array(list(TEXT.encode()), "<u2").tofile(path),
}


@pytest.fixture
def book(tmp_path):
    (tmp_path / "book.txt").write_text(TEXT, "utf-8")
    return tmp_path / "book.txt"


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_text_gives_the_same_examples(tmp_path, book, name):
    FORMS[name](tmp_path / name)
    (x, y), (clean, _) = examples(tmp_path / name), examples(book)
    assert torch.equal(x, clean) and torch.equal(x[:, 1:], y[:, :-1])


def test_each_site_has_its_own_share_and_none_is_held_out_text(tmp_path):
    np.save(path := tmp_path / "ids.npy", np.arange(16 * 100 + 1))
    firsts = [set(examples(path, rank, 3, vocabulary=2000)[0][:, 0].tolist()) for rank in (1, 2, 3)]
    assert sum(map(len, firsts)) == len(set.union(*firsts)) == 95


def test_a_tokenizer_file_sets_the_ids_and_the_vocabulary(tmp_path, book, out):
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "the"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(file := str(tmp_path / "tokenizer.json"))
    run = simulate(out, f"{TINY} data.path={book} data.tokenizer={file}")
    assert mpifgm.load(out).model(torch.zeros(1, 5, dtype=int)).shape == (1, 5, len(WORDS))
    assert run.summary()["metrics"]["perplexity"] < 2


@pytest.mark.parametrize(
    ("name", "content", "words", "message"),
    [
        ("a.txt", TEXT.encode("latin-1"), "", "a.txt is not UTF-8"),
        ("a.txt", b"forty bytes are too few for three sites.", "", "less than one example"),
        ("a.txt", b"", "", "less than one example"),
        ("a.bin", np.arange(300, dtype="<u2").tobytes(), "", "token 257 has the id 256, beyond the vocabulary"),
        ("a.txt", TEXT.encode(), "data.tokenizer=gpt2", "gpt2 is not a file"),
        ("a.tar.gz", TEXT.encode(), "", "cannot be read"),
    ],
    ids=["encoding", "short", "empty", "ids", "tokenizer", "archive"],
)
def test_bad_text_is_refused_before_training(tmp_path, out, capsys, name, content, words, message):
    (tmp_path / name).write_bytes(content)
    assert simulator(out, f"{TINY} data.path={tmp_path / name} {words}").run() == 2
    assert message in capsys.readouterr().err and not out.exists()


@pytest.mark.parametrize("sites", [3, 9])
@pytest.mark.slow
def test_the_preset_learns_on_a_thousandth_of_ddps_bytes_if_asked(book, out, sites):
    words = f"data.path={book} data.context=16 model.depth=1 stop.batches={sites * 100} threads=1 evaluation.every=0"
    assert Simulator(configs.load("gpt", [*words.split(), "sync.saving=1000"]), out, sites).run() == 0
    summary = mpifgm.Run(out).summary()
    assert summary["metrics"]["perplexity"] == pytest.approx(math.exp(summary["loss"])) and summary["loss"] < 1
    assert 1000 * (summary["bytes_up"] + summary["bytes_down"]) < 4 * (sites - 1) * summary["parameters"] * 100
