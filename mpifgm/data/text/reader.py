"""A corpus as examples. It is text, or token ids that the user has made already, in .npy or .bin files."""

import functools
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mpifgm.data.base import Batch, Reader, Schema, Summary
from mpifgm.data.config import DataConfig
from mpifgm.data.loading import report_reading
from mpifgm.data.text import cache, documents
from mpifgm.data.text.cache import id_type
from mpifgm.errors import Refusal

HELD_OUT_SHARE, HELD_OUT_TOKENS = 0.05, 1 << 16  # The smaller is held out, so that an evaluation stays quick.
_DIGESTED = 256  # This many tokens, spread evenly, stand for a corpus that may be too large to read at each start.
_DESCRIPTIONS = (".json", ".md", ".pkl", ".idx", ".yaml", ".yml", "")  # Such files come with shards of ids.
_OF_IDS = (".npy", ".bin")
_READ = {"files": "file", "documents": "document"}  # Each plural has its singular.
_PASSED_OVER = {"other files": "other file", "rows without text": "row without text"}
_CHUNK = 1 << 20
_MOST_OPEN = 128


@dataclass
class Windows:
    """Each token's target is the next one."""

    tokens: Any
    rows: np.ndarray
    context: int

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: np.ndarray) -> Batch:
        positions = self.rows[rows, None].astype(np.int64) * self.context + np.arange(self.context + 1)
        windows = torch.from_numpy(self.tokens[positions].astype(np.int64))
        return windows[:, :-1], windows[:, 1:]


class Text(Reader):
    def __init__(self, path: Path, config: DataConfig) -> None:
        self._path, self.context = path, config.context
        self.vocabulary = config.vocabulary or cache.tokenizer_named(config.tokenizer).size
        try:
            listed = list(documents.listed(path))
        except OSError as error:
            raise Refusal(f"{error.filename} cannot be read ({error.strerror}). Check its permissions.") from error
        self.tokens: Any
        if shards := [file for file in listed if file.suffix.lower() in _OF_IDS]:
            if text := [file for file in listed if file.suffix.lower() not in (*_OF_IDS, *_DESCRIPTIONS)]:
                raise Refusal(f"{path} has both token ids, such as {shards[0].name}, and {text[0].name}. Part them.")
            self.tokens = Shards(shards, self.vocabulary, config.token_bits)
            self._counts = Counter({"files": len(shards), "other files": len(listed) - len(shards)})
        else:
            self.tokens, self._counts = cache.tokenised(path, listed, config)
        if (largest := self._counts["largest id"]) >= self.vocabulary:
            raise Refusal(
                f"{path} has the id {largest}, beyond the vocabulary of {self.vocabulary:,}. Remove data.vocabulary."
            )
        self.labels = np.zeros(max(0, len(self.tokens) - 1) // self.context, np.int8)
        self.usual_holdout = min(HELD_OUT_SHARE, HELD_OUT_TOKENS / max(1, len(self.tokens)))

    def digest(self) -> str:
        sample = np.linspace(0, len(self.tokens) - 1, min(len(self.tokens), _DIGESTED), dtype=np.int64)
        return f"{len(self.tokens)} {zlib.crc32(self.tokens[sample].astype(np.int64).tobytes())}"

    def remarks(self) -> list[str]:
        read, left = _counted(self._counts, _READ), _counted(self._counts, _PASSED_OVER)
        passed_over = f"; passed over {' and '.join(left)}" if left else ""
        return [f"read {', '.join(read)} and {len(self.tokens):,} tokens from {self._path}{passed_over}"]

    def summarize(self, rows: np.ndarray) -> Summary:
        if not len(rows):
            raise Refusal(
                f"{self._path} has {len(self.tokens):,} tokens: less than one example of {self.context + 1:,} for "
                "each site. Give more text, or lower data.context."
            )
        return {"shape": (self.context,), "classes": [], "vocabulary": self.vocabulary, "integer_inputs": True}

    def load(self, rows: np.ndarray, schema: Schema) -> Windows:
        return Windows(self.tokens, rows, self.context)


def _counted(counts: Counter[str], nouns: dict[str, str]) -> list[str]:
    return [f"{counts[many]:,} {one if counts[many] == 1 else many}" for many, one in nouns.items() if counts[many]]


class Shards:
    """The files' ids, end to end. Only a few are mapped at once, as each map holds a file open."""

    def __init__(self, files: list[Path], vocabulary: int, bits: int | None) -> None:
        self._files, self._dtype = files, np.dtype(f"<u{bits // 8}") if bits else id_type(vocabulary)
        self._mapped = functools.lru_cache(_MOST_OPEN)(self._map)
        self._starts = np.cumsum([0, *(len(self._mapped(number)) for number in range(len(files)))])
        for number, file in enumerate(files):
            report_reading(file, number / len(files))
            if not bits and file.suffix.lower() == ".bin":
                _check_width(self._mapped(number), file)
            _check_ids(self._mapped(number), vocabulary, file)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        ids, owners = np.empty(positions.shape, np.int64), np.searchsorted(self._starts, positions, "right") - 1
        for number in np.unique(owners).tolist():
            ids[owners == number] = self._mapped(number)[positions[owners == number] - self._starts[number]]
        return ids

    def _map(self, number: int) -> np.ndarray:
        path = self._files[number]
        try:
            ids = np.load(path, mmap_mode="r") if path.suffix.lower() == ".npy" else np.memmap(path, self._dtype, "r")
        except (OSError, ValueError, EOFError) as error:
            raise Refusal(f"{path} is not a readable file of token ids ({error}). Write it again.") from error
        if ids.dtype.kind not in "iu":
            raise Refusal(f"{path} holds {ids.dtype}, not token ids. Save them as whole numbers.")
        return ids.reshape(-1)


def _check_width(ids: np.ndarray, path: Path) -> None:
    """Ids that are wider than they are read show as a zero in every second place."""
    sample, bits = ids[:_CHUNK], 8 * ids.itemsize
    if len(sample) >= 16 and sample[::2].any() and not sample[1::2].any():
        wider = 4 * bits if bits == 16 and not sample[2::4].any() else 2 * bits
        raise Refusal(
            f"{path} seems to hold {wider}-bit ids: read as {bits}-bit ones, every second is 0. "
            f"Set data.token_bits = {wider}, or {bits} if that is right."
        )


def _check_ids(ids: np.ndarray, vocabulary: int, path: Path) -> None:
    for start in range(0, len(ids), _CHUNK):
        part = ids[start : start + _CHUNK]
        if part.min() < 0 or part.max() >= vocabulary:
            place = int(np.argmax((part < 0) | (part >= vocabulary)))
            width = f" They were read as {8 * ids.itemsize}-bit ids; data.token_bits changes that."
            raise Refusal(
                f"{path}: token {start + place + 1:,} has the id {part[place]}, beyond the vocabulary of "
                f"{vocabulary:,}. Set data.vocabulary, or data.tokenizer to the file that made these ids."
                + (width if path.suffix.lower() == ".bin" else "")
            )
