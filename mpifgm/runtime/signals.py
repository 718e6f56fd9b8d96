"""Signals only set a flag. The ranks then checkpoint together, at a quiet point."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpifgm.records import live

STOPPING = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
GRACE_SECONDS = 30.0  # A launched script has this long to end after a signal, as under torchrun.

received: str | None = None


def note(number: int, frame: Any) -> None:
    global received
    received = signal.Signals(number).name


def look_for_a_stop(folder: Path) -> None:
    """`mpifgm stop` acts as a signal does."""
    global received
    if live.is_asked(folder, live.STOP):
        live.answer(folder, live.STOP)
        received = "mpifgm stop"


def listen(numbers: tuple[signal.Signals, ...] = STOPPING) -> dict[signal.Signals, Any]:
    """Returns the handlers that were replaced."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {number: signal.signal(number, note) for number in numbers}


def restore(handlers: dict[signal.Signals, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler or signal.SIG_DFL)


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """A script's own handlers run only after the block, as they would after a call into torch."""
    came: list[int] = []
    numbers = STOPPING if threading.current_thread() is threading.main_thread() else ()
    # A handler that was not set from Python could not be put back.
    held = [number for number in numbers if signal.getsignal(number) not in (note, None)]
    handlers = {number: signal.signal(number, lambda number, frame: came.append(number)) for number in held}
    try:
        yield
    finally:
        restore(handlers)
        for number in came:
            signal.raise_signal(number)
