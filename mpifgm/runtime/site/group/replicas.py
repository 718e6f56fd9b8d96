"""A site's model as its leader presents it to the protocol: sharded under FSDP, or replicated under DDP."""

import io
import math
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any, NoReturn

import numpy as np
import torch

from mpifgm import serial
from mpifgm.compression import sparse
from mpifgm.compression.segments import State, offsets
from mpifgm.compression.sparse import Entries, Sparse
from mpifgm.compression.update import AS_IT_WAS, Capture, Gauges, Rate, Tiled, Update
from mpifgm.errors import RunError
from mpifgm.runtime.site.group.collectives import SiteGroup
from mpifgm.sync import heterogeneity, moments
from mpifgm.sync.base import Absence
from mpifgm.sync.config import Sync
from mpifgm.sync.replica import TensorReplica
from mpifgm.tensors.copies import Copies, Shard
from mpifgm.tensors.devices import sample
from mpifgm.tensors.module import Tensors, plain_name

_ROUNDING = 0.01  # of the drift, by which replicas may differ


class ShardReplica(TensorReplica):
    """One rank's part of a model that FSDP2 has sharded. `Sharded` calls these methods at every rank of the site."""

    def __init__(self, tensors: Tensors, ranks: int, is_first: bool, monitors: bool) -> None:
        self.shard = Shard(tensors, ranks, is_first)
        super().__init__(tensors, self.shard)
        self._monitors = monitors
        self._kept: State = {}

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
        sent = [part.sparse for part in parts if isinstance(part.sparse, Sparse)]
        has_exponents = any(block.exponents for payload in sent for block in payload.blocks)
        for index in (index for index, cut in self.shard.cuts.items() if cut.side and not has_exponents):
            # Such shards alternate within each row, and so would their magnitudes, at three bytes a change.
            if len(values := entries.within(starts[index], starts[index + 1]).values):
                values[:] = sparse.signed(values)
        # Even an empty sparse part tells the coordinator that the factors beside it are the default's.
        packed = sparse.pack((int(starts[-1]),), entries, has_exponents) if sent else None
        gauges = [part.gauges for part in parts if part.gauges]
        summaries = [part.moments for part in parts if part.moments]
        summary = moments.summed(summaries, [1.0] * len(summaries), 1) if summaries else None
        return Update(payloads, packed, _joined_gauges(gauges) if gauges else None, summary, parts[0].is_loaded)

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


class Mirrored(TensorReplica):
    """The leader alone measures and encodes. The members are then given its bits, which no device can round anew."""

    def __init__(self, tensors: Tensors, site_group: SiteGroup) -> None:
        super().__init__(tensors, trains_alone=False)
        self._site_group = site_group
        self._new_weights, self._new_anchor = set(range(len(self.layout))), True
        self._compared = False

    def start_over(self, tensors: Tensors) -> None:
        super().start_over(tensors)
        self._new_weights, self._new_anchor = set(range(len(self.layout))), True

    def begin_meeting(self) -> None:
        if self._compared or self.absence.is_away or self._new_weights:  # Then the others have yet to be given ours.
            return
        index = max(self.copies.trained(), key=lambda index: self.layout[index].size)
        ours = sample(self.tensors[index])
        moved = np.linalg.norm(ours - sample(self.copies.reference[index]))
        self._compared = bool(moved)
        gaps = [np.linalg.norm(ours - theirs) for theirs in self._site_group.ask("sample", index)]
        if any(gap > _ROUNDING * moved > 0 for gap in gaps):
            raise RunError(
                "the ranks of its site hold different weights, so only one's training would count. "
                "Wrap the model in DistributedDataParallel or fully_shard, and call it through the wrapper."
            )

    def end_meeting(self) -> None:
        if self._new_weights or self._new_anchor:
            weights = sorted(self._new_weights - self.copies.reshaped)
            anchor = sorted(self.copies.anchor) if self._new_anchor else []
            self._site_group.tell("mirror", weights, anchor)
            self._site_group.mirror(mirrored(self.copies, weights, anchor))
            self._new_weights, self._new_anchor = set(), False

    def own_part_of_the_drift(self) -> float:
        return 0.0

    def capture(self, batches: int = 1, rate: Rate = AS_IT_WAS) -> Capture:
        self._new_weights.update(self.copies.anchor if self.sync.sparse else ())
        return super().capture(batches, rate)

    def apply(self, step: Update) -> None:
        super().apply(step)
        self._changed()

    def place(self, drift: Update) -> None:
        super().place(drift)
        self._changed()

    def adopt(self, state: State) -> None:
        super().adopt(state)
        self._changed(state)

    def attach(self) -> None:
        if self.absence.is_away:
            self._changed()
        super().attach()

    def reset_to_anchor(self) -> None:
        super().reset_to_anchor()
        self._changed()

    def _changed(self, also: Iterable[int] = ()) -> None:
        self._new_weights, self._new_anchor = self._new_weights.union(self.copies.anchor, also), True


def mirrored(copies: Copies, weights: Iterable[int], anchor: Sequence[int]) -> list[torch.Tensor]:
    copies.track(anchor)
    return [*(copies.tensors[index] for index in weights), *(copies.anchor[index] for index in anchor)]


class Sharded:
    """Each rank has a `ShardReplica`, and does to it what the leader does to its own. Only payloads are joined."""

    def __init__(self, own: ShardReplica, site_group: SiteGroup, scratch: Path) -> None:
        self._own, self._site_group, self._scratch = own, site_group, scratch
        self.tensors, self.copies, self.layout = own.tensors, own.copies, list(own.shard.whole_layout)
        self.after_batch, self.unshared = own.after_batch, own.unshared
        self.absence, self.sync = Absence(), Sync()
        # The other ranks cannot be reached while the loop is away, so steps wait for them in a file.
        self._missed: IO[bytes] = io.BytesIO()
        self._missed_sizes: list[int] = []
        self._set_aside: State = {}
        self._sent, self.is_loaded = Update(), False

    def begin_meeting(self) -> None:
        self._own.attach()

    def end_meeting(self) -> None:
        self.tensors.reshard()

    def own_part_of_the_drift(self) -> float:
        return self._own.monitored_drift()

    def configure(self, sync: Sync, may_lag: bool = False, takes_newcomers: bool = True) -> None:
        self.sync = sync
        self._everywhere("configure", sync, may_lag)

    def drift_norm2(self) -> float:
        if self.absence.is_away:
            return 0.0
        agenda = self._site_group.agenda
        return math.fsum(self._everywhere("drift_norm2")) if agenda.meet else agenda.drift_norm2

    def capture(self, batches: int = 1, rate: Rate = AS_IT_WAS) -> Capture:
        if not self.absence.can_give():
            return Capture(0.0, Update())
        own, *others = self._everywhere("capture_tiles", batches, rate)
        norms, parts = zip(own, *serial.as_type(tuple[tuple[float, Update], ...], tuple(others)), strict=True)
        self._sent = self._own.joined(parts)
        return Capture(math.fsum(norms), self._sent)

    def ready_for(self, step: Update) -> bool:
        return True

    def apply(self, step: Update) -> None:
        step = step.with_own_part(self._sent)
        if not self.absence.is_away:
            self._everywhere("apply", step)
            return
        if not self._missed_sizes:
            self._missed = tempfile.TemporaryFile(dir=self._scratch)  # noqa: SIM115
        self._missed_sizes.append(self._missed.write(serial.dumps(step)))

    def attach(self) -> None:
        self.absence.come_back()
        if self._missed_sizes:
            sizes, self._missed_sizes = self._missed_sizes, []
            with self._missed as file:
                file.seek(0)
                for size in sizes:
                    self.apply(serial.as_type(Update, serial.loads(bytearray(file.read(size)))))

    def adopt(self, state: State) -> None:
        if state and state is self._set_aside:
            self._everywhere("adopt_kept")
            return
        for index, values in state.items():
            self._everywhere("adopt_whole", index, values)

    def set_weights_aside(self) -> State:
        """Each rank keeps its shard, so the arrays only stand for them."""
        self._set_aside = dict.fromkeys(self._everywhere("keep_weights")[0], np.empty(0))
        return self._set_aside

    def reset_to_anchor(self) -> None:
        self._everywhere("reset_to_anchor")

    def forget_drift(self) -> None:
        self._everywhere("forget_drift")

    def anchor_arrays(self, segments: Iterable[int] | None = None) -> Iterator[np.ndarray]:
        """Gathered one tensor at a time."""
        for index in range(len(self.layout)) if segments is None else segments:
            yield self._own.assembled(index, self._everywhere("anchor_shard", index))

    def for_the_file(self, untrained: Collection[int] = ()) -> dict[str, torch.Tensor]:
        """Backed by files, so that memory never holds more than a tensor of it."""
        tensors, gathered = self.tensors.for_the_file(untrained), {}
        for name, index in self._own.sharded_names().items():
            if name in tensors and index not in gathered:
                whole = torch.from_numpy(next(self.anchor_arrays([index]))).to(tensors[name].dtype)
                with tempfile.NamedTemporaryFile(dir=self._scratch) as file:
                    kept = torch.from_file(file.name, shared=True, size=whole.numel(), dtype=whole.dtype)
                gathered[index] = kept.view(whole.shape).copy_(whole)
            if name in tensors:
                tensors[name] = gathered[index]
        return tensors

    def state_dict(self) -> dict[str, Any]:
        return self._own.state_dict() | {"site_sent": serial.dumps(self._sent._replace(tensors={}))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._own.load_state_dict(state)
        self._sent = serial.as_type(Update, serial.loads(state["site_sent"]))

    def reshape(self) -> NoReturn:
        raise RunError("a sharded model cannot grow.")

    def vectors(self) -> NoReturn:
        raise RunError("a safe function of your own needs the whole model, which no rank of a sharded site has.")

    def _everywhere(self, method: str, *arguments: Any) -> list[Any]:
        if self.is_loaded:  # The leader alone has noticed, and this is the first that the others can be told.
            self.is_loaded = False
            self._everywhere("note_loaded")
        self._site_group.tell("shard", method, arguments)
        return [getattr(self._own, method)(*arguments), *self._site_group.answers()]


GroupModel = Mirrored | Sharded  # Either may be told more than once in a meeting that it has begun.
