"""A corpus as examples."""

import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mpifgm.data.base import Batch, Reader, Schema, Summary
from mpifgm.data.config import DataConfig
from mpifgm.data.text import cache, files, ids, tokenizers
from mpifgm.errors import Refusal

HELD_OUT_SHARE, HELD_OUT_TOKENS = 0.05, 1 << 16  # The smaller is held out, so that an evaluation stays quick.
_DIGESTED = 256  # This many tokens, spread evenly, stand for a corpus that may be too large to read at each start.
_DESCRIPTIONS = (".json", ".md", ".pkl", ".idx", ".yaml", ".yml", "")  # Such files come with shards of ids.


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
        self.vocabulary = config.vocabulary or tokenizers.named(config.tokenizer).size
        try:
            listed = list(files.listed(path))
        except OSError as error:
            raise Refusal(f"{error.filename} cannot be read ({error.strerror}). Check its permissions.") from error
        self.tokens: Any
        if shards := [file for file in listed if file.suffix.lower() in ids.SUFFIXES]:
            if text := [file for file in listed if file.suffix.lower() not in (*ids.SUFFIXES, *_DESCRIPTIONS)]:
                raise Refusal(f"{path} has both token ids, such as {shards[0].name}, and {text[0].name}. Part them.")
            self.tokens = ids.Shards(shards, self.vocabulary, config.token_bits)
            self._counts = Counter({"files": len(shards), "other files": len(listed) - len(shards)})
        else:
            self.tokens, self._counts = cache.tokenised(path, listed, config)
        if (largest := self._counts["largest id"]) >= self.vocabulary:
            raise Refusal(
                f"{path} has the id {largest}, beyond the vocabulary of {self.vocabulary:,}. Remove data.vocabulary."
            )
        self.labels = np.zeros(max(0, len(self.tokens) - 1) // self.context, np.int8)

    def usual_holdout(self) -> float:
        return min(HELD_OUT_SHARE, HELD_OUT_TOKENS / max(1, len(self.tokens)))

    def digest(self) -> str:
        sample = np.linspace(0, len(self.tokens) - 1, min(len(self.tokens), _DIGESTED), dtype=np.int64)
        return f"{len(self.tokens)} {zlib.crc32(self.tokens[sample].astype(np.int64).tobytes())}"

    def remarks(self) -> list[str]:
        read = [_counted(self._counts[what], what) for what in ("files", "documents") if self._counts[what]]
        left = [
            _counted(self._counts[what], what) for what in ("other files", "rows without text") if self._counts[what]
        ]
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


def _counted(count: int, plural: str) -> str:
    singular = plural.replace("files", "file").replace("documents", "document").replace("rows", "row")
    return f"{count:,} {singular if count == 1 else plural}"
