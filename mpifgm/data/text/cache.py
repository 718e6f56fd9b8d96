"""Tokenising a corpus once. The ids are kept in the user's cache folder, and every rank maps them from there."""

import contextlib
import fcntl
import hashlib
import json
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from mpifgm.data import loading
from mpifgm.data.config import BYTE_TOKENS, DataConfig
from mpifgm.data.text import documents, files, tokenizers
from mpifgm.errors import Refusal

_VERSION = 1  # It rises whenever the same files would give other ids.


def tokenised(path: Path, listed: list[Path], config: DataConfig) -> tuple[np.ndarray, Counter[str]]:
    """The ids, and counts of what was read. A corpus that has changed replaces what was kept of it."""
    inputs = listed if config.tokenizer == BYTE_TOKENS else [*listed, Path(config.tokenizer)]
    source = _digest([path.resolve(), config.tokenizer, config.text_column, config.encoding])
    state = _digest([_VERSION, *((file, (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in inputs)])
    folder = _cache_folder()
    kept, counted = folder / f"{source}-{state}.ids", folder / f"{source}-{state}.json"
    with _one_at_a_time(folder / f"{source}.lock", path):
        if not (kept.exists() and counted.exists()):
            for stale in folder.glob(f"{source}-*"):
                if not stale.name.startswith(kept.stem):
                    stale.unlink(missing_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder, prefix=kept.stem) as draft:
                counted.write_text(json.dumps(_write_ids(path, listed, config, draft)))
                draft.flush()
                with contextlib.suppress(FileExistsError):
                    os.link(draft.name, kept)
    dtype = tokenizers.named(config.tokenizer).dtype
    ids = np.memmap(kept, dtype, "r") if kept.stat().st_size else np.empty(0, dtype)
    return ids, Counter(json.loads(counted.read_text()))


def _write_ids(path: Path, listed: list[Path], config: DataConfig, out: IO[bytes]) -> Counter[str]:
    counts = Counter[str]()
    # A data set of documents comes with a README and other files that describe it.
    only_documents = any(files.inner_suffix(file) in set(documents.RECORDS) - {".json"} for file in listed)
    size, done = max(1, sum(file.stat().st_size for file in listed)), 0
    for file in listed:
        with _opened(file) as opened:
            for ids in _ids_in(file, opened, config, counts, only_documents, is_alone=file == path):
                try:
                    out.write(ids.data)
                except OSError as error:
                    raise Refusal(
                        f"Cannot keep the tokens in {Path(out.name).parent} ({error.strerror}). Set XDG_CACHE_HOME to "
                        "a folder with room."
                    ) from error
                counts["largest id"] = max(counts["largest id"], int(ids.max(initial=0)))
                loading.report(path, (done + (0 if opened.closed else opened.tell())) / size)
        done += file.stat().st_size
    return counts


def _ids_in(
    file: Path, opened: IO[bytes], config: DataConfig, counts: Counter[str], only_documents: bool, is_alone: bool
) -> Iterator[np.ndarray]:
    tokenizer = tokenizers.named(config.tokenizer)
    for content in files.contents(str(file), opened):
        is_the_corpus = is_alone and content.name == str(file) and content.suffix == ".json"
        if is_the_corpus or documents.holds_documents(content, config.text_column):
            counts["files"] += 1
            for texts in documents.documents(content, config.text_column):
                counts.update({"documents": len(texts) - texts.null_count, "rows without text": texts.null_count})
                if texts.null_count < len(texts):
                    yield tokenizer.encode_documents(texts.drop_null())
        elif only_documents:
            counts["other files"] += 1
        else:
            counts.update(("files", "documents"))
            yield from map(tokenizer.encode, documents.pieces(content, config.encoding))


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[IO[bytes]]:
    try:
        with file.open("rb", buffering=1 << 20) as opened:
            yield opened
    except files.DAMAGE as error:
        raise Refusal(f"{file} is damaged, or cannot be read ({error}). Copy it again, or remove it.") from error


def _cache_folder() -> Path:
    """A cluster's compute nodes often cannot write to the home folder."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mpifgm", "tokens")
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        (folder := Path(tempfile.gettempdir(), f"mpifgm-{os.getuid()}-tokens")).mkdir(0o700, exist_ok=True)
    return folder


@contextlib.contextmanager
def _one_at_a_time(lock: Path, corpus: Path) -> Iterator[None]:
    """Where the file system has no locks, several ranks do the work, and the first to finish is kept."""
    with lock.open("w") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                loading.report(corpus, None)
                time.sleep(0.1)
                continue
            except OSError:
                pass
            break
        yield


def _digest(parts: list[object]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
