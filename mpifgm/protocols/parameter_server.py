"""The asynchronous parameter server: each site trades its change for the shared model, on its own."""

from typing import Literal

from mpifgm.compression.segments import State
from mpifgm.compression.update import Update
from mpifgm.messages import COORDINATOR, Message, Send
from mpifgm.protocols import base
from mpifgm.protocols.base import AveragingMerger, Definition, ModelReplica, Note, ProtocolConfig, Setting
from mpifgm.settings import Count


class Config(ProtocolConfig):
    name: Literal["async"] = "async"
    period: Count = 32


class Push(Message, kind="model", code=70):
    version: int  # of the shared model that the change was made to
    last: bool
    update: Update


class Pull(Message, kind="model", code=71):
    version: int
    weights: State


class Flush(Message, kind="control", code=72):
    pass


class AsyncSite(base.SiteMachine):
    saved = ("pushed",)
    replica: ModelReplica

    def __init__(self, rank: int, config: Config, setting: Setting, replica: ModelReplica) -> None:
        super().__init__(rank, config, setting, replica)
        self.pushed = False

    @property
    def waiting(self) -> bool:
        return self.pushed

    def after_batch(self) -> list[Send]:
        self.batches += 1
        return [] if self.batches % self.config.period else self._push(last=False)

    def handle(self, sender: int, message: Message) -> list[Send]:
        match message:
            case Pull(version, weights):
                self.replica.adopt(weights)
                self.round, self.pushed = version, False
                return []
            case Flush():
                return self._push(last=True)
        return super().handle(sender, message)

    def _push(self, last: bool) -> list[Send]:
        self.pushed = True
        return [Send(COORDINATOR, Push(self.round, last, self.replica.capture().update))]  # type: ignore[arg-type]


class AsyncCoordinator(base.CoordinatorMachine):
    """Every change that it takes in counts as a round."""

    merger: AveragingMerger

    def __init__(self, config: Config, setting: Setting, merger: AveragingMerger) -> None:
        super().__init__(config, setting, merger)
        self._last_pushes: dict[int, Update] = {}

    def handle(self, sender: int, message: Message) -> list[Send]:
        if not isinstance(message, Push):
            return super().handle(sender, message)
        if message.last:
            self._last_pushes[sender] = message.update
            return self._finish()
        self.notes.append(Note("staleness", self.round - message.version, site=sender))
        return [Send(sender, self._take([message.update]))]

    def lose(self, site: int) -> list[Send]:
        self.live.discard(site)
        return self._finish()

    def admit(self, site: int) -> list[Send]:
        self.live.add(site)
        return []

    def conclude(self) -> list[Send]:
        self.concluding = True
        return self.broadcast(Flush())

    def _finish(self) -> list[Send]:
        if self.concluded or not self.concluding or not self.live <= self._last_pushes.keys():
            return []
        self.concluded = True
        return self.broadcast(self._take([self._last_pushes[site] for site in sorted(self._last_pushes)]))

    def _take(self, changes: list[Update]) -> Pull:
        for change in changes:
            self.merger.add(change)
        self.merger.step(len(self.live), final=True)
        self.round += 1
        anchor, layout = self.merger.anchor, self.merger.layout
        assert anchor is not None
        moving = (index for index in anchor if layout[index].is_exchanged and not layout[index].frozen)
        return Pull(self.round, {index: anchor[index].copy() for index in moving})


DEFINITION = Definition(
    Config, AsyncSite, AsyncCoordinator, (Push, Pull, Flush), cheap_sync=False, has_rounds=False, needs_equal_sites=True
)
