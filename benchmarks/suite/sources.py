"""The suite's data. Each function gives the training examples and the held-out ones, as pairs of tensors."""

import collections
import functools
import gzip
import os
import re
import sysconfig
import tarfile
import zlib
from pathlib import Path

import numpy as np
import torch

Examples = tuple[torch.Tensor, torch.Tensor]
Split = tuple[Examples, Examples]

DATA = Path(os.environ.get("MPIFGM_DATA", "data"))
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "mpifgm-suite")
FASHION = Path(os.environ.get("MPIFGM_FASHION", "/usr/share/datasets/fashion-mnist"))
CONTEXT = 32
CORPORA = ("novels", "python", "headers", "metadata")
_CORPUS_BYTES = 3_000_000
_HELD_OUT = 2000


@functools.cache
def books() -> list[bytes]:
    """The novels, unpacked once because bzip2 is slow."""
    folder = CACHE / "novels"
    if not folder.exists():
        with tarfile.open(DATA / "novels.tar.bz2") as archive:
            archive.extractall(folder, filter="data")
    return [file.read_bytes() for file in sorted(folder.rglob("*.txt"))]


@functools.cache
def corpus(name: str) -> bytes:
    """English novels, Python's standard library, torch's C++ headers, or the descriptions of installed packages."""
    if name == "novels":
        return b"".join(book[20_000:60_000] for book in books())[:_CORPUS_BYTES]
    files = {
        "python": Path(sysconfig.get_path("stdlib")).glob("*.py"),
        "headers": Path(torch.__file__).parent.glob("include/c10/**/*.h"),
        "metadata": Path(sysconfig.get_path("purelib")).glob("*.dist-info/METADATA"),
    }[name]
    return b"".join(file.read_bytes() for file in sorted(files))[:_CORPUS_BYTES]


def text(name: str) -> Split:
    tokens = torch.frombuffer(bytearray(corpus(name)), dtype=torch.uint8).long()
    windows = tokens.unfold(0, CONTEXT + 1, CONTEXT)
    return split(windows[:, :-1], windows[:, 1:], 512)


def images(name: str, side: int = 14) -> Split:
    """MNIST or Fashion-MNIST, shrunk to `side` pixels."""
    folder = FASHION if name == "fashion" else DATA / "MNIST" / "raw"
    parts = []
    for part, count in (("train", 60_000), ("t10k", 10_000)):
        pixels = _idx(folder / f"{part}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)[:count]
        x = torch.nn.functional.interpolate(pixels / 255, side, mode="area")
        parts.append(((x - 0.2) / 0.3, _idx(folder / f"{part}-labels-idx1-ubyte.gz", 8)[:count].long()))
    return parts[0], parts[1]


def passages(first_book: int, vocabulary: int = 4096, length: int = 48) -> Split:
    """Passages of hashed words from twenty novels. The label is the novel."""
    rows, labels = [], []
    for label, book in enumerate(books()[first_book : first_book + 20]):
        words = [zlib.crc32(word) % vocabulary for word in re.findall(rb"[a-z]+", book[:400_000].lower())]
        rows.append(torch.tensor(words).unfold(0, length, length))
        labels.append(torch.full((len(rows[-1]),), label))
    return split(torch.cat(rows), torch.cat(labels), 2 * _HELD_OUT)


def words(vocabulary: int = 2048) -> Split:
    """Forty novels as words and punctuation. All the rare words are one token."""
    found = re.findall(rb"[a-z]+|[.,;!?]", b" ".join(book[60_000:160_000] for book in books()[20:60]).lower())
    numbers = {word: n for n, (word, _) in enumerate(collections.Counter(found).most_common(vocabulary - 1), 1)}
    windows = torch.tensor([numbers.get(word, 0) for word in found]).unfold(0, CONTEXT + 1, CONTEXT)
    return split(windows[:, :-1], windows[:, 1:], 512)


def hashed_words(first_book: int, books_read: int, vocabulary: int = 3000) -> Split:
    found = re.findall(rb"\w+|[.,]", b" ".join(book[:300_000] for book in books()[first_book:][:books_read]))
    windows = torch.tensor([zlib.crc32(word) % vocabulary for word in found]).unfold(0, CONTEXT + 1, CONTEXT)
    return split(windows[:, :-1], windows[:, 1:], 256)


def ratings(users: int = 2000, items: int = 1500) -> Split:
    """Made-up ratings of rank four, with noise. An input is a user and an item."""
    random = torch.Generator().manual_seed(0)
    tastes, traits = torch.randn(users, 4, generator=random), torch.randn(items, 4, generator=random)
    user, item = (torch.randint(count, (200_000,), generator=random) for count in (users, items))
    y = (tastes[user] * traits[item]).sum(1) / 2 + 0.3 * torch.randn(len(user), generator=random)
    return split(torch.stack([user, users + item], 1), y, 5 * _HELD_OUT)


def spambase() -> Split:
    rows = torch.tensor(np.loadtxt(DATA / "spambase.data", delimiter=","), dtype=torch.float32)
    x = rows[:, :-1].log1p()
    return split((x - x.mean(0)) / x.std(0), rows[:, -1].long(), 1500)


def friedman() -> Split:
    """Friedman's regression table, with five columns that matter among twenty."""
    from sklearn.datasets import make_friedman1

    x, y = (torch.tensor(part, dtype=torch.float32) for part in make_friedman1(40_000, 20, noise=1, random_state=0))
    return split((x - 0.5) * 3.5, (y - y.mean()) / y.std(), 2 * _HELD_OUT)


def noised() -> Split:
    """Fashion-MNIST under noise, whose strength is given too. The target is the noise, as in a diffusion model."""
    random, x = torch.Generator().manual_seed(0), images("fashion", 10)[0][0].flatten(1)
    noise, level = torch.randn(x.shape, generator=random), torch.rand(len(x), 1, generator=random)
    inputs = torch.cat([(1 - level).sqrt() * x + level.sqrt() * noise, torch.cos(level * torch.arange(1, 13))], 1)
    return split(inputs, noise, _HELD_OUT)


def flows() -> Split:
    """Points on straight lines from noise to MNIST's digits. The target is the line's direction."""
    random, x = torch.Generator().manual_seed(0), images("mnist", 12)[0][0]
    noise, time = torch.randn(x.shape, generator=random), torch.rand(len(x), 1, 1, 1, generator=random)
    return split(torch.cat([noise.lerp(x, time), time.expand_as(x)], 1), x - noise, _HELD_OUT)


def as_their_own_targets(name: str) -> Split:
    (x, _), (test_x, _) = images(name)
    return (x, x.flatten(1)), (test_x, test_x.flatten(1))


def few_images(side: int, name: str = "fashion") -> Split:
    """For a model that is slow to score."""
    (x, y), (test_x, test_y) = images(name, 28)
    x, test_x = (torch.nn.functional.interpolate(part, side, mode="bilinear") for part in (x[:5000], test_x[:1500]))
    return (x, y[:5000]), (test_x, test_y[:1500])


def _idx(path: Path, header: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(gzip.decompress(path.read_bytes())[header:]), dtype=torch.uint8)


def split(x: torch.Tensor, y: torch.Tensor, held_out: int) -> Split:
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    return (x[order[held_out:]], y[order[held_out:]]), (x[order[:held_out]], y[order[:held_out]])
