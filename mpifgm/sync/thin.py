"""The coordinator's side of a round in which sites keep close, and send each matrix at a low rank.

What unlike sites agree on is a small sum of large pulls. The largest values of each pull lie in other places, so sparse
messages would not cancel. The pulls span only a few directions, though, and thin factors carry those whole.
"""

from typing import ClassVar

import numpy as np

from mpifgm.compression.base import Payload
from mpifgm.compression.dense import DenseCodec, Raw
from mpifgm.compression.low_rank import LowRankCodec
from mpifgm.compression.segments import Layout, Segment, State, padded
from mpifgm.compression.update import AnyPayload, Tiled, Update
from mpifgm.protocols.base import Stateful
from mpifgm.sync.base import Round
from mpifgm.sync.dense import with_feedback


def codec(rank: int) -> LowRankCodec:
    return LowRankCodec(rank, DenseCodec(4))


def goes_thin(segment: Segment) -> bool:
    """Each batch touches a few rows of an embedding table, which suits a sparse message."""
    return segment.is_trained and not segment.embedding


def is_exact(payload: Payload) -> bool:
    return all(is_exact(tile) for _, tile in payload.tiles) if isinstance(payload, Tiled) else isinstance(payload, Raw)


def part_of(update: Update, layout: Layout) -> dict[int, AnyPayload]:
    return {i: payload for i, payload in update.tensors.items() if layout[i].is_trained and not is_exact(payload)}


class ThinMerge(Stateful):
    saved: ClassVar[tuple[str, ...]] = ("unsent",)

    def __init__(self) -> None:
        self.unsent: State = {}

    def step(
        self, updates: list[Update], weights: list[float], round: Round, rank: int, fading: float
    ) -> dict[int, AnyPayload]:
        """Moves the anchor by the weighted sum, at that rank."""
        parts, payloads = [part_of(update, round.layout) for update in updates], {}
        if not any(parts):
            self.unsent = {}
        for index in sorted(set().union(*parts)):
            shape, pairs = round.layout[index].shape, zip(parts, weights, strict=True)
            total = sum(weight * padded(part[index].values(), shape) for part, weight in pairs if index in part)
            if index in self.unsent:
                self.unsent[index] *= fading
            payloads[index] = with_feedback(codec(rank), np.asarray(total, np.float32), self.unsent, index)
            if round.anchor and index in round.anchor:
                payloads[index].add_to(round.anchor[index])
        return payloads
