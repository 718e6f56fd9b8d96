"""What every rank has: a wire, mail, a log and a clock.

A rank's work is a generator, so that MPI, the simulator and a user's loop can each drive it. It yields
True after training a batch, and False when it can do nothing until a message arrives.
"""

import contextlib
import faulthandler
import functools
import hashlib
import json
import socket
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from mpifgm.config import MAY_CHANGE, PATH_KEYS, RunConfig
from mpifgm.data.loading import watched_by
from mpifgm.errors import FAILED, INTERRUPTED, RankFailed, Refusal, RunError, Stopped
from mpifgm.escaping import printable
from mpifgm.messages import M, Message, Send
from mpifgm.records import live
from mpifgm.records.files import Log
from mpifgm.records.live import say
from mpifgm.runtime import messages, signals
from mpifgm.settings import flatten
from mpifgm.transport.base import Transport
from mpifgm.transport.wire import Wire
from mpifgm.version import VERSION

_BY_NAME: dict[str, type[Message]] = {cls.__name__: cls for cls in messages.MAIL}
assert len(_BY_NAME) == len(messages.MAIL), "checkpoints tell held messages apart by name"
T = TypeVar("T")
Work = Generator[bool, None, T]

_LONGEST_HEARTBEAT = 15.0

_SAYING_SECONDS = 5.0


class Mail:
    """The protocol's messages at one rank, held until the timing says to deliver them."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._held: dict[int, deque[Message]] = {}
        self.sent: Counter[int] = Counter()
        self.received = 0
        self.notes_receivers = False  # Under a deterministic timing, rank 0 must learn of every message.
        self.unreported: list[int] = []

    def post(self, sends: list[Send]) -> None:
        if sends:
            self._wire.send(sends)
            self.sent.update(send.to for send in sends)
            if self.notes_receivers:
                self.unreported += [send.to for send in sends]

    def report(self) -> tuple[int, ...]:
        """Who was sent a message since the last call."""
        destinations, self.unreported = tuple(self.unreported), []
        return destinations

    def hold(self, sender: int, message: Message) -> None:
        self._held.setdefault(sender, deque()).append(message)
        self.received += 1

    def has(self, senders: Iterable[int]) -> bool:
        return all(len(self._held.get(sender, ())) >= count for sender, count in Counter(senders).items())

    def peek(self, sender: int) -> Message:
        return self._held[sender][0]

    def take(self, sender: int) -> Message:
        message = self._held[sender].popleft()
        if not self._held[sender]:
            del self._held[sender]
        return message

    def pluck(self, kind: type[M]) -> list[tuple[int, M]]:
        """Takes these out of turn, for a rank that cannot act on the mail before them."""
        found = [(sender, m) for sender, queue in self._held.items() for m in queue if isinstance(m, kind)]
        for sender in {sender for sender, _ in found}:
            self._held[sender] = deque(m for m in self._held[sender] if not isinstance(m, kind))
            if not self._held[sender]:
                del self._held[sender]
        return found

    def next_sender(self) -> int | None:
        return next(iter(self._held), None)

    def discard(self, sender: int) -> None:
        self._held.pop(sender, None)

    def clear(self) -> None:
        self._held, self.unreported = {}, []

    def state_dict(self) -> list[tuple[int, str, tuple[Any, ...]]]:
        return [(sender, type(m).__name__, m.fields()) for sender, queue in self._held.items() for m in queue]

    def load_state_dict(self, held: Iterable[tuple[int, str, tuple[Any, ...]]]) -> None:
        for sender, name, values in held:
            self._held.setdefault(sender, deque()).append(_BY_NAME[name].from_fields(values))


class Ended(BaseException):
    """The run is over before its time, for a reason that has been put into words already."""

    def __init__(self, exit_status: int, text: str, is_said_elsewhere: bool = False) -> None:
        super().__init__(text)
        self.exit_status, self.text, self.is_said_elsewhere = exit_status, text, is_said_elsewhere


def is_mail(message: Message) -> bool:
    return _BY_NAME.get(type(message).__name__) is type(message)


class Node:
    def __init__(self, transport: Transport, simulated: bool) -> None:
        self.wire = Wire(transport, messages.ALL)
        self.rank, self.sites, self.simulated = transport.rank, transport.size - 1, simulated
        self.number = self.rank  # among all processes, where `rank` counts only those that speak for a site
        self.mail = Mail(self.wire)
        self.config = RunConfig()  # until the run's own is known
        self.log: Log | None = None
        self.folder: Path | None = None
        live.keep_warnings_in(None)
        self.about: dict[str, Any] = {"host": socket.gethostname()}
        self.born = self.active_at = time.monotonic()  # `born` moves back by the length of earlier attempts
        self._heard: dict[int, tuple[int, float]] = {}  # pieces from each rank, and when that number last rose
        self.times = {"compute": 0.0, "transfer": 0.0}
        self.quiet = False  # no more heartbeats: the byte counts are about to be final
        self.is_in_a_job = False  # The ranks run one script, under `mpifgm launch`.
        self._beat_at = self.born

    def configure(self, config: RunConfig) -> None:
        self.config = config
        self.mail.notes_receivers = self.has_dealt_turns
        self._heard = {}

    @property
    def may_lag(self) -> bool:
        """Whether anything may go by the real clock."""
        return self.config.timing == "free" and not self.simulated

    @property
    def has_dealt_turns(self) -> bool:
        """A job's sites keep in step by their batch numbers, so they need no turns to be deterministic."""
        return self.config.timing != "free" and not self.is_in_a_job

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.born

    @property
    def heartbeat_seconds(self) -> float:
        return min(_LONGEST_HEARTBEAT, self.config.site_timeout / 4)

    def send(self, to: int, message: Message) -> None:
        self.wire.send([Send(to, message)])

    def silence(self, rank: int) -> float:
        """Seconds since any part of a frame came from `rank`, as closely as this is asked."""
        pieces, now = self.wire.transport.pieces_from[rank], time.monotonic()
        if self._heard.get(rank, (None,))[0] != pieces:
            self._heard[rank] = pieces, now
        return now - self._heard[rank][1]

    def keep_alive(self) -> None:
        """Called a few times a second from another thread, under MPI."""
        with self.wire.lock:
            if not self.quiet and time.monotonic() - self._beat_at > self.heartbeat_seconds:
                sends = [Send(rank, self.heartbeat()) for rank in self.listeners(self._beat_at)]
                self.wire.send(sends)
                self._beat_at = time.monotonic() if sends else self._beat_at

    def heartbeat(self) -> messages.Heartbeat:
        return messages.Heartbeat()

    def listeners(self, last_beat: float) -> list[int]:
        """Who should hear now that this rank is alive."""
        raise NotImplementedError

    def fall_quiet(self) -> None:
        with self.wire.lock:
            self.quiet = True

    @contextlib.contextmanager
    def timed(self, activity: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.times[activity] += time.monotonic() - start

    def time_columns(self, elapsed: float) -> tuple[float, float, float]:
        compute, transfer = self.times["compute"], self.times["transfer"]
        return compute, transfer, max(0.0, elapsed - compute - transfer)

    def write_stacks(self, why: str) -> None:
        """For whoever has to find out afterwards why the run stood still."""
        if self.folder:
            with contextlib.suppress(OSError), (self.folder / f"hang-rank-{self.number}.txt").open("a") as file:
                when = time.strftime("%Y-%m-%d %H:%M:%S")
                print(f"{when}: {printable(why)}\nRank {self.number} is {self.standing()}.", file=file, flush=True)
                faulthandler.dump_traceback(file)

    def standing(self) -> str:
        """Its phase, and what it waits for."""
        raise NotImplementedError

    def open_log(self, folder: Path, attempt: int) -> None:
        self.folder = folder
        live.keep_warnings_in(folder / f"warnings-rank-{self.number}.txt")
        about = {"config": self.config.table(), "sites": self.sites, "simulated": self.simulated}
        self.log = Log(folder, self.number, attempt, self.about | about | {"versions": _versions()})

    def close(self, status: str, reason: str) -> None:
        log, self.log = self.log, None
        if log:
            for row in self.wire.rows():
                log.add("messages", *row)
            log.close(self.seconds, status, reason)

    def explain(self, error: BaseException) -> Ended:
        return explain(error, f"rank {self.number} failed{self.whereabouts()}")

    def whereabouts(self) -> str:
        return ""


def explain(error: BaseException, who_failed: str) -> Ended:
    if isinstance(error, Ended):
        return error
    if isinstance(error, Stopped):
        return Ended(INTERRUPTED, str(error))
    if isinstance(error, Refusal | RankFailed):
        return Ended(error.exit_status if isinstance(error, Refusal) else FAILED, str(error))
    cause = str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"
    return Ended(FAILED, f"{who_failed}: {cause}")


def needs_traceback(error: BaseException) -> bool:
    return not isinstance(error, Ended | Refusal | RunError | OSError)


def fingerprint(config: RunConfig) -> tuple[bytes, bytes]:
    """It is equal for ranks that mean the same run, wherever each host keeps its files.

    Its second part is of the keys that may change from one start to the next.
    """
    own = (*PATH_KEYS, "device", "threads", "data.drift_at")
    parts: tuple[list[Any], list[Any]] = [], []
    for key, value in sorted(flatten(config.table())):
        if key not in own or key.startswith("protocol."):
            parts[key.startswith(MAY_CHANGE)].append((key, portable(key, value) if key in PATH_KEYS else value))
    lasting, changeable = (hashlib.sha256(json.dumps(part).encode()).digest()[:6] for part in parts)
    return lasting, changeable


def portable(key: str, reference: str) -> str:
    """A graph's file by what it holds; any other by its name, without the folder."""
    if key == "protocol.graph" and Path(reference).is_file():
        return " ".join(Path(reference).read_text("utf-8-sig").split())
    return Path(reference).name


@functools.cache
def _versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("torch", "numpy", "mpi4py", "h5py")}
    return {"mpifgm": VERSION, "python": sys.version.split()[0]} | libraries


def attentively(take_in: Callable[[], None], speaks: bool) -> contextlib.AbstractContextManager[None]:
    """While a rank reads its data, it obeys a signal. A site takes its messages in, as rank 0 may halt the run."""
    said_at = time.monotonic()

    def watch(path: Path, share: float | None) -> None:
        nonlocal said_at
        if signals.received:
            raise Stopped(f"stopped by {signals.received} while reading {path}; nothing has been changed")
        take_in()
        if speaks and time.monotonic() - said_at > _SAYING_SECONDS:
            said_at = time.monotonic()
            say(f"waiting for another rank to read {path}" if share is None else f"reading {path}: {share:.0%}")

    return watched_by(watch)
