"""A site's model as its speaker presents it to the protocol: replicated under DDP, or sharded under FSDP."""

import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from mpifgm import serial
from mpifgm.compression.config import Sync
from mpifgm.compression.packed import SPARSE, Capture, Packed, with_own_part
from mpifgm.compression.segments import Segment, State, digest
from mpifgm.errors import Refusal, RunError
from mpifgm.learning.devices import to_host
from mpifgm.learning.replica import TensorReplica
from mpifgm.learning.shards import ShardReplica
from mpifgm.learning.tensors import Tensors
from mpifgm.runtime.site.crew.group import Crew

_SAMPLE = 4096
_ROUNDING = 0.01  # of the drift, by which replicas may differ


class CrewModel(ABC):
    tensors: Tensors

    @abstractmethod
    def begin_meeting(self) -> None:
        """It may be called more than once in a meeting."""

    @abstractmethod
    def end_meeting(self) -> None: ...

    @abstractmethod
    def own_part_of_the_drift(self) -> float: ...

    def take_up_additions(self) -> list[tuple[Segment, torch.Tensor]]:
        for place in self.tensors.additions():
            raise Refusal(f"The parameter {place.name} was added in a site of several ranks. Add it before join.")
        return []

    def extend(self, segment: Segment, values: np.ndarray) -> None:
        raise Refusal(f"Another site added {segment.name}, which a site of several ranks cannot. Add it before join.")


class Mirrored(CrewModel, TensorReplica):
    """The speaker alone measures and encodes. The members are then given its bits, which no device can round anew."""

    def __init__(self, tensors: Tensors, crew: Crew) -> None:
        super().__init__(tensors)
        self._crew = crew
        self._new_weights, self._new_anchor = set(range(len(self.layout))), True
        self._compared = False

    def begin_meeting(self) -> None:
        if self._compared or not self.attached:
            return
        index = max(self.anchor, key=lambda index: self.layout[index].size * self.layout[index].monitored)
        ours = sample(self.tensors[index])
        moved = np.linalg.norm(ours - sample(self.reference[index]))
        self._compared = bool(moved)
        if any(np.linalg.norm(ours - theirs) > _ROUNDING * moved > 0 for theirs in self._crew.ask("sample", index)):
            raise RunError(
                "the ranks of its site hold different weights, so only one's training would count. "
                "Wrap the model in DistributedDataParallel or fully_shard, and call it through the wrapper."
            )

    def end_meeting(self) -> None:
        if self._new_weights or self._new_anchor:
            weights, anchor = sorted(self._new_weights - self.reshaped), sorted(self.anchor) * self._new_anchor
            self._crew.tell("mirror", weights, anchor)
            self._crew.mirror(self.mirrored(weights, anchor))
            self._new_weights, self._new_anchor = set(), False

    def own_part_of_the_drift(self) -> float:
        return 0.0

    def capture(self, batches: int = 1) -> Capture:
        self._new_weights.update(self.anchor if self.encoder.sync.sparse else ())
        return super().capture(batches)

    def apply(self, step: Packed) -> None:
        super().apply(step)
        self._changed()

    def place(self, drift: Packed) -> None:
        super().place(drift)
        self._changed()

    def adopt(self, state: State) -> None:
        super().adopt(state)
        self._changed(state)

    def attach(self) -> None:
        if not self.attached:
            self._changed()
        super().attach()

    def settle(self) -> None:
        super().settle()
        self._changed()

    def _changed(self, also: Iterable[int] = ()) -> None:
        self._new_weights, self._new_anchor = self._new_weights.union(self.anchor, also), True


def sample(tensor: torch.Tensor) -> np.ndarray:
    return to_host(tensor.flatten()[:: max(1, tensor.numel() // _SAMPLE) | 1].float())


class Sharded(CrewModel):
    """Each rank has a `ShardReplica`, and does to it what the speaker does to its own. Only payloads are joined."""

    def __init__(self, own: ShardReplica, crew: Crew, scratch: Path) -> None:
        self._own, self._crew, self._scratch, self.tensors, self.device = own, crew, scratch, own.tensors, own.device
        self.show_anchor, self.put_back, self.after_batch = own.show_anchor, own.put_back, own.after_batch
        self.unshared = own.unshared
        self.layout, self.strangers = own.whole_layout, own.strangers
        self._missed: list[Packed] | None = None  # while the site is away
        self._set_aside: State = {}
        self._sent = Packed()
        self.passed_over, self._asked_while_away = 0, False

    def begin_meeting(self) -> None:
        self._own.attach()

    def end_meeting(self) -> None:
        self.tensors.reshard()

    def own_part_of_the_drift(self) -> float:
        return self._own.monitored_drift()

    def configure(self, sync: Sync, may_lag: bool = False, takes_newcomers: bool = True) -> None:
        self._everywhere("configure", sync, may_lag)

    def drift_norm2(self) -> float:
        if self._missed is not None:
            return 0.0
        agenda = self._crew.agenda
        return math.fsum(self._everywhere("drift_norm2")) if agenda.meet else agenda.drift_norm2

    def capture(self, batches: int = 1) -> Capture:
        self._asked_while_away = self._missed is not None
        if self._asked_while_away:
            return Capture(0.0, {})
        self.passed_over = 0
        norms, parts = zip(*self._everywhere("capture_tiles", batches), strict=True)
        self._sent = self._own.joined(parts)
        return Capture(math.fsum(norms), self._sent)

    def ready_for(self, step: Packed) -> bool:
        return True

    def apply(self, step: Packed) -> None:
        step = with_own_part(step, self._sent)
        if self._missed is None:
            self._everywhere("apply", step)
        else:
            self._missed.append(step)

    def detach(self) -> None:
        self._missed = self._missed or []

    def attach(self) -> None:
        missed, self._missed = self._missed or [], None
        self.passed_over, self._asked_while_away = self.passed_over + self._asked_while_away, False
        for step in missed:
            self.apply(step)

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

    def settle(self) -> None:
        self._everywhere("settle")

    def forget_drift(self) -> None:
        self._everywhere("forget_drift")

    def anchor_arrays(self, segments: Iterable[int] | None = None) -> Iterator[np.ndarray]:
        """Gathered one tensor at a time."""
        for index in range(len(self.layout)) if segments is None else segments:
            yield self._own.assembled(index, self._everywhere("anchor_shard", index))

    def digest(self) -> bytes:
        return digest(self.anchor_arrays())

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
        sent = {key: payload for key, payload in self._sent.items() if key == SPARSE}
        return self._own.state_dict() | {"sent": torch.frombuffer(serial.dumps(sent), dtype=torch.uint8)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._own.load_state_dict(state)
        self._sent = serial.loads(bytearray(state["sent"].numpy()))

    def reshape(self) -> NoReturn:
        raise RunError("a sharded model cannot grow.")

    def vectors(self) -> NoReturn:
        raise RunError("a safe function of your own needs the whole model, which no rank of a sharded site has.")

    def _everywhere(self, method: str, *arguments: Any) -> list[Any]:
        self._crew.tell("shard", method, arguments)
        return [getattr(self._own, method)(*arguments), *self._crew.answers()]
