"""Token ids that the user has made already, in one .npy or .bin file or in many."""

import functools
from pathlib import Path

import numpy as np

from mpifgm.data import loading
from mpifgm.data.text.tokenizers import id_type
from mpifgm.errors import Refusal

SUFFIXES = (".npy", ".bin")
_CHUNK = 1 << 20
_MOST_OPEN = 128


class Shards:
    """The files' ids, end to end. Only a few are mapped at once, as each map holds a file open."""

    def __init__(self, files: list[Path], vocabulary: int, bits: int | None) -> None:
        self._files, self._dtype = files, np.dtype(f"<u{bits // 8}") if bits else id_type(vocabulary)
        self._mapped = functools.lru_cache(_MOST_OPEN)(self._map)
        self._starts = np.cumsum([0, *(len(self._mapped(number)) for number in range(len(files)))])
        for number, file in enumerate(files):
            loading.report(file, number / len(files))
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
