"""While a rank reads its data, it obeys a signal, and one rank says how far it has come."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from mpifgm.data import loading
from mpifgm.errors import Stopped
from mpifgm.runtime import signals
from mpifgm.runtime.node import say

_SAYING_SECONDS = 5.0


def attentively(take_in: Callable[[], None], speaks: bool) -> contextlib.AbstractContextManager[None]:
    """A site takes its messages in meanwhile, as rank 0 may halt the run."""
    said_at = time.monotonic()

    def watch(path: Path, share: float | None) -> None:
        nonlocal said_at
        if signals.received:
            raise Stopped(f"stopped by {signals.received} while reading {path}; nothing has been changed")
        take_in()
        if speaks and time.monotonic() - said_at > _SAYING_SECONDS:
            said_at = time.monotonic()
            say(f"waiting for another rank to read {path}" if share is None else f"reading {path}: {share:.0%}")

    return loading.watched_by(watch)
