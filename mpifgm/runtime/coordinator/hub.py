"""Rank 0's end of the wire. It turns what arrives, and what fails to arrive, into events for the loop in `run.py`."""

import contextlib
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from mpifgm.errors import FOLDER_MOVED, RunError
from mpifgm.escaping import some_of
from mpifgm.messages import M, Message, Send
from mpifgm.records.checkpoints import Registry
from mpifgm.records.files import BYTE_COLUMNS
from mpifgm.records.live import RENEWAL_SECONDS, Claim, say
from mpifgm.runtime import messages as m
from mpifgm.runtime.node import Ended, Node, Work
from mpifgm.runtime.phases import RUN_MOVES, Phases
from mpifgm.transport.base import Transport

# Validating and saving may rightly take longer than a site may be silent.
_TIMEOUTS, _LEAST_SECONDS = 10, 60.0
_PIECES_A_HEARTBEAT = 8  # That is more than the heartbeats of both ends and their receipts come to.
_MOST_NAMED = 8


class StallWatch:
    """It notices a run whose sites are all alive, and which gets nowhere all the same.

    Progress is any message but a heartbeat, a batch that a heartbeat tells of, or a long frame on its way.
    """

    def __init__(self) -> None:
        self._batches: dict[int, int] = {}
        self._pieces_at_sites: Counter[int] = Counter()
        self._pieces_before: int | None = None
        self._progress_at, self._has_said, self._heartbeats = time.monotonic(), False, 0

    def heard(self, site: int, message: Message) -> None:
        if not isinstance(message, m.Heartbeat):
            self._note_progress()
            return
        self._heartbeats += 1
        self._pieces_at_sites[site] = message.pieces
        if self._batches.setdefault(site, message.batches) != message.batches:
            self._batches[site] = message.batches
            self._note_progress()

    def poll(self, timeout: float, has_sites: bool, pieces: Counter[int], doing: Callable[[], str]) -> str | None:
        """Returns why the run is to end, if it has stalled for too long."""
        seconds, limit = time.monotonic() - self._progress_at, max(_LEAST_SECONDS, _TIMEOUTS * timeout)
        if seconds < limit / _TIMEOUTS:
            return None
        moved = pieces.total() + self._pieces_at_sites.total()
        if self._pieces_before is None:
            self._pieces_before, self._heartbeats = moved, 0
        if not has_sites or moved - self._pieces_before > _PIECES_A_HEARTBEAT * (self._heartbeats + len(pieces)):
            self._note_progress()
        elif seconds > limit:
            return (
                f"nothing has moved for {seconds:.0f} s, and {doing()}. See what its rank is doing, or raise "
                "site_timeout if that is meant to take so long."
            )
        elif seconds > limit / 2 and not self._has_said:
            self._has_said = True
            say(f"nothing has moved for {seconds:.0f} s: {doing()}")
        return None

    def _note_progress(self) -> None:
        self._progress_at, self._has_said = time.monotonic(), False
        self._pieces_before, self._heartbeats = None, 0


def sites_named(sites: Collection[int]) -> str:
    return some_of([f"site {site}" for site in sorted(sites)], _MOST_NAMED)


class Status(Enum):
    JOINING = auto()
    TRAINING = auto()
    AWAY = auto()
    DONE = auto()
    LOST = auto()


class Membership:
    """Sites are numbered from 1, and each set is kept as it changes, since there may be a thousand."""

    def __init__(self) -> None:
        self.live: set[int] = set()  # A site is live once it has caught up.
        self.site_batches: dict[int, int] = {}
        self.batches = 0
        self.names: dict[int, str] = {}  # These are of the sites that have been invited.
        self.returning: dict[int, bool] = {}  # These left unfinished and may come back. True if they said so.
        self.barred: set[int] = set()  # These were expelled, or their invitations were revoked.
        self._by_status: dict[Status, set[int]] = {status: set() for status in Status}

    def those(self, status: Status) -> set[int]:
        return self._by_status[status]

    def set_status(self, site: int, status: Status) -> None:
        for sites in self._by_status.values():
            sites.discard(site)
        self._by_status[status].add(site)
        if status is Status.LOST:
            self.live.discard(site)
        elif status is not Status.JOINING:
            self.live.add(site)
            self.returning.pop(site, None)
            self.barred.discard(site)

    def set_all(self, sites: Iterable[int], status: Status) -> None:
        for site in sites:
            self.set_status(site, status)

    def note_leaving(self, site: int, means_to_return: bool, may_return: bool) -> None:
        if site in self.live and may_return and site not in self.those(Status.DONE):
            self.returning[site] = means_to_return
        elif not may_return:
            self.returning.pop(site, None)

    def status(self, site: int) -> Status | None:
        return next((status for status, sites in self._by_status.items() if site in sites), None)

    @property
    def all_done(self) -> bool:
        return len(self._by_status[Status.DONE]) == len(self.live) > 0

    def count_batches(self, site: int, batches: int) -> None:
        self.batches += batches - self.site_batches.get(site, 0)
        self.site_batches[site] = batches


class Heard(NamedTuple):
    site: int
    message: Message


class Unreadable(NamedTuple):
    site: int
    error: Exception


class Timed(NamedTuple):
    """A frame of this size took this long to cross a site's link."""

    site: int
    size: int
    seconds: float


class Lost(NamedTuple):
    site: int
    why: str
    was_live: bool
    hang_up: bool


Event = Heard | Unreadable | Timed | Lost


class Loops(NamedTuple):
    """What rank 0 allows for in the sites' loops. These are independent, and `job.py` has those of one script."""

    need_pacing: bool = True  # Otherwise they keep in step by themselves.
    need_monitoring: bool = True  # Otherwise a round ends by its length, where the protocol allows that.
    leave_the_terminal: bool = True  # Otherwise they draw a progress bar of their own there.
    exchange_wait: Callable[[list[float]], float] = max  # Of the sites' waits, it picks the one that a step has caused.
    less_work: str = "a smaller share in data.rates"  # A straggler can be given this.


class Hub(Node):
    def __init__(self, transport: Transport, simulated: bool = False) -> None:
        super().__init__(transport, simulated)
        self.phase, self.members, self.stalls = Phases(RUN_MOVES), Membership(), StallWatch()
        self.claim: Claim | None = None
        self.registry = Registry()
        self.request: m.Request | None = None
        self.loops = Loops()
        self.given_limits: Mapping[str, float] = {}  # A simulation tells the steering these, which it cannot measure.
        self.unseen_bytes: Counter[str] = Counter()  # These went between sites, or in earlier attempts.
        self.seconds_given_up = 0.0  # They were spent waiting for sites that never answered.
        self._events: deque[Event] = deque()
        self._doings: list[Callable[[], str]] = []
        self._replies: dict[type, dict[int, Any]] = defaultdict(dict)
        self._pending: dict[type, set[int]] = {}
        self._named: set[int] = set()
        self._renewed_at = time.monotonic()
        self.wire.on_bad_frame = lambda *fields: self._events.append(Unreadable(*fields))
        self.wire.on_timed_frame = lambda *fields: self._events.append(Timed(*fields))

    @property
    def live(self) -> set[int]:
        return self.members.live

    @property
    def present(self) -> set[int]:
        """The sites that are in the run or on their way in, and have not said farewell."""
        return (self.live | self.members.those(Status.JOINING)) - self._replies[m.Farewell].keys()

    # What the loop calls.

    def poll(self) -> Iterator[Event]:
        yield from self.raised()
        for site, message in self.wire.receive():
            yield from self.raised()
            self.stalls.heard(site, message)
            yield Heard(site, message)
        yield from self.raised()

    def raised(self) -> Iterator[Event]:
        """The events that rank 0's own work has led to."""
        while self._events:
            yield self._events.popleft()

    def drop(self, site: int, why: str, hang_up: bool = True) -> None:
        """The site is out at once. The rest of the run hears of that as an event."""
        if site in self.present:
            self._events.append(Lost(site, why, site in self.live, hang_up))
            self.members.set_status(site, Status.LOST)
            self.mail.discard(site)
            for pending in self._pending.values():
                pending.discard(site)

    def drop_the_silent(self, sites: Iterable[int]) -> None:
        timeout = self.config.site_timeout
        for site in sorted(sites):
            silence = self.silence(site)
            if site in self.wire.transport.lost:
                self.drop(site, "has died")
            elif silence > timeout:
                self.seconds_given_up += silence
                self.explain_the_hang(why := f"has been silent for {silence:.0f} s (site_timeout = {timeout:g})", site)
                self.drop(site, why)
            elif silence < 2 * self.heartbeat_seconds:
                self._named.discard(site)
            elif site not in self._named:
                self._named.add(site)
                say(f"waiting for site {site}, which has been silent for {silence:.0f} s")
        if stall := self.stalls.poll(timeout, bool(self.live), self.wire.transport.pieces_from, self.doing):
            self.explain_the_hang(stall)
            raise RunError(stall)

    def explain_the_hang(self, why: str, site: int = 0) -> None:
        why = f"site {site} {why}" if site else why
        self.write_stacks(why)
        self.broadcast(m.WriteStacks(why), self.present - {site})

    def keep_reply(self, site: int, message: Message) -> None:
        self._replies[type(message)][site] = message
        self._pending.get(type(message), set()).discard(site)

    # What the stages of a run call. A stage yields True for one more turn of the loop, and False when it must wait.

    def wait(self, until: Callable[[], object], doing: Callable[[], str] | None = None) -> Work[None]:
        with self.described_as(doing) if doing else contextlib.nullcontext():
            yield True
            while not until():
                yield False

    def gather(self, kind: type[M], act: str, sites: Iterable[int] | None = None) -> Work[dict[int, M]]:
        """One reply from each site, in rank order. A site that is lost meanwhile is left out."""
        pending = self._pending[kind] = (self.live if sites is None else set(sites)) - self._replies[kind].keys()

        def doing() -> str:
            return f"the run waits for {sites_named(pending) or 'no site'} to {act}"

        yield from self.wait(lambda: not pending, doing)
        return {site: reply for site, reply in sorted(self._replies.pop(kind, {}).items()) if site in self.live}

    def ask(self, request: Message, kind: type[M], act: str, site: int | None = None) -> Work[dict[int, M]]:
        """It goes to one site, or to all."""
        self.broadcast(request, sites := {site} if site else self.live)
        return self.gather(kind, act, sites)

    def ask_any(self, request: Message, kind: type[M], act: str) -> Work[M | None]:
        """If the site that is asked is lost, the next one is. None if no site is left."""
        while self.live:
            for reply in (yield from self.ask(request, kind, act, min(self.live))).values():
                return reply
        return None

    @contextlib.contextmanager
    def described_as(self, doing: Callable[[], str]) -> Iterator[None]:
        """`doing` says what is waited for, to `mpifgm status` and to whoever reads why the run has stalled."""
        self._doings.append(doing)
        try:
            yield
        finally:
            self._doings.pop()

    def doing(self) -> str:
        return self._doings[-1]() if self._doings else "the run is starting"

    def broadcast(self, message: Message, sites: Iterable[int] | None = None) -> None:
        self.wire.send(Send(site, message) for site in sorted(self.live if sites is None else sites))

    def byte_counts(self) -> list[int]:
        """Rank 0 sends or receives every message, except those between sites, which they report."""
        return [self.wire.totals[column] + self.unseen_bytes[column] for column in BYTE_COLUMNS]

    def name_of(self, site: int) -> str:
        return f"site {site} ({self.members.names[site]})" if site in self.members.names else f"site {site}"

    # What every rank has.

    def explain(self, error: BaseException) -> Ended:
        if isinstance(error, FileNotFoundError) and self.claim and not self.claim.is_in_place:
            error = RunError(FOLDER_MOVED.format(self.claim.folder))
        return super().explain(error)

    def standing(self) -> str:
        return f"in the phase {self.phase.now.name}, and {self.doing()}"

    def listeners(self, last_beat: float) -> list[int]:
        return sorted(self.live | self.members.those(Status.JOINING))

    def keep_alive(self) -> None:
        super().keep_alive()
        if self.claim and time.monotonic() - self._renewed_at > RENEWAL_SECONDS:
            self._renewed_at = time.monotonic()
            self.claim.renew()

    def close(self, status: str, reason: str) -> None:
        claim, self.claim = self.claim, None
        try:
            super().close(status, reason)
        finally:
            if claim:
                claim.release()
