"""Tokenising a corpus once, by its bytes or by a Hugging Face tokenizer.

The ids are kept in the user's cache folder, and every rank maps them from there.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np

from mpifgm.data.config import BYTE_TOKENS, DataConfig
from mpifgm.data.loading import report_reading
from mpifgm.data.text import documents
from mpifgm.errors import Refusal

_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json")
_VERSION = 2  # It rises whenever the same files would give other ids.
_WAIT_SECONDS = 0.1


def id_type(vocabulary: int) -> np.dtype:
    return np.dtype("<u2" if vocabulary <= 1 << 16 else "<u4")


class Bytes:
    """A document ends with the byte 0, which no text has."""

    size, dtype = 256, np.dtype(np.uint8)
    files: tuple[Path, ...] = ()

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def encode_documents(self, texts: list[str]) -> np.ndarray:
        return np.frombuffer(b"\0".join([*(text.encode(errors="replace") for text in texts), b""]), np.uint8)


class HuggingFace:
    """A document ends with the tokenizer's own token for that, or else with an empty line."""

    def __init__(self, tokenizer: Any, file: Path) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer, self.size = tokenizer, max(tokenizer.get_vocab().values(), default=0) + 1
        self.dtype = id_type(self.size)
        self.files = file, *(config for name in _CONFIGS if (config := file.with_name(name)).is_file())
        self._end = self._end_ids()

    def _end_ids(self) -> list[int]:
        for key, config in itertools.product(("eos_token", "sep_token"), self.files[1:]):
            try:
                token = json.loads(config.read_bytes()).get(key)
                if token:
                    return [int(self._tokenizer.token_to_id(token if isinstance(token, str) else token["content"]))]
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                raise Refusal(f"{config} is damaged, or its {key} is not a token. Fetch it again.") from error
        # With no config, it is the token that the tokenizer puts after a text, or else its only special one.
        wrapped = self._tokenizer.encode("a")
        special = [number for number, token in self._tokenizer.get_added_tokens_decoder().items() if token.special]
        if any(wrapped.special_tokens_mask[-1:]):
            return wrapped.ids[-1:]
        return special if len(special) == 1 else self.encode("\n\n").tolist()

    def encode(self, text: str) -> np.ndarray:
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, self.dtype)

    def encode_documents(self, texts: list[str]) -> np.ndarray:
        texts = [text.encode(errors="replace").decode() for text in texts]  # JSON may hold half of a surrogate pair.
        encoded = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return np.fromiter(itertools.chain.from_iterable(each.ids + self._end for each in encoded), self.dtype)


@functools.cache
def tokenizer_named(name: str) -> Bytes | HuggingFace:
    if name == BYTE_TOKENS:
        return Bytes()
    if not Path(name).is_file():
        raise Refusal(f'data.tokenizer: {name} is not a file. Name a Hugging Face tokenizer.json, or "bytes".')
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise Refusal("data.tokenizer needs Hugging Face's tokenizers. Run: pip install tokenizers") from error
    try:
        tokenizer = Tokenizer.from_file(name)
    except Exception as error:  # The library raises nothing narrower.
        raise Refusal(f"data.tokenizer: {name} is not a readable tokenizer.json ({error}). Fetch it again.") from error
    return HuggingFace(tokenizer, Path(name))


def tokenised(path: Path, listed: list[Path], config: DataConfig) -> tuple[np.ndarray, Counter[str]]:
    """The ids, and counts of what was read. A corpus that has changed replaces what was kept of it."""
    tokenizer, folder = tokenizer_named(config.tokenizer), _cache_folder()
    source = _digest([path.resolve(), config.tokenizer, config.text_column, config.encoding])
    stats = ((file, (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in (*listed, *tokenizer.files))
    kept = folder / f"{source}-{_digest([_VERSION, *stats])}.ids"
    try:
        with _one_at_a_time(folder / f"{source}.lock", path):
            if (counts := _counts_if_whole(kept)) is None:
                _remove(folder, source)  # This also takes what a rank that was killed has left.
                try:
                    counts = _keep(kept, path, listed, config)
                except BaseException:
                    _remove(folder, source)
                    raise
    except (OSError, NotImplementedError) as error:
        cause = getattr(error, "strerror", None) or "it has no file locks"
        raise Refusal(f"Cannot keep the tokens in {folder} ({cause}). Set XDG_CACHE_HOME to another folder.") from error
    return np.memmap(kept, tokenizer.dtype, "r") if counts["bytes"] else np.empty(0, tokenizer.dtype), counts


def _counts_if_whole(kept: Path) -> Counter[str] | None:
    with contextlib.suppress(FileNotFoundError, ValueError):
        counts = Counter(json.loads(kept.with_suffix(".json").read_text()))
        if counts["bytes"] == kept.stat().st_size:
            return counts
    return None


def _keep(kept: Path, path: Path, listed: list[Path], config: DataConfig) -> Counter[str]:
    """The counts are written last, once the ids are on the disk, and so they mark a whole file."""
    counts = Counter[str]()
    with kept.open("wb") as out:
        for ids in _ids_of(path, listed, config, counts):
            counts["bytes"] += out.write(ids.data)
            counts["largest id"] = max(counts["largest id"], int(ids.max(initial=0)))
        out.flush()
        os.fsync(out.fileno())
    kept.with_suffix(".json").write_text(json.dumps(counts))
    return counts


def _remove(folder: Path, source: str) -> None:
    for file in folder.glob(f"{source}-*"):
        file.unlink(missing_ok=True)


def _ids_of(path: Path, listed: list[Path], config: DataConfig, counts: Counter[str]) -> Iterator[np.ndarray]:
    """A data set of records comes with files that describe it, and a corpus of code has some plain JSON too."""
    tokenizer, sizes = tokenizer_named(config.tokenizer), {file: file.stat().st_size for file in listed}
    plain_json = sum(size for file, size in sizes.items() if file.suffix.lower() == ".json")
    has_shards = any(documents.inner_suffix(f) in documents.RECORDS and f.suffix.lower() != ".json" for f in listed)
    size, done, unread = max(1, sum(sizes.values())), 0, list[Refusal]()
    is_of_records = has_shards or 2 * plain_json > size
    for file in listed:
        with _opened(file) as opened:
            for content in documents.contents(str(file), opened):
                is_plain_json = content.name.lower().endswith(".json")
                if content.suffix in documents.RECORDS and (is_of_records or content.name != str(file)):
                    parts = _ids_in_records(content, config, counts, unread if is_plain_json else None)
                else:
                    counts.update(["other files"] if is_of_records else ["files", "documents"])
                    parts = map(tokenizer.encode, () if is_of_records else documents.pieces(content, config.encoding))
                for ids in parts:
                    yield ids
                    report_reading(path, (done + (0 if opened.closed else opened.tell())) / size)
        done += sizes[file]
    if unread and not counts["documents"]:
        raise unread[0]


def _ids_in_records(
    content: documents.Content, config: DataConfig, counts: Counter[str], unread: list[Refusal] | None
) -> Iterator[np.ndarray]:
    """A file that has no text is refused, unless there is a list of those that have been passed over."""
    own, first = Counter(files=1), None
    for records in documents.records(content, config.text_column, config.encoding):
        texts = [text for each in records if (text := documents.document_in(each, config.text_column)) is not None]
        own.update({"documents": len(texts), "rows without text": len(records) - len(texts)})
        first = records[0] if records and first is None else first
        if texts:
            yield tokenizer_named(config.tokenizer).encode_documents(texts)
    if first is not None and not own["documents"]:
        names = [name for name, value in first.items() if isinstance(value, str)] if isinstance(first, dict) else []
        refusal = Refusal(
            f"{content.name} has no column {config.text_column!r} of text. Name one in data.text_column; it has "
            f"{', '.join(map(repr, names[:10])) or 'none'}."
        )
        if unread is None:
            raise refusal
        unread.append(refusal)
        own = Counter({"other files": 1})
    counts.update(own)


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[IO[bytes]]:
    try:
        with file.open("rb", buffering=1 << 20) as opened:
            yield opened
    except documents.DAMAGE as error:
        raise Refusal(f"{file} is damaged, or cannot be read ({error}). Copy it again, or remove it.") from error


def _cache_folder() -> Path:
    """A cluster's compute nodes often cannot write to the home folder."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mpifgm", "tokens")
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        (folder := Path(tempfile.gettempdir(), f"mpifgm-{os.getuid()}-tokens")).mkdir(0o700, exist_ok=True)
    return folder


def _one_at_a_time(file: Path, corpus: Path) -> contextlib.AbstractContextManager[object]:
    lock = filelock.FileLock(file)
    while True:
        try:
            return lock.acquire(timeout=_WAIT_SECONDS)
        except filelock.Timeout:
            report_reading(corpus, None)


def _digest(parts: list[object]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
