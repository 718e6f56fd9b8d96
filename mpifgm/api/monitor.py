"""Monitoring any query over a distributed stream, with no model and no torch.

Each site adds its updates to a vector. The `estimate` E is the mean of the sites' vectors when they last
synchronised, and the true mean X keeps `zeta(X, E) >= 0`.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np

from mpifgm.compression.dense import deflated
from mpifgm.compression.update import AS_IT_WAS, Capture, Rate, SharedStep, Update
from mpifgm.errors import Refusal
from mpifgm.messages import COORDINATOR, Send
from mpifgm.protocols import fgm, gm, safe
from mpifgm.protocols.base import Merger, Setting
from mpifgm.protocols.pacing import Terms
from mpifgm.protocols.rounds import RoundCoordinator
from mpifgm.runtime.messages import Finish, Resting
from mpifgm.transport.base import Transport, instant_network
from mpifgm.transport.wire import Wire

Zeta = Callable[[np.ndarray, np.ndarray], float]
Method = Literal["fgm", "fgm-rebalance", "gm"]

_MESSAGES = (*fgm.DEFINITION.messages, Resting, Finish)
_MONITORED, _FORWARDING = Terms(1.0, 0), Terms(math.inf, 1)


class _Summary(Merger):
    """E and an offset from it: a site's drift, or the coordinator's balance. Nothing is ever rounded."""

    def __init__(self, size: int, sites: int) -> None:
        self.anchor, self.offset, self._sites = np.zeros(size), np.zeros(size), sites

    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        return self.anchor, self.offset

    def drift_norm2(self) -> float:
        return float(self.offset @ self.offset)

    balance_norm2 = drift_norm2

    def capture(self, batches: int = 1, rate: Rate = AS_IT_WAS) -> Capture:
        return Capture(self.drift_norm2(), self._take())

    def _take(self) -> Update:
        update = Update({0: deflated(self.offset)}) if self.offset.any() else Update()
        self.offset[:] = 0
        return update

    def apply(self, step: Update) -> None:
        if not step.is_empty:
            self.anchor = self.anchor + step.tensors[0].values() / self._sites

    def add(self, update: Update, site: int = 0, late: bool = False, batches: int = 1) -> None:
        self.offset += update.tensors[0].values()

    def step(self, contributors: int, final: bool, sites: int = 1) -> SharedStep:
        self.apply(total := self._take())
        return SharedStep(total)


class _StreamRounds(RoundCoordinator):
    """Every site counts in the mean. While there is no safe zone around E, each update ends a round."""

    query: Zeta

    def collected(self) -> list[Send]:
        self.contributors = set(self.live)
        return super().collected()

    def first_terms(self) -> Terms:
        anchor = self.merger.vectors()[0]
        return _MONITORED if anchor.any() and self.query(anchor, anchor) > 0 else _FORWARDING

    def next_terms(self) -> Terms:
        return self.first_terms()


class _StreamFgm(_StreamRounds, fgm.FgmCoordinator):
    pass


class _Party:
    def __init__(self, transport: Transport, zeta: Zeta, size: int, method: Method) -> None:
        if method not in ("fgm", "fgm-rebalance", "gm"):
            raise Refusal(f'method should be "fgm", "fgm-rebalance" or "gm", not {method!r}.')
        if transport.size < 2:
            raise Refusal("A monitor needs a coordinator and at least one site. Start it with mpirun -n k+1.")
        rank, sites = transport.rank, transport.size - 1
        self.wire, self.summary = Wire(transport, _MESSAGES), _Summary(size, sites)
        self.done: set[int] = set()
        config = fgm.Config(threshold=1.0, rebalance="safe" if method == "fgm-rebalance" else "off")
        parts = config, Setting([1 / sites] * sites, zeta=safe.from_user(zeta)), self.summary
        self.machine: Any
        if rank:
            self.machine = (gm.GmSite if method == "gm" else fgm.FgmSite)(rank, *parts)
        else:
            self.machine = (_StreamRounds if method == "gm" else _StreamFgm)(*parts)
            self.machine.query = zeta
        self.wire.send(self.machine.start())

    def update(self, index: Any, amount: Any) -> bool:
        """Whether anything had to be sent."""
        np.add.at(self.summary.offset, index, amount)
        self.wire.send(sends := self.machine.after_batch())
        return bool(sends)

    def serve(self) -> bool:
        """Whether anything had arrived."""
        sender = None
        for sender, message in self.wire.receive():
            if isinstance(message, Resting | Finish):
                self.done.add(sender)
            else:
                self.wire.send(self.machine.handle(sender, message))
        if not self.wire.rank:
            self.machine.notes.clear()
        return sender is not None


class _Monitor:
    _own: _Party

    @property
    def estimate(self) -> np.ndarray:
        return self._own.summary.anchor.copy()

    @property
    def rounds(self) -> int:
        return self._own.machine.round

    @property
    def bytes_total(self) -> int:
        """All that this rank sent and received; at the coordinator, that is everything."""
        return self._own.wire.totals.total()


class SimulatedMonitor(_Monitor):
    """All sites in this process. Messages take no time, so the promise holds after every update."""

    def __init__(self, zeta: Zeta, size: int, sites: int, method: Method = "fgm") -> None:
        self._parties = [_Party(end, zeta, size, method) for end in instant_network(sites + 1)]
        self._own = self._parties[COORDINATOR]
        self._settle()

    def update(self, site: int, index: Any, amount: Any = 1.0) -> None:
        """Add `amount` at `index` of the vector of `site`, counted from 0. Both may be arrays."""
        if not 0 <= site < len(self._parties) - 1:
            raise Refusal(f"site should be from 0 to {len(self._parties) - 2}, not {site}.")
        if self._parties[site + 1].update(index, amount):
            self._settle()

    def _settle(self) -> None:
        while sum(party.serve() for party in self._parties):
            pass


class MpiMonitor(_Monitor):
    """Rank 0 iterates over `estimates()`. Each other rank calls `update` for its stream, then `close`."""

    def __init__(self, zeta: Zeta, size: int, method: Method = "fgm", comm: Any = None) -> None:
        from mpifgm.runtime.drivers.launch import start_mpi

        comm = start_mpi() if comm is None else comm
        from mpifgm.transport.mpi import MpiTransport

        self._transport = MpiTransport(comm)
        self._own = _Party(self._transport, zeta, size, method)
        self.rank, self.sites = self._transport.rank, self._transport.size - 1

    def estimates(self) -> Iterator[np.ndarray]:
        """Each new estimate, until all sites have closed. The last one is exact."""
        party, given = self._own, 0
        while not party.machine.concluded:
            if not party.serve():
                self._transport.wait(0.1)
            if len(party.done) == self.sites and not party.machine.concluding:
                party.wire.send(party.machine.conclude())
            if given < self.rounds:
                given = self.rounds
                yield self.estimate
        party.wire.send(party.machine.broadcast(Finish("finished", "")))
        self._transport.close()

    def update(self, index: Any, amount: Any = 1.0) -> None:
        self._serve_while(lambda: self._own.machine.waiting)
        self._own.update(index, amount)

    def close(self) -> None:
        self._own.wire.send([Send(COORDINATOR, Resting(True, True))])
        self._serve_while(lambda: not self._own.done)
        self._transport.close()

    def _serve_while(self, condition: Callable[[], bool]) -> None:
        self._own.serve()
        while condition():
            self._transport.wait(0.1)
            self._own.serve()
