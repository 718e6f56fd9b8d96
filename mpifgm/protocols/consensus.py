"""Consensus learning: sites average with their neighbours on a graph. Rank 0 only ends the run.

Sites mix in numbered epochs. Epoch 0 finds the mean shard size; the last one is exact.
"""

from typing import Annotated, Any, Literal

import numpy as np

from mpifgm.compression.segments import State
from mpifgm.messages import COORDINATOR, Message, Send
from mpifgm.protocols import base
from mpifgm.protocols.base import Definition, ModelReplica, ProtocolConfig, Setting
from mpifgm.protocols.pacing import reached, stride
from mpifgm.settings import AnyCase, Count

NAMED_GRAPHS = ("ring", "grid", "complete", "random")


class Config(ProtocolConfig):
    name: Literal["consensus"] = "consensus"
    graph: str = "ring"
    iterations: Annotated[Literal["exact"], AnyCase] | Count = 2
    period: Count = 1

    def check(self, sites: int, seed: int) -> None:
        self.build(sites, seed)

    def build(self, sites: int, seed: int) -> Any:
        from mpifgm.protocols import graphs  # networkx is slow to import

        is_named = self.graph in NAMED_GRAPHS
        return graphs.generate(self.graph, sites, seed) if is_named else graphs.read(self.graph, sites)


class Mix(Message, kind="model", code=74):
    epoch: int
    stage: int
    values: State


class Wake(Message, kind="control", code=75):
    """Tells a neighbour that is sent nothing at first that an epoch has begun, in case it is resting."""

    epoch: int


class Settle(Message, kind="control", code=76):
    pass


class Reached(Message, kind="control", code=77):
    epoch: int


class Last(Message, kind="control", code=78):
    epoch: int


class Agreed(Message, kind="control", code=79):
    pass


class ConsensusSite(base.SiteMachine):
    """`round` is the current epoch, or the next while the site trains."""

    saved = ("due", "weight", "values", "stage", "inbox", "called")
    replica: ModelReplica

    def __init__(self, rank: int, config: Config, setting: Setting, replica: ModelReplica) -> None:
        from mpifgm.protocols import graphs

        super().__init__(rank, config, setting, replica)
        graph = config.build(len(setting.shares), setting.seed)
        exact = config.iterations == "exact"
        plan = graphs.definitive_plan(graph) if exact else [graphs.metropolis(graph)] * int(config.iterations)
        self._usual = [graphs.stage(matrix, rank) for matrix in plan]
        self._exact = [graphs.stage(matrix, rank) for matrix in graphs.tree_plan(graph)]
        self._neighbours = sorted(graph[rank])
        self.due = 0.0
        self.weight = 1.0  # k·n_i/N, by which this site's updates count
        self.values: State | None = None  # being mixed
        self.stage = 0
        self.inbox: dict[tuple[int, int, int], State] = {}  # by epoch, stage and sender
        self.called = 0  # the latest epoch that a neighbour has begun
        self._halted = False
        self._last: int | None = None

    @property
    def waiting(self) -> bool:
        return self.values is not None

    def start(self) -> list[Send]:
        return self._advance()

    def after_batch(self) -> list[Send]:
        self.batches += 1
        return self._advance()

    def rest(self, resting: bool) -> list[Send]:
        return super().rest(resting) + self._advance()

    def handle(self, sender: int, message: Message) -> list[Send]:
        match message:
            case Mix(epoch, stage, values):
                self.inbox[epoch, stage, sender] = values
                self.called = max(self.called, epoch)
            case Wake(epoch):
                self.called = max(self.called, epoch)
            case Settle():
                self._halted = True
                return [Send(COORDINATOR, Reached(self.round + self.waiting))]
            case Last(epoch):
                self._last = self.called = epoch
            case _:
                return super().handle(sender, message)
        return self._advance()

    def _advance(self) -> list[Send]:
        sends: list[Send] = []
        while self.values is not None or self._should_begin():
            plan = self._exact if self.round in (0, self._last) else self._usual
            if self.values is None:
                self.values = self.replica.export(self.weight) if self.round else {-1: self._shard_size()}
                self.stage = 0
                silent = set(self._neighbours) - set(plan[0].targets if plan else ())
                sends += [Send(site, Wake(self.round)) for site in sorted(silent)]
            elif self._combine(plan[self.stage].weights):
                self.stage += 1
            else:
                break
            if self.stage < len(plan):
                mix = Mix(self.round, self.stage, self.values)
                sends += [Send(site, mix) for site in plan[self.stage].targets]
            else:
                sends += self._end_epoch()
        return sends

    def _should_begin(self) -> bool:
        if self._halted and self._last is None:
            return False  # the next epoch may turn out to be the last, which mixes differently
        return self.called >= self.round if self.resting else reached(self.batches, self.due)

    def _shard_size(self) -> np.ndarray:
        return np.array(self.setting.examples, np.float64)

    def _combine(self, weights: dict[int, float]) -> bool:
        assert self.values is not None
        keys = {site: (self.round, self.stage, site) for site in weights if site != self.rank}
        if not all(key in self.inbox for key in keys.values()):
            return False
        parts = [self.inbox.pop(keys[site]) if site in keys else self.values for site in weights]
        mixed = {}
        for index, own in self.values.items():
            if own.dtype.kind == "i":
                mixed[index] = np.asarray(np.max([own, *(part[index] for part in parts)], 0))
            else:
                terms = (np.float64(w) * part[index] for w, part in zip(weights.values(), parts, strict=True))
                mixed[index] = np.asarray(sum(terms, np.zeros(own.shape)), own.dtype)
        self.values = mixed
        return True

    def _end_epoch(self) -> list[Send]:
        assert self.values is not None
        if self.round:
            self.replica.adopt(self.values)
        else:
            self.weight = self.setting.examples / float(self.values[-1])
        last = self.round == self._last
        self.values = None
        self.round += 1
        self.due = min(self.due, self.batches + 1 - 1e-3) + stride(self.config.period, self.rank, self.setting)
        return [Send(COORDINATOR, Agreed())] if last else []


class ConsensusCoordinator(base.CoordinatorMachine):
    def __init__(self, config: Config, setting: Setting, merger: object) -> None:
        super().__init__(config, setting, merger)
        self._reached: dict[int, int] = {}
        self._agreed: set[int] = set()

    def conclude(self) -> list[Send]:
        self.concluding = True
        return self.broadcast(Settle())

    def handle(self, sender: int, message: Message) -> list[Send]:
        match message:
            case Reached(epoch):
                self._reached[sender] = epoch
                if len(self._reached) < len(self.live):
                    return []
                self.round = max(self._reached.values())
                return self.broadcast(Last(self.round))
            case Agreed():
                self._agreed.add(sender)
                self.concluded = len(self._agreed) == len(self.live)
                return []
        return super().handle(sender, message)


_MESSAGES = (Mix, Wake, Settle, Reached, Last, Agreed)
DEFINITION = Definition(
    Config, ConsensusSite, ConsensusCoordinator, _MESSAGES, cheap_sync=False, keeps_anchor=False, has_rounds=False
)
