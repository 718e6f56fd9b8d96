"""Who may be in a run. A roster says only what the transport decides: whether sites come and go, and are trusted.

Sites that dial in do come and go, and whatever goes wrong with one costs only that site.
"""

import contextlib
import dataclasses
import math
import time
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import tomli_w

from mpifgm import config as configs
from mpifgm.compression import update, workers
from mpifgm.compression.segments import Layout, Segment, anchor_bytes
from mpifgm.config import PATH_KEYS, RunConfig
from mpifgm.data.config import SITE_MARK
from mpifgm.errors import FAILED, INTERRUPTED, ProtocolError, RankFailed, Refusal, RunError
from mpifgm.messages import Message
from mpifgm.records.live import say
from mpifgm.runtime import messages as m
from mpifgm.runtime import placement, signals
from mpifgm.runtime.coordinator.hub import Hub, Lost, Status, sites_named
from mpifgm.runtime.node import Ended, Work, fingerprint, portable
from mpifgm.settings import flatten
from mpifgm.transport.base import Listener

_RECONNECTING_SECONDS = 3.0  # A round waits this long for a site whose connection broke.
_RETURNING_SECONDS = 10.0  # Once one site is back, a restart waits this long for the rest.
_FRAME_COPIES, _FRAME_SLACK = 3, 1 << 20  # The model's file holds a tied tensor under each of its names.
_LARGEST_NUMBER = 2**50


class SiteLost(RankFailed):
    """The run cannot go on without the site that the text names."""


class Roster:
    """The ranks of one launcher, or of the simulator. They are trusted, so a fault in one is the run's."""

    is_served = False

    def __init__(self, hub: Hub) -> None:
        self.hub, self.wanted, self._sites = hub, hub.sites, range(1, hub.sites + 1)
        self._places: dict[int, tuple[int, int]] = {}
        self._default_out = time.strftime("runs/%Y%m%d-%H%M%S")
        hub.members.set_all(self._sites, Status.JOINING)

    def gather(self, present: Collection[int], act: str, one_will_do: bool = False) -> Work[None]:
        """Waits until enough sites are `present` to go on."""

        def doing() -> str:
            return f"the start waits for {sites_named(set(self._sites) - set(present))} to {act}"

        yield from self.hub.wait(lambda: len(present) == len(self._sites), doing)

    def place(self, site: int, arrivals: Mapping[int, m.Arrival]) -> m.Placement | None:
        """None until enough is known."""
        hub = self.hub
        if len(arrivals) < len(self._sites):
            return None
        if not self._places:
            self._places = placement.share_hosts({0: placement.arrival()} | dict(sorted(arrivals.items())))
            hub.about["threads"] = placement.use_threads(hub.config.threads, self._places[0][1])
            workers.use(hub.about["threads"])
        return m.Placement(*self._places[site], hub.config.data.drift_at, self._default_out, hub.sites, "")

    def scripts_config(self, ready: m.Ready) -> RunConfig:
        return configs.validate(tomllib.loads(str(ready.config)))

    def has_our_config(self, ready: m.Ready) -> bool:
        return ready.fingerprint == fingerprint(self.hub.config)

    def checked(self, site: int, message: Message) -> Message:
        return message

    def blame(self, site: int, faults: type[Exception]) -> contextlib.AbstractContextManager[None]:
        """Surrounds the handling of a site's message. `faults` are the errors that may be the site's doing."""
        return contextlib.nullcontext()

    def let_go(self, lost: Lost, has_begun: bool) -> None:
        """Raises `SiteLost` if the run cannot go on without the site."""
        hub, site = self.hub, lost.site
        if not (has_begun and hub.config.fault_tolerance and hub.live):
            # It may still be alive, and must hear that the run has halted.
            hub.members.set_status(site, Status.JOINING)
            raise SiteLost(f"site {site} {lost.why}. Run the same command again to resume.")
        say(f"site {site} {lost.why}; going on without it, and without what it learnt since its last round")
        hub.send(site, m.Halt(FAILED, "rank 0 gave up waiting for this site"))
        hub.wire.transport.lost.add(site)

    def watch(self) -> Collection[int]:
        """Drops the sites that the transport has given up on. Returns those that must not be silent."""
        return self.hub.present

    def expect(self, sites: Collection[int]) -> None:
        """These sites were in the run that is being resumed."""

    def trust(self, sites: Collection[int]) -> None:
        """They are one job: its script may exchange anything, and a fault in one of them is the run's."""

    def learn_model(self, layout: Layout, sent: Mapping[int, Segment]) -> None:
        """`sent` is what a site's drift may hold."""


def check_servable(config: RunConfig) -> None:
    if config.protocol.name == "consensus":
        raise Refusal("Sites that dial in cannot reach each other, as consensus needs. Choose another protocol.name.")
    if config.sync.budget is not None:
        raise Refusal("sync.budget cannot foresee the sites that will have to catch up. Remove it.")
    if config.model.grows and (config.model.grow_at or config.data.drift not in ("none", "relabel")):
        raise Refusal("A model cannot grow while sites come and go. Remove model.grow_at and data.drift.")
    if config.ranks_per_site != 1:
        raise Refusal("A site that dials in has as many ranks as it is started with. Remove ranks_per_site.")


class InvitedRoster(Roster):
    """Training starts when `wanted` sites are there. With `overrides` the sites run scripts, whose keys they change."""

    is_served = True

    def __init__(self, hub: Hub, listener: Listener, wanted: int, overrides: Mapping[str, Any] | None) -> None:
        self.hub, self._listener, self.wanted, self._overrides = hub, listener, wanted, overrides
        self._segments: Mapping[int, Segment] = {}
        self._trusted: Collection[int] = ()
        self._expected: set[int] | None = None
        self._first_back_at: float | None = None
        self.gone: Callable[[], str | None] = lambda: None
        hub.sites = wanted
        self._count_invitations()

    def gather(self, present: Collection[int], act: str, one_will_do: bool = False) -> Work[None]:
        def doing() -> str:
            return f"the start waits for sites: {len(present)} of {self.wanted} are ready"

        yield from self.hub.wait(lambda: signals.received or self._are_enough(present, one_will_do), doing)
        if signals.received:
            raise Ended(INTERRUPTED, f"stopped by {signals.received} while waiting for sites")

    def place(self, site: int, arrivals: Mapping[int, m.Arrival]) -> m.Placement:
        self._count_invitations()
        hub, cores = self.hub, len(arrivals[site].cores)
        settings = dict(flatten(hub.config.table())) if self._overrides is None else self._overrides
        return m.Placement(0, cores, None, "", hub.sites, _for_the_sites(settings))

    def scripts_config(self, ready: m.Ready) -> RunConfig:
        """A site may name no code that the coordinator's own command line does not."""
        overrides = self._overrides or {}
        table = configs.overridden(tomllib.loads(str(ready.config)), overrides)
        config = configs.for_a_script(table)
        function = getattr(config.protocol, "safe_function", "")
        if ":" in function and "protocol.safe_function" not in overrides:
            raise Refusal(
                f"A site names the code {function!r}. To run it here, give serve that protocol.safe_function."
            )
        check_servable(config)
        return config

    def has_our_config(self, ready: m.Ready) -> bool:
        """A site that waited through a restart still has the old values of the keys that may change."""
        return self._overrides is None or ready.fingerprint[0] == fingerprint(self.hub.config)[0]

    def expect(self, sites: Collection[int]) -> None:
        self._expected, self.wanted = set(sites), len(sites) or 1

    def trust(self, sites: Collection[int]) -> None:
        self._trusted = sites
        self._listener.limit_frames(_LARGEST_NUMBER)

    def learn_model(self, layout: Layout, sent: Mapping[int, Segment]) -> None:
        self._segments = sent
        self.hub.about["threads"] = placement.use_threads(self.hub.config.threads, 1)
        workers.use(self.hub.config.threads or len(placement.arrival().cores))
        if not self._trusted:
            largest, schema = max(anchor_bytes(layout), anchor_bytes(sent.values())), self.hub.about.get("schema", "")
            self._listener.limit_frames(_FRAME_COPIES * largest + _FRAME_SLACK + 10 * len(schema))

    def checked(self, site: int, message: Message) -> Message:
        if isinstance(message, m.OF_GROWTH):
            raise RunError("a model cannot grow while sites come and go; add its parameters before join")
        interrupts = isinstance(message, m.Trouble) or (isinstance(message, m.Request) and message.interrupt)
        if interrupts and site not in self._trusted:
            raise ProtocolError("only the coordinator halts or interrupts the run")
        if isinstance(message, m.Digest | m.Leaving):  # The first answers the last step of the handshake.
            return message
        counts = [value for value in message.fields() if isinstance(value, int)]
        if not 0 <= getattr(message, "norm2", 0) < math.inf or not all(0 <= n < _LARGEST_NUMBER for n in counts):
            raise ProtocolError("a drift is not finite, or a count is out of range")
        if hasattr(message, "update"):
            return dataclasses.replace(message, update=update.checked(message.update, self._segments))  # type: ignore[type-var]
        return message

    @contextlib.contextmanager
    def blame(self, site: int, faults: type[Exception]) -> Iterator[None]:
        try:
            yield
        except (OSError, MemoryError):
            raise
        except faults as error:
            if site in self._trusted:
                raise
            if isinstance(error, Refusal):
                self._drop(site, f"is turned away: {str(error).rstrip('.')}", m.Halt(error.exit_status, str(error)))
            else:
                cause = str(error) if isinstance(error, RunError) else type(error).__name__
                self._expel(site, f"sent what cannot be taken ({cause})")

    def let_go(self, lost: Lost, has_begun: bool) -> None:
        """The site may come again, and does so by itself if it still runs."""
        if lost.site in self._trusted:
            raise SiteLost(f"{self.hub.name_of(lost.site)} {lost.why}, and the script cannot go on without it")
        if lost.hang_up:
            self._listener.hang_up(lost.site)
        going_on = "; going on without it" if self.hub.live or lost.was_live else ""
        say(f"{self.hub.name_of(lost.site)} {lost.why}{going_on}")

    def watch(self) -> Collection[int]:
        hub = self.hub
        if why := self.gone():
            raise SiteLost(why)
        self._count_invitations()
        for site in sorted(hub.present):
            is_needed = hub.config.timing != "free" or site in self._trusted  # Its loss costs more than a long wait.
            if trouble := self._listener.trouble(site, hub.config.site_timeout if is_needed else _RECONNECTING_SECONDS):
                hub.members.note_leaving(site, means_to_return=False, may_return=trouble.may_return)
                hub.members.barred |= set() if trouble.may_return else {site}
                (self._expel if trouble.is_its_fault else hub.drop)(site, trouble.why)
        return hub.present & hub.live

    def _are_enough(self, present: Collection[int], one_will_do: bool) -> bool:
        if one_will_do or not present:
            return bool(present)
        if self._expected is None:
            return len(present) >= self.wanted
        self._first_back_at = self._first_back_at or time.monotonic()
        waited = time.monotonic() - self._first_back_at
        return self._expected <= set(present) or waited > _RETURNING_SECONDS

    def _expel(self, site: int, why: str) -> None:
        self.hub.members.barred.add(site)
        self._drop(site, why, m.Halt(FAILED, f"the coordinator has dropped this site: it {why}"))

    def _drop(self, site: int, why: str, halt: m.Halt) -> None:
        self.hub.send(site, halt)
        if site in self.hub.present:
            self.hub.drop(site, why)
        else:
            self._listener.hang_up(site)

    def _count_invitations(self) -> None:
        self.hub.members.names = self.hub.about["names"] = self._listener.names()
        self.hub.sites = max(self.hub.sites, len(self.hub.members.names))


def _for_the_sites(settings: Mapping[str, Any]) -> str:
    """Sites are not told where the coordinator keeps its files."""
    told = {key: portable(key, value) if key in PATH_KEYS else value for key, value in settings.items()}
    told.pop("data.public_path", None)
    told.pop("model.init", None)  # The sites are sent the weights.
    for key in told.keys() & {"data.path", "data.test_path"}:
        told[key] = SITE_MARK if SITE_MARK in settings[key] else "the coordinator's"
    return tomli_w.dumps(configs.overridden({}, told))
