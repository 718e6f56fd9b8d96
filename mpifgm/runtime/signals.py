"""Signals only set a flag, and the ranks then checkpoint together at a quiet point.

A `Supervisor` starts child processes, passes the signals on to them, and leaves none of them behind.
"""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import psutil

from mpifgm.records import live

STOPPING = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
GRACE_SECONDS = 30.0  # A launched script has this long to end after a signal, as under torchrun.

received: str | None = None
Process = subprocess.Popen[bytes]

_CLOSING_SECONDS = 3.0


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


class Supervisor:
    """Inside its block, each signal is noted and given to `pass_on`. A second Ctrl-C ends the children at once."""

    def __init__(self, pass_on: Callable[[Process, int], object] = lambda child, number: None) -> None:
        self.children: list[Process] = []
        self.on_second_interrupt: Callable[[], object] = lambda: None
        self._pass_on, self._interrupts = pass_on, 0

    def __enter__(self) -> Self:
        self._handlers = {number: signal.signal(number, self._take) for number in STOPPING}
        return self

    def __exit__(self, *error: object) -> None:
        restore(self._handlers)
        self.end()

    def start(self, command: Sequence[str], **options: Any) -> Process:
        """In a session of its own, a child gets Ctrl-C only as `pass_on` gives it, which leaves it time to save."""
        options.setdefault("stdin", subprocess.DEVNULL)
        child = subprocess.Popen(command, start_new_session=True, **options)
        self.children.append(child)
        return child

    def run(self, command: Sequence[str], **options: Any) -> int:
        """The child is forgotten once it has ended, as its number may soon be another process's."""
        exit_status = (child := self.start(command, **options)).wait()
        self.children.remove(child)
        return exit_status

    def end(self) -> None:
        """A child that reads our pipe ends when that closes. The rest are killed, with all that they have started."""
        children = list(self.children)
        piped = {child: child.stdin for child in children if child.stdin}
        for pipe in piped.values():
            with contextlib.suppress(OSError):
                pipe.close()
        for child in piped:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_CLOSING_SECONDS)
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):  # mpirun gives each rank a process group of its own.
                for descendant in psutil.Process(child.pid).children(recursive=True) if child.poll() is None else ():
                    with contextlib.suppress(psutil.NoSuchProcess):
                        descendant.kill()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)

    def _take(self, number: int, frame: Any) -> None:
        note(number, frame)
        self._interrupts += number == signal.SIGINT
        if number == signal.SIGINT and self._interrupts > 1:
            self.end()
            self.on_second_interrupt()
            return
        for child in list(self.children):
            self._pass_on(child, number)
