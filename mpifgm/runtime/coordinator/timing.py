"""When mail is delivered at rank 0, and who trains meanwhile. `site/node.py` has the sites' halves.

Under the free timing, mail is delivered as it comes. Under the deterministic ones, rank 0 deals out every turn. Every
site reports whom it has written to, so rank 0 knows of all mail in flight. It is delivered in waves, in sender order,
which makes the run independent of the network and the same when simulated.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from mpifgm.errors import ProtocolError
from mpifgm.messages import COORDINATOR
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.coordinator.quotas import Quotas
from mpifgm.runtime.node import Work
from mpifgm.runtime.phases import RunPhase


class FreeTiming:
    def __init__(self, hub: Hub) -> None:
        self.hub = hub

    @property
    def is_paused(self) -> bool:
        return self.hub.phase.now in (RunPhase.PAUSED, RunPhase.CONCLUDED, RunPhase.CLOSING)

    def due(self) -> Iterator[int]:
        """The sites whose next message is to be delivered now."""
        while not self.is_paused and (sender := self.hub.mail.next_sender()) is not None:
            yield sender

    def count_batches(self, site: int, batches: int) -> None:
        self.hub.members.count_batches(site, batches)

    def begin(self) -> Work[None]:
        yield from ()

    def advance(self) -> Work[None]:
        yield False

    def flush(self) -> Work[None]:
        """Delivers whatever is still held back."""
        yield from ()


class DealtTiming:
    is_paused = False  # A pause changes nothing here, as mail waits for its turn in any case.

    def __init__(self, hub: Hub, quotas: Quotas) -> None:
        self.hub = hub
        self._due: deque[int] = deque()
        self.tick = 0
        self._in_flight: deque[tuple[int, int, int]] = deque()  # due tick, sender, receiver
        self._ready: set[int] = set()
        self._quotas, self._shares = quotas, quotas.shares()
        self._speeds = [share / max(self._shares) for share in self._shares]
        hub.registry.register("turns", self._state, self._restore, of_the_round=True)

    def due(self) -> Iterator[int]:
        while self._due:
            if (sender := self._due.popleft()) in self.hub.live:
                yield sender

    def count_batches(self, site: int, batches: int) -> None:
        """Each batch has been counted at its turn."""

    def flush(self) -> Work[None]:
        yield from self.settle(everything=True)

    def begin(self) -> Work[None]:
        yield from self._turns({site: m.Turn((), False) for site in self.hub.live})
        yield from self.settle()

    def advance(self) -> Work[None]:
        """One tick: some sites train a batch, then what is due is delivered."""
        self._note(COORDINATOR, self.hub.mail.report())
        self._ready &= self.hub.live
        if self._ready:
            self.tick += 1
            yield from self._turns(dict.fromkeys(self._trainers(), m.Turn((), True)))
        elif self._in_flight:
            self.tick = self._in_flight[0][0]
        else:
            raise ProtocolError("every site is waiting, and no message is under way")
        yield from self.settle()

    def settle(self, everything: bool = False) -> Work[None]:
        self._note(COORDINATOR, self.hub.mail.report())
        while self._in_flight and (everything or self._in_flight[0][0] <= self.tick):
            self.tick = max(self.tick, self._in_flight[0][0])
            due = defaultdict(list)
            while self._in_flight and self._in_flight[0][0] <= self.tick:
                _, sender, receiver = self._in_flight.popleft()
                due[receiver].append(sender)
            self._due.extend(sorted(due.pop(COORDINATOR, ())))
            if self._due:
                yield True
            self._note(COORDINATOR, self.hub.mail.report())
            yield from self._turns({site: m.Turn(tuple(sorted(senders)), False) for site, senders in due.items()})

    def _state(self) -> dict[str, Any]:
        self._note(COORDINATOR, self.hub.mail.report())
        return {"tick": self.tick, "in_flight": list(self._in_flight)}

    def _restore(self, state: dict[str, Any]) -> None:
        self.tick, self._in_flight = state["tick"], deque(state["in_flight"])

    def _trainers(self) -> list[int]:
        ready = sorted(self._ready)
        if self.hub.config.timing == "lockstep":
            return [site for site in ready if self._trains_now(self._speeds[site - 1])]
        if quotas := self._quotas.current:
            weights = np.cumsum([quotas[site] - self.hub.members.site_batches[site] for site in ready])
        else:
            weights = np.cumsum([self._shares[site - 1] for site in ready])
        draw = np.random.default_rng([self.hub.config.seed, self.tick]).random() * weights[-1]
        return [ready[int(np.searchsorted(weights, draw, "right"))]]

    def _trains_now(self, speed: float) -> bool:
        return math.floor(self.tick * speed + 1e-9) > math.floor((self.tick - 1) * speed + 1e-9)

    def _turns(self, turns: dict[int, m.Turn]) -> Work[None]:
        sites = sorted(site for site in turns if site in self.hub.live)
        if not sites:
            return
        for site in sites:
            self.hub.send(site, turns[site])
        for site, report in (yield from self.hub.gather(m.Report, "take its turn", sites)).items():
            self._note(site, report.sent_to)
            self.hub.members.count_batches(site, self.hub.members.site_batches[site] + report.trained)
            (self._ready.add if report.ready else self._ready.discard)(site)
        self._note(COORDINATOR, self.hub.mail.report())  # the loss of a site makes rank 0 write

    def _note(self, sender: int, receivers: tuple[int, ...]) -> None:
        due = self.tick + self.hub.config.network.delay
        self._in_flight.extend((due, sender, receiver) for receiver in receivers)
