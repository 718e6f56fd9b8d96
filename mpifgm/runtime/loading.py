"""While a rank reads its data, it obeys a signal, and one rank says how far it has come."""

import contextlib
import time
from pathlib import Path

from mpifgm.data import loading
from mpifgm.errors import Stopped
from mpifgm.runtime import signals
from mpifgm.runtime.node import Node, say

_SAYING_SECONDS = 5.0


def attentively(node: Node, speaks: bool) -> contextlib.AbstractContextManager[None]:
    said_at = time.monotonic()

    def watch(path: Path, share: float | None) -> None:
        nonlocal said_at
        if signals.received:
            raise Stopped(f"stopped by {signals.received} while reading {path}; nothing has been changed")
        if node.rank:  # rank 0 may have halted the run
            node.take_in()
        if speaks and time.monotonic() - said_at > _SAYING_SECONDS:
            said_at = time.monotonic()
            say(f"waiting for another rank to read {path}" if share is None else f"reading {path}: {share:.0%}")

    return loading.watched_by(watch)
