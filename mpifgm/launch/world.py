"""All the ranks of a launched script, at every site, as one of them sees them.

Whenever a rank needs the others, it stops with an operation. The site's ranks tell theirs to their leader, which puts
them to rank 0 and tells its ranks what comes of it. `coordinator/job.py` has the other side. A rank that reads its
model is served first, and alone if need be, since often only rank 0 saves. The others then say their operations again.

Every collective is an all-gather of bytes. Those of the script's further threads go apart from the training thread's.
"""

import contextlib
import functools
import math
import os
import queue
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch import distributed

from mpifgm import serial
from mpifgm.api.process import Connection, FollowerLink
from mpifgm.errors import FAILED, Refusal, RunError
from mpifgm.messages import COORDINATOR, Message
from mpifgm.runtime import messages as m
from mpifgm.runtime import signals
from mpifgm.runtime.coordinator.job import LED_APART
from mpifgm.runtime.node import Ended, Work
from mpifgm.runtime.site.group.collectives import SiteGroup

_WITHIN = " within the site"
FORWARD, STEP = f"a forward pass{_WITHIN}", f"a step{_WITHIN}"
Parts = tuple[bytes, ...]  # A site gives one for each of its ranks.
_SIGNAL_KEY, _SIGNAL_SECONDS = "mpifgm-signal", 0.1


if TYPE_CHECKING:
    from mpifgm.launch.training import LaunchedLoop


class World:
    def __init__(self, link: Connection | FollowerLink, site_group: SiteGroup) -> None:
        self._link, self.site_group = link, site_group
        self._background_group = site_group.sibling()
        self.training: LaunchedLoop | None = None
        self.thread = threading.current_thread()  # This is the one that trains.
        self.saves: set[int] = set()  # These threads are in the midst of a save, which nothing must cut short.
        self.is_stopping = self.is_over = False
        self._lock, self._background_lock = threading.RLock(), threading.Lock()
        self._answers, self._background_answers = deque[Message](), queue.SimpleQueue[m.Gathered]()
        self._awaited = self._told = 0
        self._failure: BaseException | None = None
        self._patience = math.inf  # A failure that came during a save ends the process by this time at the latest.
        self._store = distributed.distributed_c10d._get_default_store()
        self._closing, self._watcher = threading.Event(), threading.Thread(target=self._await_a_signal, daemon=True)
        self._watcher.start()
        if isinstance(link, Connection):
            link.node.job, link.node.is_in_a_job = self._take, True
            link.rank.while_away = lambda: self._listen_from_afar(link)

    def gather(self, operation: str, part: bytes) -> list[bytes]:
        """Every rank's part, in the order of the ranks."""
        if self.is_over and operation == "barrier":  # An exit handler has called it.
            return []
        # Autograd's threads work for the training thread, and Python knows them only as dummies.
        thread = threading.current_thread()
        if thread is self.thread or isinstance(thread, threading._DummyThread):
            return list(self._stop_at(operation, part))
        with self._background_lock:
            return self._gather_in_the_background(operation, part)

    def gather_values(self, operation: str, value: object) -> list[Any]:
        return [serial.loads(bytearray(part)) for part in self.gather(operation, bytes(serial.dumps(value)))]

    def gather_within(self, operation: str, part: bytes) -> list[bytes]:
        """The same, of this site's ranks alone."""
        return self.gather(operation + _WITHIN, part)

    def stop_at(self, operation: str) -> None:
        if not (self._failure and operation == m.READ):
            self._stop_at(operation, b"")

    def tell_the_place(self) -> None:
        if isinstance(self._link, Connection):
            self._told = self._place()
            self._link.node.send(COORDINATOR, m.Given(m.PASSED, self._told, 0, ()))

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        """Surrounds all that mpifgm does on the training thread."""
        if self._failure:  # This is the script's way out, such as a `finally` clause.
            raise self._failure
        if isinstance(self._link, Connection) and self._link.node.quiet and not self.is_over:
            sys.exit(self._link.rank.exit_status or FAILED)
        with signals.held_back(), self._lock:
            try:
                yield
            except (Ended, Refusal, RunError) as error:
                self._failure = error
                raise

    def fail(self, error: BaseException) -> None:
        """From here on the other thread leaves the wire alone."""
        with self._lock:
            self._failure, self._patience = error, math.inf

    def close(self) -> None:
        self._closing.set()
        self._watcher.join()

    def _place(self) -> int:
        return self.training.place if self.training else 0

    def _stop_at(self, operation: str, part: bytes) -> Sequence[bytes]:
        if self.is_over:
            raise RuntimeError(f"The job has ended, so {operation} has no other ranks. Call it before the script ends.")
        with self.at_work():
            link, gathered = self._link, None
            take_part = functools.partial(self._lead, link) if isinstance(link, Connection) else self._follow
            while gathered is None:
                gathered = take_part(operation, part)
            return gathered

    def _follow(self, operation: str, part: bytes) -> Sequence[bytes] | None:
        self.site_group.answer((operation, self._place(), part))
        while (command := self.site_group.hear())[0] in ("settle", "catch up"):
            self._obey(operation, *command)
        return self._obey(operation, *command)

    def _lead(self, link: Connection, operation: str, part: bytes) -> Sequence[bytes] | None:
        operations, places, parts = zip((operation, self._place(), part), *self.site_group.answers(), strict=True)
        self._listen(link)
        kinds = set(operations)
        if m.READ in kinds:
            if len(set(places)) == 1 and not kinds & {FORWARD, STEP}:
                self._ask(link, m.READ, ())
            return self._command(operation, "has read")
        if len(kinds) > 1 and m.END in kinds and (self.is_stopping or signals.received):
            return self._command(operation, "end")
        if len(kinds) > 1:
            other = min(kinds - {operation})
            raise RunError(f"the script is at {operation} on one rank, and at {other} on another. {LED_APART}")
        if operation.endswith(_WITHIN):
            return self._command(operation, "done", parts)
        if (gathered := self._ask(link, operation, parts)) is None:
            return self._command(operation, "end")
        return self._command(operation, "done", gathered)

    def _command(self, operation: str, *command: Any) -> Sequence[bytes] | None:
        if self.site_group.size > 1:
            self.site_group.tell(*command)
        return self._obey(operation, *command)

    def _obey(self, operation: str, *command: Any) -> Sequence[bytes] | None:
        """Every rank of the site does the same. None if the rank's own operation has yet to be served."""
        match command:
            case "settle", is_for_a_reader if self.training:
                self.training.settle(is_for_a_reader)
            case "catch up", batches if self.training:
                self.training.catch_up(batches)
            case ("has read",) if operation == m.READ:
                return ()
            case ("end",) if operation != m.END:  # Another rank's script has ended on a signal.
                self.is_stopping = True
                sys.exit()
            case "done", gathered:
                return gathered
        return None

    def _ask(self, link: Connection, operation: str, parts: Parts) -> list[bytes] | None:
        """Every rank's part, or None if the script is to go on without the collective."""
        node, began, computing = link.node, time.monotonic(), link.node.times["compute"]
        others = self._parts_of_other_sites(link, operation, parts)
        if self.training and node.times["compute"] == computing:  # The wait lies within the time of the next batch.
            node.times["compute"] -= time.monotonic() - began
        return None if others is None else _in_order(others | {node.rank: parts})

    def _parts_of_other_sites(self, link: Connection, operation: str, parts: Parts) -> dict[int, Parts] | None:
        self._give(link, operation, parts)
        if operation == m.MEET:  # Every site comes to a meeting, so rank 0 need not call for one.
            self._command(operation, "settle", False)
            return {}
        while True:
            match link.rank.drive(self._until_answered(link)):
                case m.Settling():  # Some site reads its model, so all of them flush first.
                    self._command(operation, "settle", True)
                    if operation == m.READ:
                        return {}
                case m.Gathered(others, batches=0):
                    return others
                case m.Gathered(batches=batches):  # The other sites have counted batches that this one has not.
                    self._command(operation, "catch up", batches)
                    self._give(link, operation, parts)

    def _give(self, link: Connection, operation: str, parts: Parts) -> None:
        passes = self.training.passes if self.training else 0
        link.node.send(COORDINATOR, m.Given(operation, self._place(), passes, parts))

    def _until_answered(self, link: Connection) -> Work[Message]:
        link.node.listen()
        while not self._answers:
            link.node.answer_fetches()
            yield False
            link.node.listen()
        return self._answers.popleft()

    def _gather_in_the_background(self, operation: str, part: bytes) -> list[bytes]:
        group, link = self._background_group, self._link
        if not isinstance(link, Connection):
            group.answer(part)
            return list(group.hear())
        parts = part, *group.answers()
        gathered = list(parts)
        if not operation.endswith(_WITHIN):
            link.node.send(COORDINATOR, m.Given(m.BACKGROUND + operation, 0, 0, parts))
            gathered = _in_order((self._background_answers.get().others or {}) | {link.node.rank: parts})
        group.tell(*gathered)
        return gathered

    def _take(self, message: Message) -> None:
        match message:
            case m.Gathered(is_background=True):
                self._background_answers.put(message)
            case m.Awaited(place):
                self._awaited, self._told = place, 0
            case m.Signal(name):
                self.is_stopping = True
                self._store.set(_SIGNAL_KEY, name)
            case _:
                self._answers.append(message)

    def _listen(self, link: Connection) -> None:
        link.node.listen()
        if self._awaited and self._told <= self._awaited <= self._place() != self._told:
            self.tell_the_place()

    def _listen_from_afar(self, link: Connection) -> None:
        """A script may take long over its data, and must end meanwhile if the run does."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            if self._failure and time.monotonic() > self._patience:
                raise self._failure
            if not (link.node.quiet or self._failure):
                active_at = link.node.active_at
                self._listen(link)
                link.node.answer_fetches()
                if self.training and self.training.is_at_work:  # A site that is stuck in a batch falls silent.
                    link.node.active_at = active_at
        except Ended as error:
            if self._failure or not self.saves:
                raise
            self._failure, self._patience = error, time.monotonic() + signals.GRACE_SECONDS
        finally:
            self._lock.release()

    def _await_a_signal(self) -> None:
        """It comes through the site's store, as a rank may be anywhere in its script, and on another host."""
        with contextlib.suppress(RuntimeError):  # The leader has died, which the watchdog sees to.
            while not self._closing.wait(_SIGNAL_SECONDS):
                if self._store.check([_SIGNAL_KEY]):
                    self.is_stopping = True
                    os.kill(os.getpid(), signal.Signals[self._store.get(_SIGNAL_KEY).decode()])
                    return


def _in_order(parts: dict[int, Parts]) -> list[bytes]:
    return [part for site in sorted(parts) for part in parts[site]]
