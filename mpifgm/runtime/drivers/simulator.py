"""Every rank in one process, on a virtual clock. The ranks' code and frames are the same as under MPI."""

import contextlib
import heapq
import itertools
import resource
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mpifgm.config import RunConfig
from mpifgm.errors import ProtocolError
from mpifgm.records.live import say
from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.coordinator.roster import Roster
from mpifgm.runtime.coordinator.run import Coordinator
from mpifgm.runtime.node import Ended, Node, Work, needs_traceback
from mpifgm.runtime.site.node import SiteNode
from mpifgm.runtime.site.worker import work
from mpifgm.transport.base import MemoryTransport

_ATTENTION_SECONDS = 0.1  # rank 0 looks at the real clock this often, even if no message wakes it
SiteWork = Callable[[SiteNode, RunConfig, Path], Work[int]]


@dataclass
class Conditions:
    """In ticks. By default a site's speed follows its rate, and messages take no time."""

    batch_time: Callable[[int], float] | None = None
    latency: Callable[[int, int], float] = lambda sender, receiver: 0.0
    measured: Mapping[str, float] = field(default_factory=dict)  # A real run would measure these `Limits`.


class Simulator:
    """`site_work` is what each site does, which is to train the config's model unless it is given."""

    def __init__(
        self, config: RunConfig, out: Path, sites: int, conditions: Conditions | None = None, site_work: SiteWork = work
    ) -> None:
        self.conditions = conditions or Conditions()
        self.now = 0.0
        # An event is its time, its order of creation, its rank, and the frame that arrives, if that is the event.
        self._events: list[tuple[float, int, int, tuple[int, bytearray] | None]] = []
        self._order = itertools.count()
        self._last_arrival: dict[tuple[int, int], float] = {}
        self._scheduled: set[int] = set()
        self._rank = 0
        self._batch_time = self.conditions.batch_time or self._time_by_share
        self._fastest = 0.0
        self._ends = [MemoryTransport(rank, sites + 1, self._post) for rank in range(sites + 1)]
        self.hub = Hub(self._ends[0], simulated=True)
        self.hub.given_limits = self.conditions.measured
        self.sites = [SiteNode(end, simulated=True) for end in self._ends[1:]]
        self.running = {0: Coordinator(Roster(self.hub), None if config.is_for_a_script else config, out).run()}
        self.running |= {site.rank: site_work(site, config, out) for site in self.sites}

    @property
    def nodes(self) -> list[Node]:
        return [self.hub, *self.sites]

    def run(self) -> int:
        _allow_open_files(len(self.nodes) + 256)
        for rank in self.running:
            self._wake(rank, 0.0)
        try:
            return self._loop()
        except (Exception, Ended) as error:
            return self._fail(error)

    def _time_by_share(self, site: int) -> float:
        self._fastest = self._fastest or max(node.share for node in self.sites)
        return self._fastest / self.sites[site - 1].share

    def _loop(self) -> int:
        attended = time.monotonic()
        while self._events:
            self.now, _, rank, frame = heapq.heappop(self._events)
            if frame:
                self._ends[rank].inbox.append(frame)
                self._wake(rank, self.now)
                continue
            self._scheduled.discard(rank)
            self._rank = rank
            try:
                if rank in self.running and next(self.running[rank]):
                    self._wake(rank, self.now + self._batch_time(rank))
            except StopIteration as stop:
                del self.running[rank]
                if rank == 0:
                    return stop.value
            if time.monotonic() - attended > _ATTENTION_SECONDS and self._events:
                attended = time.monotonic()
                self._wake(0, self.now)
        self._rank = 0
        raise ProtocolError(f"no message is under way, and {self.hub.doing()}")

    def _post(self, sender: int, receiver: int, frame: bytearray) -> None:
        arrival = self.now + self.conditions.latency(sender, receiver)
        arrival = self._last_arrival[sender, receiver] = max(arrival, self._last_arrival.get((sender, receiver), 0))
        heapq.heappush(self._events, (arrival, next(self._order), receiver, (sender, frame)))

    def _wake(self, rank: int, when: float) -> None:
        if rank not in self._scheduled:  # a site in the middle of a batch sees its mail afterwards
            self._scheduled.add(rank)
            heapq.heappush(self._events, (when, next(self._order), rank, None))

    def _fail(self, error: BaseException) -> int:
        if needs_traceback(error):
            traceback.print_exception(error)
        ended = self.nodes[self._rank].explain(error)
        text = self.sites[self._rank - 1].words_for_rank_0(ended) if self._rank else ended.text
        say(ended.text)
        for steps in self.running.values():
            steps.close()
        for node in self.nodes:
            with contextlib.suppress(OSError):
                node.close("failed", ended.text if node.rank == self._rank else text)
        return ended.exit_status


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
