"""Exact merging for the ELM: sites sum HᵀH and HᵀY, and the coordinator adds the sums and solves."""

import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from mpifgm.compression.dense import raw
from mpifgm.compression.segments import Layout, Rule, Segment, State, padded
from mpifgm.compression.update import AS_IT_WAS, Capture, Rate, SharedStep, Update
from mpifgm.errors import RunError
from mpifgm.learning.config import ModelConfig
from mpifgm.learning.elm.model import ELM
from mpifgm.protocols.base import Note
from mpifgm.sync.base import Absence
from mpifgm.sync.config import Sync
from mpifgm.tensors.devices import to_host
from mpifgm.tensors.module import Tensors

BETA, GRAM, MOMENT, EXAMPLES = range(2, 6)  # after A and b
_BAND = 64  # rows of HᵀH that are computed at once
_PENDING_ROWS = 512
_SAVED = ("gram", "moment", "pending", "examples", "trace")


def message_layout(nodes: int, classes: int) -> list[Segment]:
    """What goes up. K is sent as its lower triangle, row by row, so new nodes only add to its end."""
    shapes = {"K": (nodes * (nodes + 1) // 2,), "HtY": (nodes, classes), "examples": ()}
    return [Segment(name, shape, "float32", Rule.SUM) for name, shape in shapes.items()]


class SumReplica:
    """The drift is what has been summed since the last capture, and its squared length is tr ΔK = ‖H‖²."""

    def __init__(self, elm: ELM) -> None:
        self.elm, self.tensors = elm, Tensors(elm)
        self.absence, self.probes = Absence(), self
        self.gram = self.moment = torch.zeros(0, 0, dtype=torch.float64, device=elm.A.device)
        self.pending: list[tuple[torch.Tensor, torch.Tensor]] = []  # H and y of batches not yet in the sums
        self.examples, self.trace = 0, 0.0
        self.reshape()

    @property
    def layout(self) -> list[Segment]:
        return self.tensors.layout

    def configure(self, sync: Sync, may_lag: bool = False, takes_newcomers: bool = True) -> None:
        """There is nothing lossy to configure."""

    def add(self, hidden: torch.Tensor, y: torch.Tensor) -> None:
        self.pending.append((hidden, y))
        self.examples += len(y)
        self.trace += torch.linalg.vector_norm(hidden).item() ** 2
        if len(self.pending) * len(y) >= _PENDING_ROWS:
            self._sum_pending()

    def drift_norm2(self) -> float:
        if not math.isfinite(self.trace):
            raise RunError("its sums are no longer finite. Check the data.")
        return self.trace

    def after_batch(self) -> None:
        """`add` has done all that there is to do."""

    def ready_for(self, step: Update) -> bool:
        return True

    def settle(self) -> None:
        """β is the shared one already."""

    def forget_drift(self) -> None:
        self.gram, self.moment = torch.zeros_like(self.gram), torch.zeros_like(self.moment)
        self.pending, self.examples, self.trace = [], 0, 0.0

    def for_the_file(self, untrained: Collection[int] = ()) -> dict[str, torch.Tensor]:
        return self.tensors.for_the_file(untrained)

    def capture(self, batches: int = 1, rate: Rate = AS_IT_WAS) -> Capture:
        return Capture(self.drift_norm2(), self.take_sums() if self.examples else Update())

    def take_sums(self) -> Update:
        self._sum_pending()
        gram, moment = self.gram.float(), self.moment.float()
        # The rounding errors stay for the next message, so they never add up at the coordinator.
        self.gram -= gram
        self.moment -= moment
        examples, self.examples, self.trace = self.examples, 0, 0.0
        triangle = to_host(gram)[np.tri(len(gram), dtype=bool)]
        return Update({GRAM: raw(triangle), MOMENT: raw(to_host(moment)), EXAMPLES: raw(np.array(examples))})

    def apply(self, step: Update) -> None:
        self.adopt({index: payload.values() for index, payload in step.tensors.items()})

    def adopt(self, state: State) -> None:
        self.tensors.load(state)
        self.reshape()

    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        raise RunError("Exact merging has a safe function of its own.")

    def anchor_arrays(self, segments: Iterable[int] | None = None) -> Iterator[np.ndarray]:
        arrays = list(self.tensors.arrays())
        return iter(arrays) if segments is None else (arrays[index] for index in segments)

    def unshared(self) -> set[int]:
        return set()

    def attach(self) -> None:
        """Only a user's own loop is ever away."""

    def reshape(self) -> None:
        nodes, classes = self.elm.beta.shape
        if self.moment.shape != (nodes, classes):
            self._sum_pending()
            more = nodes - len(self.gram)
            self.gram = functional.pad(self.gram, (0, more, 0, more))
            self.moment = functional.pad(self.moment, (0, classes - self.moment.shape[1], 0, more))
        self.tensors.layout = self.tensors.describe()

    def state_dict(self) -> dict[str, Any]:
        weights = {index: self.tensors[index] for index in range(len(self.layout))}
        return {"weights": weights} | {name: getattr(self, name) for name in _SAVED}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for index, weights in state["weights"].items():
            self.tensors.write(index, weights)
        device = self.elm.A.device
        self.gram, self.moment = state["gram"].to(device), state["moment"].to(device)
        self.pending = [(hidden.to(device), y.to(device)) for hidden, y in state["pending"]]
        self.examples, self.trace = state["examples"], state["trace"]

    def _sum_pending(self) -> None:
        """Several batches at once are quicker, and only the lower triangle is ever read."""
        if self.pending:
            hidden, y = map(torch.cat, zip(*self.pending, strict=True))
            hidden, self.pending = hidden.double(), []
            for start in range(0, len(self.gram), _BAND):
                end = start + _BAND
                self.gram[start:end, :end].addmm_(hidden[:, start:end].T, hidden[:, :end])
            self.moment.addmm_(hidden.T, functional.one_hot(y, self.moment.shape[1]).double())


class Solver:
    """The coordinator's side. The ridge is added at each solve, so forgetting never touches it."""

    anchor: Any  # a `State`, and never None
    steering = None

    def __init__(self, config: ModelConfig, sites: int, layout: Layout, anchor: State) -> None:
        self.config, self.sites = config, sites
        self.ranks: dict[int, int] = {}
        self.notes: list[Note] = []
        self.sums: State = {}
        self.balance: State = {}
        self.reshape(layout, anchor)

    def reshape(self, layout: Layout, anchor: State) -> None:
        self.layout, self.anchor, self.checksums, self.thawed = layout, anchor, dict[int, bytes](), set[int]()
        for index, segment in enumerate(message_layout(*anchor[BETA].shape), GRAM):
            for state in (self.sums, self.balance):
                state[index] = padded(state.get(index, np.zeros(segment.shape)), segment.shape)

    @property
    def sent_segments(self) -> dict[int, Segment]:
        return dict(enumerate(message_layout(*self.anchor[BETA].shape), GRAM))

    def forget_round(self) -> None:
        self.balance = {index: np.zeros_like(values) for index, values in self.balance.items()}

    def add(self, update: Update, site: int = 0, late: bool = False, batches: int = 1) -> None:
        for index, payload in update.tensors.items():
            self.balance[index] += padded(payload.values(), self.balance[index].shape)

    def step(self, contributors: int, final: bool, sites: int = 1) -> SharedStep:
        if not self.balance[EXAMPLES]:
            return SharedStep(Update())
        kept = self.config.forget ** float(self.balance[EXAMPLES])
        for index, added in self.balance.items():
            self.sums[index] *= kept
            self.sums[index] += added
            added[...] = 0
        self.anchor[BETA] = np.linalg.solve(self.gram(), self.sums[MOMENT]).astype(np.float32)
        return SharedStep(Update({BETA: raw(self.anchor[BETA].copy())}))

    def rate(self, sites: int, allowance: float = math.inf) -> Rate:
        return Rate()

    def gram(self) -> np.ndarray:
        nodes = len(self.anchor[BETA])
        lower = np.zeros((nodes, nodes))
        lower[np.tri(nodes, dtype=bool)] = self.sums[GRAM]
        return lower + np.tril(lower, -1).T + self.config.ridge * np.eye(nodes)

    def threshold_unit(self) -> float:
        nodes = len(self.anchor[BETA])
        return (self._trace(self.sums) + self.config.ridge * nodes) / self.sites

    def balance_norm2(self) -> float:
        return self._trace(self.balance)

    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        raise RunError("Exact merging has a safe function of its own.")

    def state_dict(self) -> dict[str, Any]:
        return {"anchor": self.anchor, "sums": self.sums, "balance": self.balance}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.anchor, self.sums, self.balance = state["anchor"], state["sums"], state["balance"]

    def _trace(self, state: State) -> float:
        diagonal = np.arange(1, len(self.anchor[BETA]) + 1).cumsum() - 1
        return float(state[GRAM][diagonal].sum())
