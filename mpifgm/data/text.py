"""Text for a language model: UTF-8 files or token ids, cut into examples of `data.context` tokens.

Tokens are read from a memory map. Text is first streamed through the tokenizer into a scratch file.
"""

import functools
import io
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import torch

from mpifgm.data.base import Batch, Reader, Schema, Summary
from mpifgm.data.config import BYTE_TOKENS, DataConfig
from mpifgm.errors import Refusal

HELD_OUT_SHARE, HELD_OUT_TOKENS = 0.05, 1 << 16  # whichever is less, so that an evaluation stays quick
_CHUNK = 1 << 20
_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")

Encode = Callable[[str], np.ndarray]


@dataclass
class Windows:
    """Each token's target is the next one."""

    tokens: np.ndarray
    starts: np.ndarray
    context: int

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, rows: np.ndarray) -> Batch:
        windows = torch.from_numpy(self.tokens[self.starts[rows, None] + np.arange(self.context + 1)].astype(np.int64))
        return windows[:, :-1], windows[:, 1:]


class Text(Reader):
    def __init__(self, path: Path, config: DataConfig) -> None:
        self.context = config.context
        self.vocabulary = config.vocabulary or _tokenizer(config.tokenizer)[1]
        if path.suffix.lower() in (".npy", ".bin"):
            self.tokens = _mapped(path, self.vocabulary)
        else:
            self.tokens = _spooled(path, config.tokenizer, path.stat().st_mtime_ns)
        _check_ids(self.tokens, self.vocabulary, path)
        self.labels = np.zeros(max(0, len(self.tokens) - 1) // self.context, np.int8)
        self._path = path

    def usual_holdout(self) -> float:
        return min(HELD_OUT_SHARE, HELD_OUT_TOKENS / max(1, len(self.tokens)))

    def summarize(self, rows: np.ndarray) -> Summary:
        if not len(rows):
            raise Refusal(
                f"{self._path} has {len(self.tokens):,} tokens: less than one example of {self.context + 1:,} for "
                "each site. Give more text, or lower data.context."
            )
        return {"shape": (self.context,), "classes": [], "vocabulary": self.vocabulary, "integer_inputs": True}

    def load(self, rows: np.ndarray, schema: Schema) -> Windows:
        return Windows(self.tokens, rows * self.context, self.context)


def _id_type(vocabulary: int) -> np.dtype:
    return np.dtype("<u2" if vocabulary <= 1 << 16 else "<u4")


def _mapped(path: Path, vocabulary: int) -> np.ndarray:
    try:
        if path.suffix.lower() == ".npy":
            tokens = np.load(path, mmap_mode="r")
        else:
            tokens = np.memmap(path, _id_type(vocabulary), "r")
    except (OSError, ValueError, EOFError) as error:
        raise Refusal(f"{path} is not a readable file of token ids ({error}). Write it again.") from error
    if tokens.dtype.kind not in "iu":
        raise Refusal(f"{path} holds {tokens.dtype}, not token ids. Save them as whole numbers.")
    return tokens.reshape(-1)


def _check_ids(tokens: np.ndarray, vocabulary: int, path: Path) -> None:
    for start in range(0, len(tokens), _CHUNK):
        part = tokens[start : start + _CHUNK]
        if part.min() < 0 or part.max() >= vocabulary:
            place = int(np.argmax((part < 0) | (part >= vocabulary)))
            raise Refusal(
                f"{path}: token {start + place + 1:,} has the id {part[place]}, beyond the vocabulary of "
                f"{vocabulary:,}. Set data.vocabulary, or data.tokenizer to the file that made these ids."
            )


@functools.cache
def _tokenizer(name: str) -> tuple[Encode, int]:
    """How text becomes ids, and how many ids there are."""
    if name == BYTE_TOKENS:
        return lambda text: np.frombuffer(text.encode(), np.uint8), 256
    if not Path(name).is_file():
        raise Refusal(f'data.tokenizer: {name} is not a file. Name a Hugging Face tokenizer.json, or "bytes".')
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise Refusal("data.tokenizer needs Hugging Face's tokenizers. Run: pip install tokenizers") from error
    try:
        tokenizer = Tokenizer.from_file(name)
    except Exception as error:  # the library raises nothing narrower
        raise Refusal(f"data.tokenizer: {name} is not a readable tokenizer.json ({error}). Fetch it again.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    size = max(tokenizer.get_vocab().values(), default=0) + 1
    return lambda text: np.array(tokenizer.encode(text, add_special_tokens=False).ids, _id_type(size)), size


@functools.lru_cache(maxsize=2)  # simulated sites share one reading
def _spooled(path: Path, tokenizer: str, modified: int) -> np.ndarray:
    encode = _tokenizer(tokenizer)[0]
    with tempfile.TemporaryFile() as spool:
        for text in _texts(path):
            spool.write(encode(text).data)
        spool.flush()
        return np.memmap(spool, encode("").dtype, "r") if spool.tell() else encode("")


def _texts(path: Path) -> Iterator[str]:
    """Pieces that end with a line, where there is one near, so that a tokenizer sees whole words."""
    try:
        for name, file in _files(path):
            try:
                with io.TextIOWrapper(file, "utf-8-sig") as reader:
                    while text := reader.read(_CHUNK) + reader.readline(_CHUNK):
                        yield text
            except UnicodeError as error:
                raise Refusal(f"{name} is not UTF-8 text. Save it as UTF-8, or remove it.") from error
    except (OSError, EOFError, tarfile.TarError) as error:
        raise Refusal(f"{path} cannot be read ({error}). Copy it again.") from error


def _files(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    if path.is_dir():
        for file in sorted(path.rglob("*")):
            if file.is_file() and not _is_hidden(file.relative_to(path)):
                yield str(file), file.open("rb")
    elif path.name.lower().endswith(_ARCHIVES):
        with tarfile.open(path) as archive:
            for member in archive:
                if member.isfile() and not _is_hidden(Path(member.name)) and (content := archive.extractfile(member)):
                    yield f"{member.name} in {path}", content
    else:
        yield str(path), path.open("rb")


def _is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts) or path.name in ("Thumbs.db", "desktop.ini")
