"""Rank 0's end of the wire: its phase, the sites' replies, and noticing when a site or the whole run falls silent.

Every site comes in by the same handshake (`admission.py`). A `Roster` says only what the transport decides: whether
sites may come and go, and how far they are trusted.
"""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any, Protocol, TypeVar

from mpifgm.errors import FOLDER_MOVED, RunError
from mpifgm.messages import Message, Send
from mpifgm.records.claim import RENEWAL_SECONDS, Claim
from mpifgm.records.schema import BYTE_COLUMNS
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.membership import Membership, Status
from mpifgm.runtime.coordinator.stalls import StallWatch, sites_named
from mpifgm.runtime.coordinator.status import StatusFile
from mpifgm.runtime.node import Ended, Node, Work, say
from mpifgm.runtime.phases import RUN_MOVES, Phases
from mpifgm.transport.base import Transport
from mpifgm.transport.wire import Anew

M = TypeVar("M", bound=Message)

_WATCH_SECONDS = 0.2
_LONGEST_TEXT = 500


class SiteLost(RunError):
    pass


class SitePolicy(Protocol):
    """The part of a `Roster` that the hub asks."""

    def checked(self, message: Message) -> Message: ...

    def blame(self, site: int, faults: type[Exception]) -> contextlib.AbstractContextManager[None]:
        """Surrounds the handling of a site's message. `faults` are the errors that may be the site's doing."""

    def lose(self, site: int, why: str, hang_up: bool = True) -> None: ...

    def watch(self) -> Collection[int]:
        """Drops the sites that the transport has given up on. Returns those that must not be silent."""

    def awaited_at_a_halt(self) -> set[int]: ...


class Entrance(Protocol):
    """The part of `Admission` that the hub asks."""

    def begin(self, site: int) -> None: ...

    def take(self, site: int, message: Message) -> None: ...

    def abandon(self, site: int) -> None: ...

    def advance(self) -> None: ...


class Hub(Node):
    def __init__(self, transport: Transport, simulated: bool = False) -> None:
        super().__init__(transport, simulated)
        self.phase, self.members = Phases(RUN_MOVES), Membership()
        self.policy: SitePolicy
        self.entrance: Entrance
        self.claim: Claim | None = None
        self.request: m.Request | None = None
        self.on_mail: Callable[[], None] = lambda: None
        self.on_loss: Callable[[int], None] | None = None  # It is set once the run can go on without a site.
        self.on_progress: Callable[[int, m.Progress], None] = lambda site, progress: None
        self.doing: Callable[[], str] = lambda: "the run is starting"
        self.status, self.stalls = StatusFile(), StallWatch()
        self.unseen_bytes: Counter[str] = Counter()  # These went between sites, or in earlier attempts.
        self.seconds_given_up = 0.0  # They were spent waiting for sites that never answered.
        self._replies: dict[type, dict[int, Any]] = defaultdict(dict)
        self._pending: dict[type, set[int]] = {}
        self._named: set[int] = set()
        self._watched_at = self._renewed_at = time.monotonic()

    @property
    def live(self) -> set[int]:
        return self.members.live

    @property
    def present(self) -> set[int]:
        """The sites that are in the run or on their way in, and have not said farewell."""
        return (self.live | self.members.those(Status.JOINING)) - self._replies[m.Farewell].keys()

    def explain(self, error: BaseException) -> Ended:
        if isinstance(error, FileNotFoundError) and self.claim and not self.claim.is_in_place:
            error = RunError(FOLDER_MOVED.format(self.claim.folder))
        return super().explain(error)

    def broadcast(self, message: Message) -> None:
        self.wire.send(Send(site, message) for site in sorted(self.live))

    def halt(self, message: m.Halt) -> None:
        self.wire.send(Send(site, message) for site in sorted(self.live | self.present))

    def serve(self) -> None:
        self.take_in()
        self.on_mail()
        self.entrance.advance()
        if not self.simulated and time.monotonic() - self._watched_at > _WATCH_SECONDS:
            self._watch()

    def wait(self, until: Callable[[], object], doing: Callable[[], str] | None = None) -> Work[None]:
        """`doing` says what is waited for, to `mpifgm status` and to whoever reads why the run has stalled."""
        before, self.doing = self.doing, doing or self.doing
        self.serve()
        while not until():
            yield False
            self.serve()
        self.doing = before

    def gather(self, kind: type[M], act: str, sites: Iterable[int] | None = None) -> Work[dict[int, M]]:
        """One reply from each site, in rank order. A site that is lost meanwhile is left out."""
        pending = self._pending[kind] = (self.live if sites is None else set(sites)) - self._replies[kind].keys()
        yield from self.wait(lambda: not pending, lambda: f"the run waits for {sites_named(pending)} to {act}")
        return {site: reply for site, reply in sorted(self._replies.pop(kind, {}).items()) if site in self.live}

    def byte_counts(self) -> list[int]:
        """Rank 0 sends or receives every message, except those between sites, which they report."""
        return [self.wire.totals[column] + self.unseen_bytes[column] for column in BYTE_COLUMNS]

    def sort(self, sender: int, message: Message) -> None:
        self.stalls.heard(sender, message)
        with self.policy.blame(sender, Exception):
            if isinstance(message, Anew):
                self.policy.lose(sender, "has started again", hang_up=False)
                self.members.mark(sender, Status.JOINING)
                self.entrance.begin(sender)
            elif isinstance(message, m.Leaving):
                self.members.note_leaving(sender, message.means_to_return, message.means_to_return)
                self.lose(sender, _plain(message.why))
            elif sender in self.live:
                super().sort(sender, self.policy.checked(message))
            elif sender in self.members.those(Status.JOINING):
                self.react(sender, self.policy.checked(message) if isinstance(message, m.Trouble) else message)

    def react(self, sender: int, message: Message) -> None:
        match message:
            case m.Heartbeat():
                pass
            case m.Trouble():
                raise Ended(*message.fields())
            case _ if sender not in self.live:
                self.entrance.take(sender, message)
            case m.Request():
                self.request = self.request or message
            case m.Progress():
                self.unseen_bytes.update(bytes_peer=message.peer_bytes, bytes_control=message.peer_control_bytes)
                self.on_progress(sender, message)
            case _:
                self._replies[type(message)][sender] = message
                self._pending.get(type(message), set()).discard(sender)

    def lose(self, site: int, why: str) -> None:
        self.policy.lose(site, why)

    def forget(self, site: int) -> None:
        was_live = site in self.live
        self.members.mark(site, Status.LOST)
        self.entrance.abandon(site)
        self.mail.discard(site)
        for pending in self._pending.values():
            pending.discard(site)
        if was_live and self.on_loss:
            self.on_loss(site)

    def name_of(self, site: int) -> str:
        return f"site {site} ({self.status.names[site]})" if site in self.status.names else f"site {site}"

    def listeners(self, last_beat: float) -> list[int]:
        return sorted(self.live | self.members.those(Status.JOINING))

    def keep_alive(self) -> None:
        super().keep_alive()
        if self.claim and time.monotonic() - self._renewed_at > RENEWAL_SECONDS:
            self._renewed_at = time.monotonic()
            self.claim.renew()

    def close(self, status: str, reason: str) -> None:
        claim, self.claim = self.claim, None
        self.status.remove()
        try:
            super().close(status, reason)
        finally:
            if claim:
                claim.release()

    def _watch(self) -> None:
        self._watched_at = time.monotonic()
        self.status.update(self.members, self.silence, self.doing)
        timeout = self.config.site_timeout
        for site in sorted(self.policy.watch()):
            silence = self.silence(site)
            if site in self.wire.transport.lost:
                self.lose(site, "has died")
            elif silence > timeout:
                self.seconds_given_up += silence
                self.lose(site, f"has been silent for {silence:.0f} s (site_timeout = {timeout:g})")
            elif silence < 2 * self.heartbeat_seconds:
                self._named.discard(site)
            elif site not in self._named:
                self._named.add(site)
                say(f"waiting for site {site}, which has been silent for {silence:.0f} s")
        self.stalls.look(timeout, bool(self.live), self.wire.transport.pieces_from, self.doing)


def _plain(text: str) -> str:
    """A site's words are kept to one line, so that they cannot pass for the coordinator's."""
    return " ".join(text[:_LONGEST_TEXT].split()).rstrip(".")
