"""Rank 0's end of the wire when sites dial in. Whatever goes wrong with a site costs the run only that site."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterator

from mpifgm.compression.checks import check_drift
from mpifgm.compression.segments import Segment
from mpifgm.errors import FAILED, REFUSED, ProtocolError, Refusal, RunError
from mpifgm.learning.scoring import Score
from mpifgm.messages import Message
from mpifgm.protocols import growth
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.coordinator.membership import Membership, Status
from mpifgm.runtime.node import Steps, say
from mpifgm.transport.base import Switchboard
from mpifgm.transport.invitations import Invitations
from mpifgm.transport.wire import Anew

_RECONNECTING_SECONDS = 3.0  # for which a round waits for a site whose connection broke
_ENTERING = (m.Arrival, m.Offer, m.Ready, m.Digest, m.Weights)
_LONGEST_TEXT = 500
_LARGEST_NUMBER = 2**50


class OpenHub(Hub):
    is_open = True

    def __init__(self, transport: Switchboard, invitations: Invitations, least_sites: int) -> None:
        super().__init__(transport)
        self.switchboard, self._invitations, self.members = transport, invitations, Membership(0)
        self.sites = least_sites
        self.segments: dict[int, Segment] = {}
        self.admission: Callable[[int], Steps[None]]
        self._entering: dict[int, tuple[Steps[None], deque[Message]]] = {}
        self.wire.on_bad_frame = lambda site, error: self.expel(site, f"sent what cannot be taken ({error})")
        self._count_invitations()

    def serve(self) -> None:
        super().serve()
        for site, (steps, _) in list(self._entering.items()):
            with self.blame(site):
                if site in self._entering and next(steps, None) is None:
                    self._entering.pop(site, None)

    def hear(self, site: int) -> Steps[Message]:
        """The next message of a site that is entering."""
        while not self._entering[site][1]:
            yield False
        return self._entering[site][1].popleft()

    def sort(self, sender: int, message: Message) -> None:
        with self.blame(sender):
            match message:
                case Anew():
                    self._welcome(sender)
                case m.Leaving(why):
                    self.lose(sender, _plain(why))
                case _ if sender in self.live:
                    self._check(message)
                    super().sort(sender, message)
                case _ if sender in self._entering and isinstance(message, _ENTERING):
                    if len(waiting := self._entering[sender][1]) > len(_ENTERING):
                        raise ProtocolError("it does not wait for answers")
                    waiting.append(message)

    def halt(self, message: m.Halt) -> None:
        for site in sorted(self.live | self._entering.keys()):
            self.send(site, message)

    def lose(self, site: int, why: str) -> None:
        """The site may come again, and does so by itself if it still runs."""
        self.switchboard.hang_up(site)
        self._part_with(site, why)

    def expel(self, site: int, why: str) -> None:
        self.send(site, m.Halt(FAILED, f"the coordinator has dropped this site: it {why}"))
        self.lose(site, why)

    def turn_away(self, site: int, exit_status: int, text: str) -> None:
        self.send(site, m.Halt(exit_status, text))
        self.lose(site, f"is turned away: {text.rstrip('.')}")

    @contextlib.contextmanager
    def blame(self, site: int) -> Iterator[None]:
        try:
            yield
        except OSError:
            raise
        except Refusal as refusal:
            self.turn_away(site, REFUSED, str(refusal))
        except Exception as error:
            cause = str(error) if isinstance(error, RunError) else type(error).__name__
            self.expel(site, f"sent what cannot be taken ({cause})")

    def _welcome(self, site: int) -> None:
        self._count_invitations()
        self._part_with(site, "has started again")
        self.members.mark(site, Status.JOINING)
        self._entering[site] = self.admission(site), deque()

    def _part_with(self, site: int, why: str) -> None:
        if self._entering.pop(site, None) or site in self.live:
            say(f"site {site} ({self.status.names.get(site)}) {why}; going on without it")
            self.forget(site)

    def _check(self, message: Message) -> None:
        if isinstance(message, growth.MESSAGES):
            raise RunError("a model cannot grow while sites come and go; add its parameters before join")
        if isinstance(message, m.Trouble) or (isinstance(message, m.Request) and message.interrupt):
            raise ProtocolError("only the coordinator halts or interrupts the run")
        check_drift(getattr(message, "packed", {}), self.segments)
        if isinstance(message, m.Progress):
            Score(*map(float, message.own)), Score(*map(float, message.shared))  # type: ignore[arg-type]
        counts = [value for value in message.fields() if isinstance(value, int)]
        if not 0 <= getattr(message, "norm2", 0) < math.inf or not all(0 <= n < _LARGEST_NUMBER for n in counts):
            raise ProtocolError("a drift is not finite, or a count is out of range")

    def _watch(self) -> None:
        self._count_invitations()
        # Under a deterministic timing, losing a site costs more than waiting for it.
        patience = self.config.site_timeout if self.mail.conducted else _RECONNECTING_SECONDS
        for site in sorted((self.live - self._replies[m.Farewell].keys()) | self._entering.keys()):
            if trouble := self.switchboard.trouble(site, patience):
                (self.expel if trouble.startswith("sent") else self.lose)(site, trouble)
        super()._watch()

    def _count_invitations(self) -> None:
        self.status.names = {site: guest.name for site, guest in self._invitations.all().items()}
        self.sites = max(self.sites, len(self.status.names))


def _plain(text: str) -> str:
    """A site's words reach a terminal."""
    return "".join(filter(str.isprintable, text[:_LONGEST_TEXT])).rstrip(".")
