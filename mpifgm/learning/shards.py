"""One rank's shard of a model under FSDP2. What it sends and is sent speaks of the whole model, so that sites agree
however each of them shards."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map

from mpifgm.compression import sparse
from mpifgm.compression.base import Form
from mpifgm.compression.config import Sync
from mpifgm.compression.dense import raw
from mpifgm.compression.packed import SPARSE, Packed, Tiled, by_segment, entries_of
from mpifgm.compression.segments import State, offsets
from mpifgm.compression.sparse import Entries
from mpifgm.errors import Refusal
from mpifgm.learning import sparse_sync
from mpifgm.learning.replica import Step, TensorReplica
from mpifgm.learning.tensors import Tensors, is_sharded, local, plain_name

_STORED = "a shard of"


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


class ShardReplica(TensorReplica):
    """Tensors that are not sharded, such as buffers, are sent from the site's first rank only."""

    def __init__(self, tensors: Tensors, ranks: int, is_first: bool, monitors: bool) -> None:
        self._cuts = {i: cut for i in range(len(tensors.layout)) if (cut := _cut_of(tensors, i, ranks))}
        super().__init__(tensors)
        self._is_first, self._monitors = is_first, monitors
        self.whole_layout = [
            segment._replace(shape=self._cuts[i].shape) if i in self._cuts else segment
            for i, segment in enumerate(self.layout)
        ]
        self._starts = offsets(self.whole_layout), offsets(self.layout)
        self.encoder.whole_shapes = {index: cut.shape for index, cut in self._cuts.items()}
        self._sync = Sync()
        self._kept: State = {}

    def configure(self, sync: Sync, may_lag: bool = False, takes_newcomers: bool = True) -> None:
        self._sync = Sync(*sync)
        super().configure(self._sync, may_lag)

    def monitored_drift(self) -> float:
        return self.drift_norm2() if self._monitors else 0.0

    def capture_tiles(self, batches: int) -> tuple[float, Packed]:
        if self._sync.sparse:  # as dense as the whole model's message would be
            size = sum(self.whole_layout[index].size for index in self._monitored())
            self.encoder.sync = self._sync._replace(density=self._sync.density_after(batches, size))
        fields: list[Any] = [field.result() if isinstance(field, Future) else field for field in self.capture(batches)]
        return fields[0], fields[1]

    def joined(self, parts: Sequence[Packed]) -> Packed:
        """One drift from those of the site's ranks."""
        packed, starts = Packed(), self._starts[0]
        for part in parts:
            for index, payload in by_segment(part).items():
                if index in packed and isinstance(payload, Tiled):
                    payload = payload._replace(tiles=(*packed[index].tiles, *payload.tiles))
                packed[index] = payload
        entries = Entries.combined(map(entries_of, parts))
        for index in (index for index, cut in self._cuts.items() if cut.side):
            # Such shards alternate within each row, and so would their magnitudes, at three bytes a change.
            if len(values := entries.within(starts[index], starts[index + 1]).values):
                values[:] = sparse.signed(values)
        return packed | ({SPARSE: sparse.pack((int(starts[-1]),), entries)} if len(entries.values) else {})

    def anchor_shard(self, index: int) -> np.ndarray:
        return next(self.anchor_arrays([index]))

    def assembled(self, index: int, shards: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(shards, self._cuts[index].side) if index in self._cuts else shards[0]

    def adopt_whole(self, index: int, values: np.ndarray) -> None:
        self.adopt({index: self._cuts[index].of(values) if index in self._cuts else values})

    def keep_weights(self) -> list[int]:
        self._kept = self.set_weights_aside()
        return list(self._kept)

    def adopt_kept(self) -> None:
        self.adopt(self._kept)
        self._kept = {}

    def put_back(self, weights: dict[int, torch.Tensor]) -> None:
        self.tensors.reshard()
        super().put_back(weights)

    def sharded_names(self) -> dict[str, int]:
        """Each segment under all of its names."""
        indices = {id(self.tensors.held(index)): index for index in self._cuts}
        named = self.tensors.module.state_dict(keep_vars=True).items()
        return {plain_name(name): indices[id(value)] for name, value in named if id(value) in indices}

    def _pack(self, whole: Iterable[tuple[int, torch.Tensor]], chosen: sparse_sync.Chosen | None) -> Packed:
        own, packed = super()._pack(whole, chosen), Packed()
        for index, payload in by_segment(own).items():
            if cut := self._cuts.get(index):
                packed[index] = Tiled(Form.TILED, cut.shape, cut.side, ((cut.start, payload),))
            elif self._is_first:
                packed[index] = payload
        if SPARSE in own:
            entries = self._translated(entries_of(own), inward=False)
            packed[SPARSE] = sparse.pack((int(self._starts[0][-1]),), entries)
        return packed

    def _unpack(self, step: Packed) -> Step:
        dense = {
            index: raw(self._cuts[index].of(payload.values())) if index in self._cuts else payload
            for index, payload in by_segment(step).items()
        }
        return super()._unpack(step)._replace(dense=dense)

    def _held_here(self, entries: Entries) -> Entries:
        return self._translated(entries, inward=True)

    def _translated(self, entries: Entries, inward: bool) -> Entries:
        before, after = self._starts[:: 1 if inward else -1]
        parts = []
        for index in entries.segments(before):
            part, cut = entries.within(before[index], before[index + 1]), self._cuts.get(index)
            if cut and cut.length:
                part = cut.inward(part) if inward else cut.outward(part)
            if not cut or cut.length:
                parts.append(Entries(part.positions + after[index], part.values))
        return Entries.joined(parts)


def stored(state: Any) -> Any:
    """`state` with plain tensors and numbers for each sharded tensor."""

    def plain(value: Any) -> Any:
        if not is_sharded(value):
            return value
        side = getattr(value.placements[0], "dim", None)
        return {_STORED: list(value.shape), "side": side, "values": local(value)}

    found = any(map(is_sharded, torch.utils._pytree.tree_leaves(state)))
    return tree_map(plain, state) if found else state


def revived(state: Any, tensors: Tensors) -> Any:
    like: Any = next(filter(is_sharded, map(tensors.held, range(len(tensors.layout)))), None)
    if like is None:
        return state
    from torch.distributed.tensor import DTensor, Replicate, Shard

    def is_stored(value: Any) -> bool:
        return isinstance(value, dict) and _STORED in value

    def sharded(value: Any) -> Any:
        if not is_stored(value):
            return value
        whole = torch.empty(value[_STORED], device="meta")
        placement = Replicate() if value["side"] is None else Shard(value["side"])
        values = value["values"].to(like.device)
        return DTensor.from_local(values, like.device_mesh, [placement], shape=whole.shape, stride=whole.stride())

    return tree_map(sharded, state, is_leaf=is_stored)


def _cut_of(tensors: Tensors, index: int, ranks: int) -> Cut | None:
    tensor: Any = tensors.held(index)
    segment = tensors.layout[index]
    if not is_sharded(tensor) and not (segment.monitored and not segment.frozen and ranks > 1):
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
