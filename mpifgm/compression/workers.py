"""The threads on which large payloads are unpacked and merged. numpy and zlib let them run at once."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar

A = TypeVar("A")
R = TypeVar("R")

_PIECES_A_THREAD = 8  # No more results than this are held at once.
_pool: ThreadPoolExecutor | None = None
_threads = 1
_is_a_worker = ContextVar("is_a_worker", default=False)


def use(threads: int) -> None:
    global _pool, _threads
    if threads != _threads:
        _pool = ThreadPoolExecutor(threads, "mpifgm-merge", _is_a_worker.set, (True,)) if threads > 1 else None
        _threads = threads


def map(function: Callable[[A], R], pieces: Sequence[A]) -> Iterator[R]:
    """The results come in order, so the number of threads changes no bit. Inside `function` this is a plain loop."""
    if not _pool or len(pieces) < 2 or _is_a_worker.get():
        return (function(piece) for piece in pieces)
    pool, size = _pool, _PIECES_A_THREAD * _threads
    batches = (pieces[start : start + size] for start in range(0, len(pieces), size))
    return itertools.chain.from_iterable(pool.map(function, batch) for batch in batches)
