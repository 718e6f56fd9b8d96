"""Point-to-point MPI on a private copy of a communicator. Nothing here blocks inside MPI, which would spin."""

import atexit
import functools
import os
import signal
import threading
import time
from collections import Counter, defaultdict, deque
from typing import Any, NoReturn

from mpi4py import MPI

from mpifgm.errors import RunError

CHUNK = 1 << 18  # MPI shows no progress within a message, and this takes a second at 2 Mbit/s
_LAST, _MORE = 0, 1
_SHORTEST_NAP, _BUSY_NAP, _LONGEST_NAP = 50e-6, 5e-4, 1e-2
_NAP_SHARE = 0.2  # of the time since the last frame: a quick exchange stays quick, and a long wait is cheap
_FINALIZING_SECONDS = 15  # Survivors wait this long for each other once their scripts have ended.
_LOSSES = {getattr(MPI, name, -1) for name in ("ERR_PROC_FAILED", "ERR_PROC_FAILED_PENDING")}
# Transfers with a lost peer may never end, and MPI may still use their buffers, which these requests keep alive.
_ABANDONED: list[MPI.Request] = []
_UNTIL_THE_END: list[object] = []


def world() -> MPI.Intracomm:
    return MPI.COMM_WORLD


def library() -> str:
    return MPI.Get_library_version().splitlines()[0].split(",")[0].strip("\0 ")


def finalize() -> None:
    """For a rank that is about to leave by `os._exit`."""
    if _has_losses():
        signal.alarm(_FINALIZING_SECONDS)
    if not MPI.Is_finalized():
        MPI.Finalize()


class _AlarmAtTheEnd:
    """After a loss, Open MPI can hang as it finalises. No thread can run by then, so only a signal can end the rank.

    Python drops this object once all exit handlers have run, and before mpi4py finalises.
    """

    def __init__(self) -> None:
        self._set_alarm = functools.partial(signal.alarm, _FINALIZING_SECONDS)

    def __del__(self) -> None:
        self._set_alarm()


@atexit.register
def _limit_finalizing() -> None:
    if _has_losses():
        _UNTIL_THE_END.append(_AlarmAtTheEnd())


def _has_losses() -> bool:
    return survives_losses() and not MPI.Is_finalized() and world().Get_failed().Get_size() > 0


def survives_losses() -> bool:
    """Whether the launcher turned on ULFM."""
    return os.environ.get("OMPI_MCA_mpi_ft_enable", "0").lower() in ("1", "true")


class MpiTransport:
    """Safe to use from several threads. `synchronous` makes every send wait for its receiver, for tests."""

    def __init__(self, comm: Any = None, chunk: int = CHUNK, synchronous: bool = False) -> None:
        duplicate, request = (world() if comm is None else comm).Idup()
        self._comm: MPI.Intracomm = duplicate
        while not request.Test():
            time.sleep(_LONGEST_NAP)
        self.rank, self.size = self._comm.Get_rank(), self._comm.Get_size()
        self.lost: set[int] = set()
        self.pieces_from: Counter[int] = Counter()
        self.about, self._chunk = {"mpi": library()}, chunk
        self._start_send = self._comm.Issend if synchronous else self._comm.Isend
        self._lock = threading.RLock()
        self._status = MPI.Status()
        self._sending: deque[tuple[int, MPI.Request]] = deque()
        self._receiving: dict[int, deque[tuple[MPI.Request, bytearray, int]]] = {}
        self._partial: dict[int, bytearray] = defaultdict(bytearray)
        self._arrived: deque[tuple[int, bytearray]] = deque()
        self.tolerant = survives_losses()
        self._acknowledged = 0
        self._closed = False
        self._stirred_at = time.monotonic()

    def send(self, to: int, frame: bytearray) -> None:
        view = memoryview(frame)
        with self._lock:
            self._stirred_at = time.monotonic()
            for start in range(0, max(1, len(frame)), self._chunk):
                tag = _MORE if start + self._chunk < len(frame) else _LAST
                try:
                    self._sending.append((to, self._start_send(view[start : start + self._chunk], to, tag)))
                except MPI.Exception as error:
                    return self._note_loss(error)
        return None

    def receive(self) -> tuple[int, bytearray] | None:
        with self._lock:
            if not self._arrived:
                self.pump()
            return self._arrived.popleft() if self._arrived else None

    def pump(self) -> bool:
        """Advance all transfers, which over TCP move only while MPI is called. True if some are unfinished."""
        with self._lock:
            if self._closed:
                return False
            self._match()
            for sender, queue in list(self._receiving.items()):
                while queue and self._done(sender, queue[0][0]):
                    _, buffer, tag = queue.popleft()
                    if sender not in self.lost:
                        self._partial[sender] += buffer
                        self.pieces_from[sender] += 1
                        self._stirred_at = time.monotonic()
                        if tag == _LAST:
                            self._arrived.append((sender, self._partial.pop(sender)))
                if not queue:
                    del self._receiving[sender]
            while self._sending and self._done(*self._sending[0]):
                self._sending.popleft()
            return bool(self._sending or self._receiving)

    def wait(self, seconds: float) -> None:
        """Sleep until a frame has arrived, or for `seconds`."""
        deadline = time.monotonic() + seconds
        while True:
            busy = self.pump()
            if self._arrived or time.monotonic() >= deadline:
                return
            nap = _SHORTEST_NAP + _NAP_SHARE * (time.monotonic() - self._stirred_at)
            time.sleep(min(nap, _BUSY_NAP if busy else _LONGEST_NAP))

    def flush(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.pump() and time.monotonic() < deadline:
            time.sleep(_BUSY_NAP)

    def close(self) -> None:
        self.flush(60)
        with self._lock:
            self._closed = True
            if not self.lost:
                self._comm.Free()

    def abort(self, status: int) -> NoReturn:
        """End every rank. Under ULFM an abort hangs, so the others must have been told by message."""
        if not self.tolerant:
            self._comm.Abort(status)
        os._exit(status)

    def _match(self) -> None:
        try:
            if self.tolerant and self._comm.Get_failed().Get_size() > self._acknowledged:
                self._acknowledge_losses()
            while message := self._comm.Improbe(status=self._status):
                buffer = bytearray(self._status.Get_count(MPI.BYTE))
                queue = self._receiving.setdefault(self._status.Get_source(), deque())
                queue.append((message.Irecv(buffer), buffer, self._status.Get_tag()))
        except MPI.Exception as error:
            self._note_loss(error)

    def _done(self, peer: int, request: MPI.Request) -> bool:
        try:
            if request.Test():
                return True
        except MPI.Exception as error:
            self._note_loss(error)
            self.lost.add(peer)
        if peer in self.lost:
            _ABANDONED.append(request)
        return peer in self.lost

    def _note_loss(self, error: MPI.Exception) -> None:
        if not self.tolerant or error.Get_error_class() not in _LOSSES:
            raise RunError(f"MPI failed: {error}") from error
        self._acknowledge_losses()

    def _acknowledge_losses(self) -> None:
        self._acknowledged = self._comm.Ack_failed()
        failed = self._comm.Get_failed()
        self.lost.update(failed.Translate_ranks(None, self._comm.Get_group()))
