"""Driving one rank under MPI, and ending every rank when one fails."""

import contextlib
import os
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from mpifgm.config import RunConfig
from mpifgm.errors import FAILED, FINISHED, INTERRUPTED, Refusal
from mpifgm.messages import COORDINATOR
from mpifgm.runtime import messages as m
from mpifgm.runtime import signals
from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.coordinator.run import coordinate
from mpifgm.runtime.drivers.launch import Launcher
from mpifgm.runtime.node import Ended, Node, Steps, needs_traceback, say
from mpifgm.runtime.site.node import SiteNode
from mpifgm.runtime.site.worker import work
from mpifgm.transport.mpi import MpiTransport, library

T = TypeVar("T")

_WAIT_SECONDS = 0.1
_KEEP_ALIVE_SECONDS = 0.1
_JOIN_SECONDS = 5.0


class Rank:
    """A second thread keeps transfers and heartbeats moving while this one computes."""

    def __init__(self, node: Node, transport: MpiTransport, launcher: Launcher | None = None) -> None:
        self.node, self.transport, self.launcher = node, transport, launcher
        node.about["mpi"] = library()
        self.while_away: Callable[[], None] = lambda: None
        self.exit_status: int | None = None  # once it has left
        self._parent = os.getppid()
        self._over = threading.Event()
        self._background = threading.Thread(target=self._keep_moving, name="mpifgm", daemon=True)
        self._background.start()

    def drive(self, steps: Steps[T]) -> T:
        try:
            while True:
                if not next(steps):
                    self.transport.wait(_WAIT_SECONDS)
        except StopIteration as stop:
            return stop.value

    def run(self, steps: Steps[int]) -> int:
        try:
            exit_status = self.drive(steps)
        except BaseException as error:
            exit_status = self.fail(error)
        return self.leave(exit_status)

    def leave(self, exit_status: int) -> int:
        self.exit_status = exit_status
        if exit_status == INTERRUPTED:
            signals.received = None  # it has been obeyed, and must not stop a later run
        self._over.set()
        self._background.join(_JOIN_SECONDS)  # a thread that frees tensors while Python exits aborts the process
        if self.launcher and self.node.rank == COORDINATOR:
            self.launcher.report(exit_status)
        self.transport.close()
        if self.transport.lost and not self.transport.tolerant:  # finalising would wait for the silent site
            os._exit(FINISHED if self.launcher else exit_status)
        return exit_status

    def fail(self, error: BaseException, show: bool = True) -> int:
        """Rank 0 says why, once. Returns only if every rank has stopped, so that MPI can finalise."""
        node = self.node
        if show and needs_traceback(error):
            traceback.print_exception(error)
        ended = node.explain(error)
        node.fall_quiet()
        # A failure must end the job promptly. A refusal can wait for ranks that are still loading, and so end quietly.
        grace = 4 if ended.exit_status == FAILED else 60
        if isinstance(node, Hub):
            say(ended.text)
            node.broadcast(m.Halt(ended.exit_status, ended.text))
            self._close(ended)
            if self._await(m.Gone, set(node.live), grace) is None:
                self._abort(ended.exit_status)
            return ended.exit_status
        self._close(ended)
        if not isinstance(error, Ended):
            node.send(COORDINATOR, m.Trouble(ended.exit_status, ended.text))
            halt = self._await(m.Halt, {COORDINATOR}, grace)
            if halt is None:
                say(ended.text)
                self._abort(ended.exit_status)
            ended = Ended(halt.exit_status, halt.text)
        node.send(COORDINATOR, m.Gone())
        return ended.exit_status

    def _close(self, ended: Ended) -> None:
        with contextlib.suppress(OSError):
            self.node.close("failed", ended.text)

    def _await(self, kind: type[T], ranks: set[int], seconds: float) -> T | None:
        deadline, found = time.monotonic() + seconds, None
        while ranks - self.transport.lost - self.node.wire.foreign and time.monotonic() < deadline:
            try:
                for sender, message in self.node.wire.receive():
                    if isinstance(message, kind):
                        ranks.discard(sender)
                        found = message
            except Refusal:  # another release, with which nothing more can be said
                return None
            self.transport.wait(0.01)
        return None if ranks else found

    def _abort(self, exit_status: int) -> NoReturn:
        if self.launcher and self.node.rank == COORDINATOR:
            self.launcher.report(exit_status)
        self.transport.abort(exit_status)

    def _keep_moving(self) -> None:
        kept_alive_at = 0.0
        try:
            while not self._over.wait(0.001 if self.transport.pump() else 0.01):
                if time.monotonic() - kept_alive_at > _KEEP_ALIVE_SECONDS:
                    kept_alive_at = time.monotonic()
                    self._exit_if_orphaned()
                    self.node.keep_alive()
                self.node.wire.send(())  # whatever has been packed meanwhile
                self.while_away()
        except BaseException as error:  # the main thread may be anywhere, so the process ends here
            exit_status = self.fail(error)
            self.transport.flush(1)
            os._exit(exit_status)

    def _exit_if_orphaned(self) -> None:
        """Never outlive the launcher or the coordinator."""
        node = self.node
        if os.getppid() != self._parent or (self.launcher and self.launcher.has_died()):
            os._exit(FAILED)
        if node.rank == COORDINATOR or node.quiet:
            return
        if COORDINATOR in self.transport.lost or node.silence(COORDINATOR) > 2 * node.config.site_timeout:
            say(f"site {node.rank} has lost the coordinator. Run the same command again to resume.")
            self._abort(FAILED)


def run_rank(
    load: Callable[[], RunConfig], out: Path, launcher: Launcher | None = None, **transport_options: Any
) -> int:
    """This process's part in a run of the command line."""
    transport = MpiTransport(**transport_options)
    node = SiteNode(transport) if transport.rank else Hub(transport)

    def steps() -> Steps[int]:
        config = load()
        return (yield from work(node, config, out) if isinstance(node, SiteNode) else coordinate(node, config, out))

    return Rank(node, transport, launcher).run(steps())
