"""Rank 0's end of the wire: its phase, the sites' replies, and noticing when one falls silent."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from mpifgm.errors import FAILED, RunError
from mpifgm.messages import Message, Send
from mpifgm.records.claim import RENEWAL_SECONDS, Claim
from mpifgm.records.schema import BYTE_COLUMNS
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.membership import Membership, Status
from mpifgm.runtime.coordinator.status import StatusFile
from mpifgm.runtime.node import Ended, Node, Steps, say
from mpifgm.runtime.phases import RUN_MOVES, Phases
from mpifgm.transport.base import Transport

M = TypeVar("M", bound=Message)

_WATCH_SECONDS = 0.2


class SiteLost(RunError):
    pass


class Hub(Node):
    is_open = False  # to sites that dial in

    def __init__(self, transport: Transport, simulated: bool = False) -> None:
        super().__init__(transport, simulated)
        self.phase, self.members = Phases(RUN_MOVES), Membership(self.sites)
        self.claim: Claim | None = None
        self.request: m.Request | None = None
        self.on_mail: Callable[[], None] = lambda: None
        self.on_loss: Callable[[int], None] | None = None  # set once the run can go on without a site
        self.on_progress: Callable[[int, m.Progress], None] = lambda site, progress: None
        self.status = StatusFile()
        self.unseen_bytes: Counter[str] = Counter()  # between sites, or in earlier attempts
        self.seconds_given_up = 0.0  # of waiting for sites that never answered
        self._replies: dict[type, dict[int, Any]] = defaultdict(dict)
        self._pending: dict[type, set[int]] = {}
        self._named: set[int] = set()
        self._watched_at = self._renewed_at = time.monotonic()

    @property
    def live(self) -> set[int]:
        return self.members.live

    def broadcast(self, message: Message) -> None:
        self.wire.send(Send(site, message) for site in sorted(self.live))

    def halt(self, message: m.Halt) -> None:
        self.broadcast(message)

    def serve(self) -> None:
        self.take_in()
        self.on_mail()
        if not self.simulated and time.monotonic() - self._watched_at > _WATCH_SECONDS:
            self._watch()

    def wait(self, until: Callable[[], object]) -> Steps[None]:
        self.serve()
        while not until():
            yield False
            self.serve()

    def gather(self, kind: type[M], sites: Iterable[int] | None = None) -> Steps[dict[int, M]]:
        """One reply from each site, in rank order. A site that is lost meanwhile is left out."""
        pending = self._pending[kind] = (self.live if sites is None else set(sites)) - self._replies[kind].keys()
        yield from self.wait(lambda: not pending)
        return {site: reply for site, reply in sorted(self._replies.pop(kind, {}).items()) if site in self.live}

    def byte_counts(self) -> list[int]:
        """Rank 0 sends or receives every message, except those between sites, which they report."""
        return [self.wire.totals[column] + self.unseen_bytes[column] for column in BYTE_COLUMNS]

    def react(self, sender: int, message: Message) -> None:
        if sender not in self.live:
            return
        match message:
            case m.Heartbeat():
                pass
            case m.Trouble(exit_status, text):
                raise Ended(exit_status, text)
            case m.Leaving(why):
                self.lose(sender, why)
            case m.Request():
                self.request = self.request or message
            case m.Progress():
                self.unseen_bytes.update(bytes_peer=message.peer_bytes, bytes_control=message.peer_control_bytes)
                self.on_progress(sender, message)
            case _:
                self._replies[type(message)][sender] = message
                self._pending.get(type(message), set()).discard(sender)

    def listeners(self, last_beat: float) -> list[int]:
        return sorted(self.live)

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
        self.status.update(self.members, self.silence)
        timeout = self.config.site_timeout
        for site in sorted(self.live - self._replies[m.Farewell].keys()):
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

    def lose(self, site: int, why: str) -> None:
        if not (self.on_loss and self.config.fault_tolerance and len(self.live) > 1):
            raise SiteLost(f"site {site} {why}. Run the same command again to resume.")
        say(f"site {site} {why}; going on without it, and without what it learnt since its last round")
        self.send(site, m.Halt(FAILED, "rank 0 gave up waiting for this site"))
        self.wire.transport.lost.add(site)
        self.forget(site)

    def forget(self, site: int) -> None:
        was_live = site in self.live
        self.members.mark(site, Status.LOST)
        self.mail.discard(site)
        for pending in self._pending.values():
            pending.discard(site)
        if was_live and self.on_loss:
            self.on_loss(site)

    def blame(self, site: int) -> contextlib.AbstractContextManager[None]:
        """Around the handling of a site's message. Under MPI a site is trusted, and a fault is the run's."""
        return contextlib.nullcontext()
