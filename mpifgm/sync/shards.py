"""One rank's part in a site whose model FSDP2 has sharded. The site's leader calls these methods at every rank."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from mpifgm.compression import sparse
from mpifgm.compression.segments import State, offsets
from mpifgm.compression.sparse import Entries, Sparse
from mpifgm.compression.update import Gauges, Rate, Tiled, Update
from mpifgm.sync import heterogeneity, moments
from mpifgm.sync.config import Sync
from mpifgm.sync.replica import TensorReplica
from mpifgm.tensors.module import Tensors, plain_name
from mpifgm.tensors.shard import Shard


class ShardReplica(TensorReplica):
    def __init__(self, tensors: Tensors, ranks: int, is_first: bool, monitors: bool) -> None:
        self.shard = Shard(tensors, ranks, is_first)
        super().__init__(tensors, self.shard)
        self._monitors = monitors
        self._kept: State = {}

    def configure(self, sync: Sync, may_lag: bool = False, takes_newcomers: bool = True) -> None:
        super().configure(sync, may_lag)

    def note_loaded(self) -> None:
        self.is_loaded = True

    def monitored_drift(self) -> float:
        return self.drift_norm2() if self._monitors else 0.0

    def capture_tiles(self, batches: int, rate: Rate) -> list[Any]:
        return [field.result() if isinstance(field, Future) else field for field in self.capture(batches, rate)]

    def joined(self, parts: Sequence[Update]) -> Update:
        """One drift from those of the site's ranks."""
        payloads: dict[int, Any] = {}
        for part in parts:
            for index, payload in part.tensors.items():
                if index in payloads and isinstance(payload, Tiled):
                    payload = payload._replace(tiles=(*payloads[index].tiles, *payload.tiles))
                payloads[index] = payload
        entries, starts = Entries.combined(part.entries() for part in parts), offsets(self.shard.whole_layout)
        has_exponents = any(
            block.exponents for part in parts if isinstance(part.sparse, Sparse) for block in part.sparse.blocks
        )
        for index in (index for index, cut in self.shard.cuts.items() if cut.side and not has_exponents):
            # Such shards alternate within each row, and so would their magnitudes, at three bytes a change.
            if len(values := entries.within(starts[index], starts[index + 1]).values):
                values[:] = sparse.signed(values)
        # Even an empty sparse part tells the coordinator that the factors beside it are the default's.
        has_sparse = any(part.sparse is not None for part in parts)
        packed = sparse.pack((int(starts[-1]),), entries, has_exponents) if has_sparse else None
        gauges = [part.gauges for part in parts if part.gauges]
        summaries = [part.moments for part in parts if part.moments]
        return Update(
            payloads,
            packed,
            _joined_gauges(gauges) if gauges else None,
            moments.summed(summaries, [1.0] * len(summaries), 1) if summaries else None,
            parts[0].is_loaded,
        )

    def anchor_shard(self, index: int) -> np.ndarray:
        return next(self.anchor_arrays([index]))

    def assembled(self, index: int, shards: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(shards, self.shard.cuts[index].side) if index in self.shard.cuts else shards[0]

    def adopt_whole(self, index: int, values: np.ndarray) -> None:
        self.adopt({index: self.shard.own_part(index, values)})

    def keep_weights(self) -> list[int]:
        self._kept = self.copies.set_weights_aside()
        return list(self._kept)

    def adopt_kept(self) -> None:
        self.adopt(self._kept)
        self._kept = {}

    def sharded_names(self) -> dict[str, int]:
        """Each segment under all of its names."""
        indices = {id(self.tensors.held(index)): index for index in self.shard.cuts}
        named = self.tensors.module.state_dict(keep_vars=True).items()
        return {plain_name(name): indices[id(value)] for name, value in named if id(value) in indices}


def _joined_gauges(parts: Sequence[Gauges]) -> Gauges:
    """Each rank has signs at its own places, and zeros at the others."""
    signs = [heterogeneity.decoded(part.signs) for part in parts if part.signs]
    adaptive, slow = sum(part.adaptive for part in parts), sum(part.slow for part in parts)
    return Gauges(adaptive, heterogeneity.coded(np.sum(signs, 0)) if signs else None, slow)
