"""Where one rank's tensors lie in the whole model. A model that is not sharded is the case of one shard.

Everything that a site sends or is sent speaks of the whole model, so sites agree however each of them shards.
"""

from typing import Any, NamedTuple

import numpy as np

from mpifgm.compression.base import Form
from mpifgm.compression.segments import Layout, offsets
from mpifgm.compression.sparse import Entries
from mpifgm.compression.update import Tiled
from mpifgm.errors import Refusal
from mpifgm.tensors.module import Tensors, is_sharded


class Cut(NamedTuple):
    """A rank holds `length` slices from `start`, along one side of a tensor of `shape`."""

    shape: tuple[int, ...]
    side: int
    start: int
    length: int

    @property
    def own_shape(self) -> tuple[int, ...]:
        return (*self.shape[: self.side], self.length, *self.shape[self.side + 1 :])

    def of(self, whole: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(whole[(slice(None),) * self.side + (slice(self.start, self.start + self.length),)])

    def outward(self, entries: Entries) -> Entries:
        place = list(np.unravel_index(entries.positions, self.own_shape))
        place[self.side] = place[self.side] + self.start
        return Entries(np.ravel_multi_index(place, self.shape), entries.values)

    def inward(self, entries: Entries) -> Entries:
        place = np.stack(np.unravel_index(entries.positions, self.shape))
        place[self.side] -= self.start
        own = (place[self.side] >= 0) & (place[self.side] < self.length)
        return Entries(np.ravel_multi_index(tuple(place[:, own]), self.own_shape), entries.values[own])


class Shard:
    """It is one of `ranks` shards. Tensors that are not cut, such as buffers, are sent from the first only."""

    def __init__(self, tensors: Tensors, ranks: int = 1, is_first: bool = True) -> None:
        self._tensors, self._is_first = tensors, is_first
        cuts = {index: _cut_of(tensors, index, ranks) for index in range(len(tensors.layout))}
        self.cuts = {index: cut for index, cut in cuts.items() if cut}

    @property
    def whole_layout(self) -> Layout:
        layout = self._tensors.layout
        if not self.cuts:
            return layout
        return [s._replace(shape=self.cuts[i].shape) if i in self.cuts else s for i, s in enumerate(layout)]

    def own_part(self, index: int, whole: Any) -> Any:
        return self.cuts[index].of(whole) if index in self.cuts else whole

    def as_tiles(self, payloads: dict[int, Any]) -> dict[int, Any]:
        """What this rank sends of its own payloads."""
        tiles = {}
        for index, payload in payloads.items():
            if cut := self.cuts.get(index):
                payload = Tiled(Form.TILED, cut.shape, cut.side, ((cut.start, payload),))
            if cut or self._is_first:
                tiles[index] = payload
        return tiles

    def inward(self, entries: Entries) -> Entries:
        """Those of the whole model's entries that this rank holds, by their positions here."""
        return self._translated(entries, self.whole_layout, self._tensors.layout, Cut.inward)

    def outward(self, entries: Entries) -> Entries:
        return self._translated(entries, self._tensors.layout, self.whole_layout, Cut.outward)

    def _translated(self, entries: Entries, source: Layout, target: Layout, move: Any) -> Entries:
        if not self.cuts:
            return entries
        before, after, parts = offsets(source), offsets(target), []
        for index in entries.segments(before):
            part, cut = entries.within(before[index], before[index + 1]), self.cuts.get(index)
            if cut and not cut.length:
                continue
            part = move(cut, part) if cut else part
            parts.append(Entries(part.positions + after[index], part.values))
        return Entries.joined(parts)


def _cut_of(tensors: Tensors, index: int, ranks: int) -> Cut | None:
    tensor: Any = tensors.held(index)
    segment = tensors.layout[index]
    if not is_sharded(tensor) and not (segment.is_trained and not segment.frozen and ranks > 1):
        return None
    placements: Any = tensor.placements if is_sharded(tensor) else ()
    if [type(placement).__name__ for placement in placements] != ["Shard"] or tensor.device_mesh.size() != ranks:
        raise Refusal(
            f"{segment.name} is not sharded over all {ranks} ranks of its site, along one side. "
            "Call fully_shard on the whole model too, with its default mesh."
        )
    side = placements[0].dim
    start = min(tensor.shape[side], -(-tensor.shape[side] // ranks) * tensor.device_mesh.get_local_rank())
    return Cut(tuple(tensor.shape), side, start, segment.shape[side])
