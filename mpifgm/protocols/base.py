"""A protocol is a `SiteMachine` and a `CoordinatorMachine` that turn events into messages, with no I/O or clock."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from mpifgm import serial
from mpifgm.compression.segments import Layout, State
from mpifgm.compression.update import AS_IT_WAS, Capture, Rate, SharedStep, Update
from mpifgm.errors import ProtocolError
from mpifgm.messages import Message, Send
from mpifgm.protocols.safe import SafeFunction
from mpifgm.settings import Section

Names = tuple[str, ...]


class Replica(Protocol):
    """What a site may ask of its learner. The drift is the weights minus the site's reference."""

    def drift_norm2(self) -> float:
        """The squared length of the drift; raises if it is not finite."""

    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """Host copies of the anchor and the drift, for a user's safe function."""

    def capture(self, batches: int = 1, rate: Rate = AS_IT_WAS) -> Capture:
        """Encode the drift of that many batches, and move the reference to the weights. Empty if nothing has moved."""

    def apply(self, step: Update) -> None:
        """The anchor moves by `step`. The weights and the reference follow it, and the drift stays."""


class ModelReplica(Replica, Protocol):
    """The further methods that DMS, the parameter server, FDA and consensus need."""

    def projection(self, direction: Update) -> float:
        """The drift's length along `direction`."""

    def sketch(self, rows: int, width: int, seed: int) -> np.ndarray: ...

    def peek(self) -> Update:
        """The exact drift, leaving the reference where it is."""

    def place(self, drift: Update) -> None:
        """Replace the drift."""

    def export(self, weight: float = 1.0) -> State:
        """reference + weight * drift, on the host."""

    def adopt(self, state: State) -> None:
        """Make `state` the anchor, the reference and the weights."""


class Merger(Protocol):
    """The coordinator's side of a model: the anchor, and the balance of the drifts collected so far."""

    def add(self, update: Update, site: int = 0, late: bool = False, batches: int = 1) -> None: ...
    def balance_norm2(self) -> float: ...
    def vectors(self) -> tuple[np.ndarray, np.ndarray]: ...

    def step(self, contributors: int, final: bool, sites: int = 1) -> SharedStep:
        """Move the anchor by the balance, and return what moves the sites' anchors alike."""

    def rate(self, sites: int, allowance: float = math.inf) -> Rate:
        """`allowance` is the bytes that a budget leaves for each batch of the fastest site."""
        return Rate()

    def threshold_unit(self) -> float:
        """What a configured threshold is multiplied by."""
        return 1.0


class AveragingMerger(Merger, Protocol):
    """The further methods that DMS and the parameter server need."""

    layout: Layout
    anchor: State | None

    def take_mean(self, contributors: int) -> Update: ...


class Budget(NamedTuple):
    bytes: int
    largest_message: int
    per_message: int  # headers, and the runtime's own cost of delivering one
    runtime_bytes: Callable[[], int]  # set aside for everything that is not the protocol's


@dataclass(frozen=True)
class Setting:
    """What every machine of a run is told."""

    shares: Sequence[float]  # of the batches, for sites 1 to k
    seed: int = 0
    max_lag: int = 0
    batches: int | None = None  # in the whole run, if known
    sums: bool = False  # drifts are summed, not averaged
    examples: int = 1  # in this site's shard
    budget: Budget | None = None
    rate: Rate = AS_IT_WAS  # A site uses this until a round names another.
    monitors: bool = True  # Otherwise a round ends by its length alone, and so after the same batch at every site.
    quorum: float = 1.0  # the share of the sites whose answers suffice
    zeta: SafeFunction | None = None  # A monitor of a query gives one, in place of the protocol's own.

    @property
    def sites(self) -> range:
        return range(1, len(self.shares) + 1)


class Note(NamedTuple):
    """A row for the log's `events` table."""

    kind: str
    value: float = float("nan")
    threshold: float = float("nan")
    site: int = 0


class Stateful:
    """Checkpoints the attributes listed in `saved`, of this class and its bases. The names are a format.

    An attribute that the class annotates gets that type back when it is loaded.
    """

    saved: ClassVar[Names] = ()

    def state_dict(self) -> dict[str, Any]:
        names = (name for cls in type(self).__mro__ for name in vars(cls).get("saved", ()))
        values = {name: getattr(self, name) for name in names}
        return {name: v.state_dict() if isinstance(v, Stateful) else v for name, v in values.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            if isinstance(part := getattr(self, name), Stateful):
                part.load_state_dict(value)
            else:
                setattr(self, name, serial.as_field(type(self), name, value))


class Machine(Stateful):
    rank: int
    round: int

    def handle(self, sender: int, message: Message) -> list[Send]:
        raise ProtocolError(
            f"{type(self).__name__} on rank {self.rank}, in round {self.round}, "
            f"cannot take {type(message).__name__} from rank {sender}"
        )


class SiteMachine(Machine):
    saved: ClassVar[Names] = ("round", "batches", "resting")
    sent = False  # A drift has gone, and the coordinator has not answered.

    def __init__(self, rank: int, config: Any, setting: Setting, replica: Any) -> None:
        self.rank, self.config, self.setting, self.replica = rank, config, setting, replica
        self.round = self.batches = 0
        self.resting = False
        self.monitored = float("nan")  # the value last tested, for the log

    @property
    def waiting(self) -> bool:
        """A waiting site does not train."""
        raise NotImplementedError

    @property
    def may_exchange(self) -> bool:
        """Whether the next batch could make the site wait, or send its weights, with no message arriving first."""
        return True

    def start(self) -> list[Send]:
        return []

    def after_batch(self) -> list[Send]:
        raise NotImplementedError

    def rest(self, resting: bool) -> list[Send]:
        """The site trains no more, for now or for good. It keeps answering."""
        self.resting = resting
        return []


class CoordinatorMachine(Machine):
    saved: ClassVar[Names] = ("round", "subrounds", "rebalances", "resting")
    rank = 0
    pacer: Any = None  # A protocol that has rounds sets their length with it.

    def __init__(self, config: Any, setting: Setting, merger: Any) -> None:
        self.config, self.setting, self.merger = config, setting, merger
        self.live = set(setting.sites)
        self.resting: set[int] = set()
        self.round = self.subrounds = self.rebalances = 0
        self.concluding = self.concluded = self.is_flushing = False
        self.notes: list[Note] = []
        self.journal = Journal()

    def start(self) -> list[Send]:
        return []

    def rest(self, site: int, resting: bool) -> list[Send]:
        (self.resting.add if resting else self.resting.discard)(site)
        return []

    def lose(self, site: int) -> list[Send]:
        """Go on without `site`. No more of its messages will be handed over."""
        raise NotImplementedError

    def admit(self, site: int) -> list[Send]:
        """`site` joins, holding the anchor of this round."""
        raise NotImplementedError

    def awaited(self) -> set[int]:
        """The sites whose answers the protocol is waiting for."""
        return set()

    def has_quorum(self) -> bool:
        missing, live = len(self.awaited()), len(self.live)
        return 0 < missing <= live - math.ceil(self.setting.quorum * live - 1e-9) and not self.concluding

    def go_on(self) -> list[Send]:
        """Without the awaited answers."""
        raise NotImplementedError

    def flush(self) -> list[Send]:
        """Synchronise as at the end of a run, and go on. `is_flushing` holds until that is done."""
        raise NotImplementedError

    def conclude(self) -> list[Send]:
        """All sites have stopped training: synchronise once more, then set `concluded`."""
        raise NotImplementedError

    def broadcast(self, message: Message) -> list[Send]:
        return [Send(site, message) for site in sorted(self.live)]


class ProtocolConfig(Section):
    name: str

    def check(self, sites: int, seed: int) -> None:
        """Refuse now what could not run on this many sites."""


class Definition(NamedTuple):
    """A protocol, as its module offers it to the runtime."""

    config: type[ProtocolConfig]
    site: type[SiteMachine]
    coordinator: type[CoordinatorMachine]
    messages: tuple[type[Message], ...]
    cheap_sync: bool = True  # takes the [sync] table
    keeps_anchor: bool = True  # rank 0 knows the shared model; otherwise site 1's stands for it
    has_rounds: bool = True  # All sites take each step together.
    needs_equal_sites: bool = False  # It cannot weigh a site by its ranks.
    can_be_paced: bool = False  # A site may pause between batches, and the rounds go on without it.


class Journal:
    """The latest steps, from which a site catches up. Beyond the model's own bytes, the model is sent instead."""

    def __init__(self) -> None:
        self.model_bytes = 0
        self._steps: deque[tuple[Update, int]] = deque()
        self._size = self._next_round = 0

    def add(self, round: int, step: Update) -> None:
        self._next_round = round + 1
        if self.model_bytes:
            self._steps.append((step, size := step.nbytes + 1))
            self._size += size
        while self._size > self.model_bytes:
            self._size -= self._steps.popleft()[1]

    def since(self, round: int) -> tuple[Update, ...] | None:
        """None if it does not reach that far back."""
        skipped = len(self._steps) - (self._next_round - round)
        return tuple(step for step, _ in self._steps)[skipped:] if 0 <= skipped <= len(self._steps) else None
