"""Signals only set a flag. The ranks then checkpoint together, at a quiet point."""

import signal
import threading
from typing import Any

STOPPING = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
BY_REQUEST = "mpifgm stop"

received: str | None = None


def _note(number: int, frame: Any) -> None:
    global received
    received = signal.Signals(number).name


def listen(numbers: tuple[signal.Signals, ...] = STOPPING) -> dict[signal.Signals, Any]:
    """Returns the handlers that were replaced."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {number: signal.signal(number, _note) for number in numbers}


def restore(handlers: dict[signal.Signals, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler or signal.SIG_DFL)
