"""Driving one rank under MPI, and ending every rank when one fails."""

import contextlib
import ctypes
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from mpifgm.config import RunConfig
from mpifgm.errors import FAILED, FINISHED, INTERRUPTED, REFUSED, RankDied, RankFailed, Refusal
from mpifgm.messages import COORDINATOR
from mpifgm.records.live import say
from mpifgm.runtime import messages as m
from mpifgm.runtime import signals
from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.coordinator.roster import Roster
from mpifgm.runtime.coordinator.run import Coordinator
from mpifgm.runtime.drivers.launch import Launcher
from mpifgm.runtime.node import Ended, Node, T, Work, needs_traceback
from mpifgm.runtime.site.group.meetings import FollowerLink
from mpifgm.runtime.site.node import SiteNode
from mpifgm.runtime.site.worker import assist, work
from mpifgm.transport.base import Link

_WAIT_SECONDS = 0.1
_KEEP_ALIVE_SECONDS = 0.1
_JOIN_SECONDS = 5.0
_DEATH_SECONDS = 1.0
_MONOTONIC = 1


class Rank:
    """A second thread keeps transfers and heartbeats moving while this one computes."""

    def __init__(self, node: Node, transport: Link, launcher: Launcher | None = None) -> None:
        self.node, self.transport, self.launcher = node, transport, launcher
        node.about |= transport.about
        self._watchdog = node.site_group.watchdog if isinstance(node, SiteNode) and node.site_group else None
        if self._watchdog:
            self._watchdog.hold()
        self.while_away: Callable[[], None] = lambda: None
        self.exit_status: int | None = None  # once it has left
        self._failing = threading.Lock()
        self._failed_with: int | None = None
        self._kill_timer: KillTimer | None = None
        self._parent = os.getppid()
        self._over = threading.Event()
        self._background = threading.Thread(target=self._keep_moving, name="mpifgm", daemon=True)
        self._background.start()

    def drive(self, steps: Work[T]) -> T:
        try:
            while True:
                if not next(steps):
                    self.transport.wait(_WAIT_SECONDS)
        except StopIteration as stop:
            return stop.value

    def run(self, steps: Work[int]) -> int:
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
        if self._watchdog:
            self._watchdog.let_go(exit_status or FAILED, "its site has ended")
        self._background.join(_JOIN_SECONDS)  # a thread that frees tensors while Python exits aborts the process
        self._report(exit_status)
        self.transport.close()
        if self.transport.lost and not self.transport.tolerant:  # finalising would wait for the silent site
            os._exit(FINISHED if self.launcher else exit_status)
        return exit_status

    def fail(self, error: BaseException, show: bool = True) -> int:
        """Rank 0 says why, once. Returns only if every rank has stopped, so that MPI can finalise."""
        with self._failing:  # both threads may notice one fault
            if self._failed_with is None:
                self._failed_with = self._fail(error, show)
            return self._failed_with

    def _fail(self, error: BaseException, show: bool) -> int:
        node = self.node
        error = self._followers_fault(_DEATH_SECONDS if isinstance(error, RuntimeError) else 0) or error
        if show and needs_traceback(error):
            traceback.print_exception(error)
        ended = node.explain(error)
        node.fall_quiet()
        # A failure must end the job promptly. A refusal can wait for ranks that are still loading, and so end quietly.
        # So can a job, whose shared model is fetched first, and whose script may be in the midst of a save.
        grace = 4 if ended.exit_status == FAILED and not node.is_in_a_job else 60
        if isinstance(node, SiteNode):
            self._close(ended)
            return self._tell_rank_0(node, error, ended, grace)
        assert isinstance(node, Hub)
        if not ended.is_said_elsewhere:
            say(ended.text)
        self._report(ended.exit_status)  # A site that ends in the midst of its script may take mpirun down.
        node.broadcast(m.Halt(ended.exit_status, ended.text), node.live | node.present)
        self._close(ended)
        self._outlast_the_sites(ended, grace)
        return ended.exit_status

    def _outlast_the_sites(self, ended: Ended, grace: float) -> None:
        """MPI can finalise only when every rank has stopped."""
        awaited = set(range(1, self.node.sites + 1)) - self.transport.lost
        if awaited and self._await(m.Gone, awaited, grace) is None:
            self._abort(ended.exit_status)

    def _tell_rank_0(self, node: SiteNode, error: BaseException, ended: Ended, grace: float) -> int:
        if not isinstance(error, Ended):
            text = node.words_for_rank_0(ended)
            trouble = m.Trouble(ended.exit_status, text, text != ended.text)
            node.send(COORDINATOR, m.Leaving(str(error)) if isinstance(error, RankDied) else trouble)
            halt = self._await(m.Halt, {COORDINATOR}, grace)
            if halt is None:
                say(ended.text)
                self._abort(ended.exit_status)
            if halt.text == text != ended.text:  # Of all the sites that failed, rank 0 has heard this one first.
                say(ended.text)
            ended = Ended(halt.exit_status, halt.text)
        node.send(COORDINATOR, m.Gone())
        return ended.exit_status

    def _followers_fault(self, seconds: float = 0) -> BaseException | None:
        """A collective may fail on a death just before the watchdog does."""
        word = self._watchdog and self._watchdog.bad_news(seconds)
        if not word:
            return None
        if word.text is None:
            return RankDied(f"has lost its rank {word.rank}")
        return Refusal(word.text) if word.exit_status == REFUSED else RankFailed(word.text)

    def _close(self, ended: Ended) -> None:
        with contextlib.suppress(OSError):
            self.node.close("interrupted" if ended.exit_status == INTERRUPTED else "failed", ended.text)

    def _await(self, kind: type[T], ranks: set[int], seconds: float) -> T | None:
        deadline, found = time.monotonic() + seconds, None
        while ranks - self.transport.lost - self.node.wire.foreign and time.monotonic() < deadline:
            try:
                for sender, message in self.node.wire.receive():
                    if isinstance(message, kind):
                        ranks.discard(sender)
                        found = message
                    elif isinstance(message, m.Fetch) and isinstance(self.node, SiteNode):
                        self.node.orders.append(message)
            except Refusal:  # another release, with which nothing more can be said
                return None
            if isinstance(self.node, SiteNode):
                with contextlib.suppress(RuntimeError):  # The fault may be the device's.
                    self.node.answer_fetches()
            self.transport.wait(0.01)
        return None if ranks else found

    def _report(self, exit_status: int) -> None:
        if self.launcher and self.node.rank == COORDINATOR:
            self.launcher.report(exit_status)

    def _abort(self, exit_status: int) -> NoReturn:
        self._report(exit_status)
        self.transport.abort(exit_status)

    def _keep_moving(self) -> None:
        kept_alive_at = 0.0
        try:
            while not self._over.wait(0.001 if self.transport.pump() else 0.01):
                if time.monotonic() - kept_alive_at > _KEEP_ALIVE_SECONDS:
                    kept_alive_at = time.monotonic()
                    self._never_outlive_the_job()
                    self.node.keep_alive()
                    if not self.node.quiet and (fault := self._followers_fault()):
                        raise fault
                self.node.wire.send(())  # whatever has been packed meanwhile
                self.while_away()
        except BaseException as error:  # the main thread may be anywhere, so the process ends here
            exit_status = self.fail(error)
            self.transport.flush(1)
            if self._watchdog:
                self._watchdog.let_go(exit_status, "its site has failed")
            if isinstance(error, Ended) and not self.transport.lost:
                self._finalize(exit_status)
            os._exit(FINISHED if self.launcher and isinstance(error, RankDied | Ended) else exit_status)
        if self._kill_timer:
            self._kill_timer.set(0)

    def _finalize(self, exit_status: int) -> None:
        """The other ranks are ending in order, and mpirun would complain of one that does not."""
        from mpifgm.transport import mpi

        threading.Timer(_JOIN_SECONDS, os._exit, [exit_status]).start()  # It cannot fire once MPI is finalising.
        with self.node.wire.lock, contextlib.suppress(Exception):
            sys.stdout.flush()
            self.transport.close()
            mpi.finalize()

    def _never_outlive_the_job(self) -> None:
        node = self.node
        if self.transport.tolerant and not self.launcher and sys.platform == "linux":
            self._kill_timer = self._kill_timer or KillTimer()
            self._kill_timer.set(3 * node.config.site_timeout if node.log else 0)  # Every other rank gives up sooner.
        if os.getppid() != self._parent or (self.launcher and self.launcher.has_died()):
            os._exit(FAILED)
        if node.rank == COORDINATOR or node.quiet:
            return
        if COORDINATOR in self.transport.lost or node.silence(COORDINATOR) > 2 * node.config.site_timeout:
            node.write_stacks("rank 0 has died, or has been silent for twice site_timeout")
            say(f"site {node.rank} has lost the coordinator. Run the same command again to resume.")
            self._abort(FAILED)


def run_rank(load: Callable[[], RunConfig], out: Path, launcher: Launcher | None = None, **options: Any) -> int:
    """This process's part in a run of the command line. The `options` are the transport's."""
    from mpifgm.runtime.drivers import grouping
    from mpifgm.transport import mpi

    def checked() -> RunConfig:
        config = load()
        grouping.check_division(mpi.world().Get_size(), config.ranks_per_site)
        return config

    grouped = None
    with contextlib.suppress(Refusal):  # it comes again below, where rank 0 alone says it
        if (config := checked()).ranks_per_site != 1:
            grouped = grouping.group_ranks(mpi.world(), config.ranks_per_site, config.device)
            options["comm"] = grouped.leaders
    site_group = grouped.site_group if grouped else None
    if site_group and site_group.rank:
        return run_follower(FollowerLink(site_group, mpi.finalize, status_is_reported=bool(launcher)), out)
    transport = mpi.MpiTransport(**options)
    node = SiteNode(transport, site_group=site_group) if transport.rank else Hub(transport)

    def steps() -> Work[int]:
        if isinstance(node, SiteNode):
            return (yield from work(node, checked(), out))
        node.unseen_bytes["bytes_runtime"] += grouped.bytes if grouped else 0
        return (yield from Coordinator(Roster(node), checked(), out).run())

    return Rank(node, transport, launcher).run(steps())


def run_follower(link: FollowerLink, out: Path) -> int:
    try:
        return assist(link, out)
    except BaseException as error:
        link.fail(error)


class KillTimer:
    """A timer in the kernel that kills this process unless it is put back in time. It runs even under SIGSTOP.

    Under ULFM, `mpirun` waits for every rank and cannot be told to abort, so a stopped rank would keep the job alive.
    """

    def __init__(self) -> None:
        self._library, self._timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
        event = (ctypes.c_int * 16)(0, 0, signal.SIGKILL)  # Linux's sigevent: a pointer, the signal, then defaults
        if self._library.timer_create(_MONOTONIC, event, ctypes.byref(self._timer)):
            raise OSError("the kernel has no timer to spare")

    def set(self, seconds: float) -> None:
        """0 puts it out."""
        self._library.timer_settime(self._timer, 0, (ctypes.c_long * 4)(0, 0, math.ceil(seconds), 0), None)
