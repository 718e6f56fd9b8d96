"""Letting whoever has asked for data see how far a long read has come, and end it. It needs no torch."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

Watcher = Callable[[Path, float | None], None]  # It is given the share that has been read, unless another rank reads.
_watchers: list[Watcher] = []


@contextlib.contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.pop()


def report_reading(path: Path, share: float | None) -> None:
    for watcher in _watchers:
        watcher(path, share)
