"""What the runtime asks of a site's model and of rank 0's, beyond what a protocol does."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, Protocol

import numpy as np
import torch

from mpifgm.compression.segments import Layout, Segment, State, common_segments, digest
from mpifgm.compression.update import SharedStep, Update
from mpifgm.protocols.base import Note
from mpifgm.sync.base import Absence
from mpifgm.sync.config import Sync
from mpifgm.sync.steering import Steering
from mpifgm.tensors.module import Tensors


class Saveable(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


class SiteModel(Saveable, Protocol):
    tensors: Tensors
    absence: Absence

    @property
    def layout(self) -> list[Segment]: ...

    def configure(self, sync: Sync, may_lag: bool = False, takes_newcomers: bool = True) -> None: ...
    def after_batch(self) -> None: ...
    def ready_for(self, step: Update) -> bool: ...
    def apply(self, step: Update) -> None: ...
    def adopt(self, state: State) -> None: ...
    def reshape(self) -> None: ...

    def anchor_arrays(self, segments: Iterable[int] | None = None) -> Iterator[np.ndarray]:
        """The shared model, as this site has it."""

    def unshared(self) -> set[int]:
        """The segments that take no part in the rounds."""

    def settle(self) -> None:
        """The run is over, and the weights become the shared ones."""

    def forget_drift(self) -> None: ...
    def for_the_file(self, untrained: Collection[int] = ()) -> dict[str, torch.Tensor]: ...

    def attach(self) -> None: ...


def anchor_digest(model: SiteModel) -> bytes:
    return digest(model.anchor_arrays(common_segments(model.layout)))


class SharedState(Saveable, Protocol):
    """`anchor` is None where rank 0 was never given the weights."""

    layout: Layout
    anchor: State | None
    checksums: dict[int, bytes]  # These are the digests of the tensors that the anchor lacks.
    thawed: set[int]
    ranks: dict[int, int]
    notes: list[Note]

    @property
    def steering(self) -> Steering | None: ...

    @property
    def sent_segments(self) -> dict[int, Segment]:
        """What a site's drift may hold."""

    def add(self, update: Update, site: int = 0, late: bool = False, batches: int = 1) -> None: ...
    def step(self, contributors: int, final: bool, sites: int = 1) -> SharedStep: ...
    def reshape(self, layout: Layout, anchor: State) -> None: ...

    def forget_round(self) -> None:
        """Drops the drifts collected so far."""
