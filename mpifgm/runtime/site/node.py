"""A site's end of the wire: its phase, the orders that it has yet to obey, and who decides when it trains."""

import dataclasses
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from mpifgm.compression.segments import State
from mpifgm.config import RunConfig
from mpifgm.errors import ProtocolError
from mpifgm.messages import COORDINATOR, M, Message
from mpifgm.runtime import messages as m
from mpifgm.runtime import placement, signals
from mpifgm.runtime.node import Ended, Node, Work, is_mail
from mpifgm.runtime.phases import SITE_MOVES, Phases, SitePhase
from mpifgm.runtime.site.disclosure import Gate
from mpifgm.runtime.site.group.collectives import SiteGroup
from mpifgm.transport.base import Transport

_FINISHED_TRAINING = (SitePhase.DONE, SitePhase.DONE_PAUSED, SitePhase.CLOSING, SitePhase.ENDED)
# Loading data, saving and scoring may take any time.
_UNHURRIED = (SitePhase.OPENING, SitePhase.PAUSED, SitePhase.DONE_PAUSED, SitePhase.CLOSING)


class OwnTurns:
    """The free timing. The site trains whenever it is able to, and takes its mail as that comes."""

    goes_by_the_clock = True
    steps_when_ready = True  # A step takes effect as soon as it has come, and not only when the site must have it.

    def has_turn(self, phase: SitePhase, is_able: bool) -> bool:
        return phase is SitePhase.TRAINING and is_able

    def may_act(self, phase: SitePhase, is_able: bool) -> bool:
        return phase is not SitePhase.ENDED

    def takes_mail(self, phase: SitePhase, expects_some: bool) -> bool:
        return phase not in (SitePhase.PAUSED, SitePhase.DONE_PAUSED)


class JobTurns(OwnTurns):
    """Under `mpifgm launch`. A site leaves its mail until it needs it, which is after the same batch at every site."""

    goes_by_the_clock = steps_when_ready = False

    def takes_mail(self, phase: SitePhase, expects_some: bool) -> bool:
        return expects_some and super().takes_mail(phase, expects_some)


class DealtTurns:
    """A deterministic timing. Rank 0 names each batch and each message in a `Turn`, and the clock decides nothing."""

    goes_by_the_clock = steps_when_ready = False

    def has_turn(self, phase: SitePhase, is_able: bool) -> bool:
        return phase is SitePhase.GRANTED

    def may_act(self, phase: SitePhase, is_able: bool) -> bool:
        if phase is SitePhase.AWAY:
            return not is_able  # Anything more would depend on when the loop comes back.
        return phase not in (SitePhase.GRANTED, SitePhase.ENDED)

    def takes_mail(self, phase: SitePhase, expects_some: bool) -> bool:
        return False


class SiteNode(Node):
    """It is of a site that was launched with the others. `DiallingNode` changes what differs for one that dials in."""

    def __init__(self, transport: Transport, simulated: bool = False, site_group: SiteGroup | None = None) -> None:
        super().__init__(transport, simulated)
        self.site_group, self.ranks = site_group, site_group.size if site_group else 1
        self.number = site_group.info.number if site_group else self.rank
        self.about["site"] = self.rank
        self.phase = Phases(SITE_MOVES)
        self.turns: OwnTurns | DealtTurns = OwnTurns()
        self.waits_for: Callable[[], str] = lambda: "rank 0"
        self._has_written_stacks = False
        self.batches = self.batches_alone = 0
        self.share = 0.0
        self.gate = self.wire.gate = Gate(self.rank, hides_paths=False)
        self.orders: deque[Message] = deque()
        self.job: Callable[[Message], None] | None = None  # Under `mpifgm launch`, it is given `m.FOR_A_JOB`.
        self.shared_state: Callable[[Sequence[int]], State] | None = None
        self._request: m.Request | None = None
        self._place: m.Placement | None = None
        self.shown: dict[str, float | None] = {}  # This is for `mpifgm status`.
        self.shares_folder = False  # It writes into the very folder that rank 0 has.
        self.shows_progress = False  # Under a launcher, rank 0's bar shows the whole run.
        self.tells_the_user = self.rank == 1  # It says what holds at every site, as those share one terminal.
        self.attempt = -1  # the coordinator's, which its rounds are counted in

    def configure(self, config: RunConfig) -> None:
        super().configure(config)
        self.turns = JobTurns() if self.job else DealtTurns() if self.has_dealt_turns else OwnTurns()

    @property
    def done(self) -> bool:
        return self.phase.now in _FINISHED_TRAINING

    @property
    def has_own_folder(self) -> bool:
        """Whether the run's model and config are to be written there too."""
        return False

    def arrive(self) -> Work[m.Placement]:
        if not self._place:
            self.introduce(placement.arrival())
            self._place = yield from self.expect(m.Placement)
            self.sites = self._place.sites
        if self.site_group:  # rank 0 has seen only the leaders
            info = self.site_group.info
            return dataclasses.replace(self._place, local_rank=info.gpu, threads=info.threads)
        return self._place

    def introduce(self, message: m.Arrival | m.Offer | m.Ready) -> None:
        self.send(COORDINATOR, message)

    def tell_followers(self, *command: object) -> None:
        if self.site_group:
            self.site_group.tell(*command)

    def expect(self, *kinds: type[M]) -> Work[M]:
        self.take_in()
        while not self.orders:
            yield False
            self.take_in()
        order = self.orders.popleft()
        if not isinstance(order, kinds):
            raise ProtocolError(
                f"it expected {kinds[0].__name__} from rank 0, not {type(order).__name__}. "
                "Start the same program on every rank."
            )
        return order

    def take_in(self) -> None:
        self.active_at, self._has_written_stacks = time.monotonic(), False
        for sender, message in self.wire.receive():
            if is_mail(message):
                self.mail.hold(sender, message)
            else:
                self.react(sender, message)

    def listen(self) -> None:
        """Takes in what has arrived and passes a signal on, but acts on nothing."""
        self.take_in()
        if signals.received and self.phase.now is not SitePhase.ENDED:
            self.request_end(signals.received, interrupt=True)

    def request_end(self, reason: str, interrupt: bool = False) -> None:
        if not self._request:
            self._request = m.Request(reason, interrupt)
            self.send(COORDINATOR, self._request)

    def react(self, sender: int, message: Message) -> None:
        if isinstance(message, m.Halt):
            raise Ended(message.exit_status, message.text)
        if isinstance(message, m.WriteStacks):
            self.write_stacks(message.why)
        elif self.job and isinstance(message, m.FOR_A_JOB):
            self.job(message)
        elif not isinstance(message, m.Heartbeat):
            self.orders.append(message)

    def answer_fetches(self) -> None:
        """A job's script is shown only a copy of the shared model, so that can be sent wherever the script is."""
        for order in list(self.orders):
            if isinstance(order, m.Fetch) and self.shared_state and self.is_in_a_job:
                self.orders.remove(order)
                self.send(COORDINATOR, m.Snapshot(self.shared_state(order.segments)))

    def listeners(self, last_beat: float) -> list[int]:
        """A site that is stuck in a batch falls silent, though its process lives."""
        return [COORDINATOR] if self.phase.now in _UNHURRIED or self.active_at > last_beat else []

    def keep_alive(self) -> None:
        """A site that is stuck hears nothing, so it writes its stacks unasked, shortly before it is given up."""
        super().keep_alive()
        stuck = time.monotonic() - self.active_at
        is_late = stuck > self.config.site_timeout - self.heartbeat_seconds and self.phase.now not in _UNHURRIED
        if is_late and not (self._has_written_stacks or self.quiet):
            self._has_written_stacks = True
            self.write_stacks(f"site {self.rank} has not come to the end of a batch for {stuck:.0f} s")

    def standing(self) -> str:
        return f"in the phase {self.phase.now.name}, after {self.batches:,} batches, and waits for {self.waits_for()}"

    def own_file(self, out: Path, name: str) -> Path:
        """The folder may be shared with the other sites."""
        return out / f"{name}-{self.rank}.json"

    def config_and_folder(self, out: Path) -> tuple[str | None, str | None]:
        """What it tells of a script's, which rank 0 does not have."""
        return (self.config.toml(), str(out)) if self.rank == 1 else (None, None)

    def privacy_marker(self) -> Path | None:
        return None

    def keep_record_in(self, out: Path) -> None:
        """A folder that is shared is not written to until rank 0 has claimed it."""
        if self.folder and (self.config.data.is_at_the_sites or self.gate.is_private):
            self.gate.keep_record_in(self.own_file(out, "disclosed"))

    def guards_its_files(self) -> bool:
        """Whether it keeps their rare classes to itself, even if other sites read the same ones."""
        return False

    def batches_on_record(self) -> int:
        """Its privacy ledger must have this many. A launch on other sites deals them anew, so only the sign counts."""
        return min(1, self.batches)

    def gpu_to_tell(self) -> str:
        return "" if self.simulated else placement.uuid_of(torch.device(self.about.get("device", "cpu")))

    def heartbeat(self) -> m.Heartbeat:
        return m.Heartbeat(self.batches + self.batches_alone, self.wire.transport.pieces_from[COORDINATOR])

    def words_for_rank_0(self, ended: Ended) -> str:
        """A message may quote the site's data, so a site that has its own files tells only that it has ended."""
        has_own_files = self.gate.is_private or self.config.data.is_at_the_sites
        return self.that_it_has_ended(ended) if has_own_files else ended.text

    def that_it_has_ended(self, ended: Ended) -> str:
        return f"site {self.rank} has ended with status {ended.exit_status}; its own output says why"

    def whereabouts(self) -> str:
        return " in set-up" if self.phase.now is SitePhase.OPENING else f" at its batch {self.batches + 1}"
