"""The adaptive online sequential extreme learning machine: random features, and a ridge solution on top.

Under exact merging the sites sum HᵀH and HᵀY, and the coordinator adds the sums and solves.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from mpifgm.compression.dense import raw
from mpifgm.compression.segments import Layout, Rule, Segment, State, padded
from mpifgm.compression.update import AS_IT_WAS, Capture, Rate, SharedStep, Update
from mpifgm.errors import Refusal, RunError
from mpifgm.learning.config import ModelConfig
from mpifgm.protocols.base import Merger, Note, Stateful
from mpifgm.sync.base import Absence
from mpifgm.sync.config import Sync
from mpifgm.tensors.devices import to_host
from mpifgm.tensors.module import Tensors

MAX_FEATURES, MAX_CLASSES = 100_000, 10_000
_SMOOTHING, _PATCH = 5 / 28, 11 / 28  # of an image's side
BETA, GRAM, MOMENT, EXAMPLES = range(2, 6)  # after A and b
_BAND = 64  # rows of HᵀH that are computed at once
_PENDING_ROWS = 512
_SAVED = ("gram", "moment", "pending", "examples", "trace")


def check_widths(features: int, classes: int, error: type[Exception] = RunError) -> None:
    if features > MAX_FEATURES or classes > MAX_CLASSES:
        raise error(
            f"the data asks for {features:,} features and {classes:,} classes, but an ELM takes "
            f"{MAX_FEATURES:,} and {MAX_CLASSES:,} at most. Number the classes from 0, and check the inputs."
        )


class ELM(nn.Module):
    """`K` is here only when it is averaged; under exact merging it lives at the coordinator alone."""

    def __init__(self, config: ModelConfig, shape: Sequence[int], classes: int, seed: int) -> None:
        super().__init__()
        check_widths(math.prod(shape), classes, Refusal)
        if config.features == "patches" and len(shape) != 3:
            raise Refusal('model.features = "patches" needs images. Use "scaled".')
        self.config, self.shape, self.seed = config, tuple(shape), seed
        columns, biases = self._draw_nodes(math.prod(shape), 0, config.width)
        self.A = nn.Parameter(torch.from_numpy(columns), requires_grad=False)
        self.b = nn.Parameter(torch.from_numpy(biases), requires_grad=False)
        self.beta = nn.Parameter(torch.zeros(config.width, classes))
        if not config.sums_exactly:
            self.beta.data = self.beta.data.double()
            self.K = nn.Parameter(config.ridge * torch.eye(config.width, dtype=torch.float64))

    def hidden(self, x: torch.Tensor) -> torch.Tensor:
        """Features that an example lacks count as zeros; those that the model lacks are ignored."""
        x = x.flatten(1)[:, : len(self.A)]
        sums = torch.addmm(self.b, x, self.A[: x.shape[1]])
        return sums.tanh_() if self.config.features == "uniform" else sums.relu_()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.hidden(x).to(self.beta.dtype) @ self.beta

    def can_take(self, features: int, classes: int) -> bool:
        return features <= len(self.A) and classes <= self.beta.shape[1]

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """It may have grown before it was saved."""
        for name, parameter in self.named_parameters():
            parameter.data = state_dict[name]
        return super().load_state_dict(state_dict, *args, **kwargs)

    def draw(self, features: int, nodes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """New rows of A, then new columns and biases, to reach `features` inputs and `nodes` more nodes."""
        inputs, width = self.A.shape
        random = np.random.default_rng([self.seed, inputs, width, 1])
        rows = random.uniform(-1, 1, (max(0, features - inputs), width)).astype(np.float32)
        if self.config.features != "uniform":
            rows /= math.sqrt(inputs + len(rows))
        return rows, *self._draw_nodes(inputs + len(rows), width, nodes)

    def grow(self, classes: int, rows: np.ndarray, columns: np.ndarray, biases: np.ndarray) -> None:
        rows_, columns_, biases_ = (torch.tensor(part, device=self.A.device) for part in (rows, columns, biases))
        self.A.data = torch.cat([torch.cat([self.A, rows_]), columns_], 1)
        self.b.data = torch.cat([self.b, biases_])
        nodes = len(biases)
        self.beta.data = functional.pad(self.beta.data, (0, classes - self.beta.shape[1], 0, nodes))
        if not self.config.sums_exactly:
            ridge = self.config.ridge * torch.eye(nodes, dtype=torch.float64, device=self.A.device)
            self.K.data = torch.block_diag(self.K.data, ridge)

    def _draw_nodes(self, inputs: int, existing: int, nodes: int) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng([self.seed, inputs, existing, 0])
        columns, biases = random.uniform(-1, 1, (inputs, nodes)), random.uniform(-1, 1, nodes)
        if self.config.features == "patches" and nodes:
            pixels = math.prod(self.shape)
            columns[:pixels] = _patches(self.shape, nodes, random)
            columns[pixels:] = 0
        if self.config.features != "uniform":
            columns /= np.linalg.norm(columns, axis=0)
            biases *= 0.1
        return columns.astype(np.float32), biases.astype(np.float32)


def _patches(shape: tuple[int, ...], nodes: int, random: np.random.Generator) -> np.ndarray:
    """Smooth noise in a random window. It sums to zero there, which does the work of centring the pixels."""
    channels, height, width = shape
    blurs, windows = [], []
    for side in (height, width):
        place = np.arange(side)
        blurs.append((np.abs(place[:, None] - place) <= _SMOOTHING * side / 2).astype(float))
        size = min(side, max(4, round(_PATCH * side)))
        start = random.integers(side - size + 1, size=(nodes, 1))
        windows.append((place >= start) & (place < start + size))
    window = windows[0][:, None, :, None] & windows[1][:, None, None, :]
    noise = (blurs[0] @ random.standard_normal((nodes, channels, height, width)) @ blurs[1]) * window
    noise -= window * noise.sum((2, 3), keepdims=True) / window.sum((2, 3), keepdims=True)
    return noise.reshape(nodes, -1).T


def message_layout(nodes: int, classes: int) -> list[Segment]:
    """What goes up. K is sent as its lower triangle, row by row, so new nodes only add to its end."""
    shapes = {"K": (nodes * (nodes + 1) // 2,), "HtY": (nodes, classes), "examples": ()}
    return [Segment(name, shape, "float32", Rule.SUM) for name, shape in shapes.items()]


class SumReplica:
    """The drift is what has been summed since the last capture, and its squared length is tr ΔK = ‖H‖²."""

    def __init__(self, elm: ELM) -> None:
        self.elm, self.tensors, self.absence = elm, Tensors(elm), Absence()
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

    def reset_to_anchor(self) -> None:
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


class Solver(Stateful, Merger):
    """The coordinator's side. The ridge is added at each solve, so forgetting never touches it."""

    saved = ("anchor", "sums", "balance")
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

    def _trace(self, state: State) -> float:
        diagonal = np.arange(1, len(self.anchor[BETA]) + 1).cumsum() - 1
        return float(state[GRAM][diagonal].sum())
