"""A site's model as a protocol sees it: something whose drift can be measured and taken, and which takes steps.

The work is done by one `SiteSync` for each kind of tensor. This module decides only when it is done. Beside an
accelerator, packing and unpacking run on another thread, so that training never waits for them. While the user's
loop is away, a step moves the anchor alone, and the weights follow on its return.

One drift may go *whole*, which is exactly, whatever the codec. That is for weights that the script has loaded, and for
a run that goes over to the sparse codec, whose residuals cannot take the place of a dense codec's.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from mpifgm import serial
from mpifgm.compression import workers
from mpifgm.compression.dense import raw
from mpifgm.compression.segments import Rule, Segment, State, offsets
from mpifgm.compression.update import AS_IT_WAS, Capture, Rate, Update, joined
from mpifgm.errors import NOT_FINITE, RunError
from mpifgm.sync.base import Absence, SiteSync
from mpifgm.sync.batch_norm import SharedBatchNorm
from mpifgm.sync.config import Sync
from mpifgm.sync.dense import DenseSite, check_finite
from mpifgm.sync.sparse import SparseSite
from mpifgm.tensors.copies import Bucket, BySegment, Copies, Shard
from mpifgm.tensors.devices import OnTheirWay, is_accelerator, to_device, to_host
from mpifgm.tensors.module import Tensors

_SLICE = 1 << 18  # values subtracted at once on a CPU, which stay in its cache
_SWEEPS = 4  # over the model on an accelerator: more would take less scratch space, and more calls
_MOST_CODING_THREADS = 8  # Fewer leave a GPU waiting for its rounds. More have not been measured.
Decoded = list[tuple[Any, Collection[int]]]  # It has each SiteSync's delta, and the tensors that this moves.


def start_measuring(copies: Copies) -> Callable[[], float]:
    """The result gives the squared length of the drift, as it is now."""
    trained = copies.trained()
    if is_accelerator(copies.device):
        return _start_on_an_accelerator(copies.buckets(trained), copies.tensors, copies.reference)
    measured = norm2((copies.tensors[index], copies.reference[index]) for index in trained)
    return lambda: measured


def norm2(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> float:
    """The squared distance between weights and their references, on a CPU."""
    # As floats: tensors, however small, would pin each slice's scratch space in the heap, a whole copy in all.
    lengths = [_distance(*pair).item() for a, b in pairs for pair in zip(_slices(a), _slices(b), strict=True)]
    return torch.tensor(lengths, dtype=torch.float64, device="cpu").square().sum().item()


def _start_on_an_accelerator(buckets: list[Bucket], weights: BySegment, reference: BySegment) -> Callable[[], float]:
    by_device = []
    for _, alike in itertools.groupby(buckets, lambda bucket: (bucket.device, bucket.dtype)):
        lengths: list[torch.Tensor] = []
        own = list(alike)
        step = -(-len(own) // _SWEEPS)
        for first in range(0, len(own), step):
            sweep = own[first : first + step]
            now, before = ([part for bucket in sweep for part in bucket.of(side)] for side in (weights, reference))
            lengths += torch._foreach_norm(torch._foreach_sub(now, before), dtype=sweep[0].dtype)
        by_device.append(torch.stack(lengths))
    arriving = OnTheirWay(by_device)
    return lambda: float(sum(np.square(lengths, dtype=np.float64).sum() for lengths in arriving.arrays()))


class LateMeter:
    """Reads what was measured a batch ago, so that the device always has work queued."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._value, self._due = 0.0, False
        self._started: Callable[[], float] = lambda: 0.0

    def after_batch(self) -> None:
        self._due = True

    def read(self, copies: Copies) -> float:
        if self._due:
            earlier, self._started, self._due = self._started, start_measuring(copies), False
            self._value = earlier()
        return self._value


def _distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.dist(a, b) if a.element_size() >= 4 else torch.dist(a.float(), b.float())


def _slices(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if tensor.numel() <= _SLICE:
        return (tensor,)
    return tensor.split(max(1, _SLICE * len(tensor) // tensor.numel()))


@functools.lru_cache(maxsize=64)
def _cells(rows: int, width: int, count: int, key: tuple[int, ...]) -> torch.Tensor:
    """Each value's cell in each row of a sketch; the upper half stands for a minus sign."""
    return torch.from_numpy(np.random.default_rng(key).integers(2 * width, size=(rows, count), dtype=np.int16))


class DriftProbes:
    """The ways in which some protocols look at a site's drift, beyond its length. Each waits for the device.

    A site that is away has no drift to show.
    """

    def __init__(self, copies: Copies) -> None:
        self.copies, self.absence = copies, Absence()
        self._placed = Update()  # This drift was given to it while it was away.

    def projection(self, direction: Update) -> float:
        along = length2 = 0.0
        dense, entries, starts = direction.tensors, direction.entries(), offsets(self.copies.layout)
        with self.copies.workplace():
            for index, moved in self._drifts(self.copies.trained()):
                if index in dense:
                    part = to_device(dense[index].values(), moved.device)
                else:
                    places, values = entries.within(starts[index], starts[index + 1])
                    part, moved = to_device(values, moved.device), moved.flatten()[to_device(places, moved.device)]
                along += torch.vdot(moved.flatten().float(), part.flatten().float()).item()
                length2 += part.square().sum().item()
        return along / math.sqrt(length2) if length2 else 0.0

    def sketch(self, rows: int, width: int, seed: int) -> np.ndarray:
        with self.copies.workplace():
            sums = torch.zeros(rows, 2 * width, device=self.copies.device)
            for index, drift in self._drifts(self.copies.trained()):
                for number, part in enumerate(drift.flatten().float().split(_SLICE)):
                    for row, cells in enumerate(_cells(rows, width, len(part), (seed, index, number))):
                        sums[row].index_add_(0, cells.to(sums.device, torch.int64), part.to(sums.device))
            return to_host(sums[:, :width] - sums[:, width:])

    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        copies = self.copies
        watched = [index for index in copies.trained() if not copies.layout[index].frozen]
        with copies.workplace():
            anchor = np.concatenate([to_host(copies.anchor[index]) for index in watched], None)
            moved = [to_host(values) for _, values in self._drifts(watched)]
        return anchor, np.concatenate(moved, None) if moved else np.zeros_like(anchor)

    def peek(self) -> Update:
        if not self.absence.can_give():
            return self._placed
        payloads = {}
        with self.copies.workplace():
            for index, values in self._drifts(self.copies.shared()):
                if values.any():
                    sent = values.float() if values.is_floating_point() else values
                    payloads[index] = raw(self._on_host(index, sent))
        return Update(payloads)

    def export(self, drift_weight: float = 1.0) -> State:
        """The reference plus that many times the drift."""
        copies, state = self.copies, {}
        own = set(copies.shared()) if self.absence.can_give() else set()
        with copies.workplace():
            for index, segment in enumerate(copies.layout):
                if segment.is_exchanged and not segment.frozen:
                    source = copies.tensors[index] if index in own else copies.anchor[index]
                    values = copies.tensors.widened(index, source, copy=True)
                    if segment.is_trained and drift_weight != 1 and index in own:
                        values += (drift_weight - 1) * copies.drift(index)
                    state[index] = self._on_host(index, values)
        return state

    def _drifts(self, indices: list[int]) -> Iterator[tuple[int, torch.Tensor]]:
        return ((index, self.copies.drift(index)) for index in indices if not self.absence.is_away)

    def _on_host(self, index: int, values: torch.Tensor) -> np.ndarray:
        check_finite(self.copies.layout[index].name, values.sum().item())
        return to_host(values)


class TensorReplica(DriftProbes):
    def __init__(self, tensors: Tensors, shard: Shard | None = None, trains_alone: bool = True) -> None:
        """A rank that does not train alone leaves BatchNorm as it is, like the other ranks of its site."""
        self._trains_alone = trains_alone and shard is None
        super().__init__(Copies(tensors, shard))
        self.tensors, self.sync = tensors, Sync()
        self._configured = self.sync, False, True
        self._halves: list[SiteSync[Any]] = [DenseSite(self.copies, self.sync, in_background=False)]
        self._helper: ThreadPoolExecutor | None = None
        self._meter = LateMeter()
        self._sent: Callable[[], Update] = Update  # It gives what has been sent, and is not yet part of a step.
        self._decoding: tuple[Update, Future[Decoded]] | None = None
        self._backlog: list[Decoded] = []  # These steps need a frozen tensor's values, so they wait for the loop.
        self._weights_lag = False
        self.batch_norm, self._pooled_sites = SharedBatchNorm(tensors), 0
        self.is_loaded = self._changes_codec = False

    @property
    def layout(self) -> list[Segment]:
        return self.tensors.layout

    def configure(self, sync: Sync, may_lag: bool = False, takes_newcomers: bool = True) -> None:
        """With `may_lag`, an accelerator is never waited for, and its drift is read one batch late."""
        copies, in_background = self.copies, may_lag and is_accelerator(self.copies.device)
        self.sync, copies.takes_newcomers = sync, takes_newcomers
        self._configured = sync, may_lag, takes_newcomers
        self._helper = ThreadPoolExecutor(1, "mpifgm-codec", copies.workplace.claim_thread) if in_background else None
        if in_background:  # The device trains, so the site's cores are free to pack and unpack.
            workers.use(min(_MOST_CODING_THREADS, torch.get_num_threads()))
        dense = DenseSite(copies, sync, in_background)
        self._halves = [dense, SparseSite(copies, sync)] if sync.sparse else [dense]

    def start_over(self, tensors: Tensors) -> None:
        """Another model takes the place of this one, between two rounds."""
        self.batch_norm.follow(0, ())
        if self._helper:
            self._helper.shutdown()
        sync, may_lag, takes_newcomers = self._configured
        TensorReplica.__init__(self, tensors, trains_alone=self._trains_alone)
        self.configure(sync, may_lag, takes_newcomers)

    def after_batch(self) -> None:
        self._meter.after_batch()
        self.copies.notice_changes()

    def drift_norm2(self) -> float:
        if self.absence.is_away:
            return 0.0
        with self.copies.workplace():
            return _finite(self._meter.read(self.copies) if self._helper else start_measuring(self.copies)())

    def capture(self, batches: int = 1, rate: Rate = AS_IT_WAS) -> Capture:
        if not self.absence.can_give():
            return Capture(0.0, Update())
        with self.copies.workplace():
            measured = start_measuring(self.copies)
            self._meter.reset()
            if not self._helper:
                _finite(measured())
            self._pooled_sites = rate.sites if self._trains_alone else 0
            goes_whole = self.is_loaded or self._changes_codec
            packers = [self._encode_whole()] if goes_whole else [half.encode(batches, rate) for half in self._halves]
            packers += [self.batch_norm.encode()] if rate.sites else []
        if not self._helper:
            update = self._pack(packers)
            self._sent = lambda: update
            return Capture(measured(), update)
        norm2, packing = self._helper.submit(lambda: _finite(measured())), self._helper.submit(self._pack, packers)
        self._sent = packing.result
        return Capture(norm2, packing)

    def ready_for(self, step: Update) -> bool:
        """Whether applying `step` now would keep an accelerator busy. If not, it is being decoded."""
        if self._helper and not self._decoding:
            self._decoding = step, self._helper.submit(self._decode, step)
        return not self._decoding or self._decoding[1].done()

    def apply(self, step: Update) -> None:
        begun, self._decoding = self._decoding, None
        self._backlog.append(begun[1].result() if begun and begun[0] is step else self._decode(step))
        self.batch_norm.hear(step, self._sent())
        self._sent = Update
        self._catch_up()

    def adopt(self, state: State) -> None:
        with self.copies.workplace():
            self.copies.adopt(state, weights_too=not self.absence.is_away)
        self._sent, self._weights_lag = Update, self.absence.is_away

    def place(self, drift: Update) -> None:
        if self.absence.is_away:
            self._placed, self._weights_lag = drift, True
            return
        copies = self.copies
        copies.track(drift.tensors)
        copies.put_back({index: copies.anchor[index] for index in copies.shared()})
        self._shift(drift, copies.anchor)
        self._meter.reset()

    def attach(self) -> None:
        """The loop is between batches. The weights follow the steps that they missed, and keep their drift."""
        self.copies.workplace.follow_caller()
        self.copies.notice_changes()
        self.absence.come_back()
        self._catch_up()

    def reset_to_anchor(self) -> None:
        """The weights become the anchor."""
        self.attach()
        with self.copies.workplace():
            self.copies.reset(self.copies.shared())
        self.batch_norm.follow(0, ())

    def forget_drift(self) -> None:
        """Also forgets whatever was held back or under way, which may have been sent since."""
        self.reset_to_anchor()
        self._sent, self._decoding = Update, None
        self.is_loaded = self._changes_codec = False
        for half in self._halves:
            half.forget()

    def set_weights_aside(self) -> State:
        return self.copies.set_weights_aside()

    def unshared(self) -> set[int]:
        return set(range(len(self.layout))) - set(self.copies.shared())

    def anchor_arrays(self, segments: Iterable[int] | None = None) -> Iterator[np.ndarray]:
        return self.copies.anchor_arrays(segments)

    def for_the_file(self, untrained: Collection[int] = ()) -> dict[str, torch.Tensor]:
        return self.tensors.for_the_file(untrained)

    def reshape(self) -> None:
        self.copies.reshape()

    def state_dict(self) -> dict[str, Any]:
        assert not self.absence.is_away
        # This comes first, because it waits for the helper thread.
        state: dict[str, Any] = {"sent": serial.dumps(self._sent()._replace(tensors={}))}
        for half in self._halves:
            state |= half.state_dict()
        state |= self.batch_norm.state_dict()
        return state | self.copies.state_dict() | {"whole": (self.is_loaded, self._changes_codec)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        copies, was_dense = self.copies, self.sync.sparse and "own_weight" not in state
        self.is_loaded, self._changes_codec = state["whole"]
        with copies.workplace():
            copies.load_state_dict(state)
            self.batch_norm.load_state_dict(state, copies.anchor)
            self._pooled_sites = state["batch_norm"][0] if self._trains_alone else 0
            for half in self._halves[:1] if was_dense else self._halves:
                half.load_state_dict(state)
            if was_dense:
                self._changes_codec = True
                for index, unsent in copies.on_their_devices(state["residuals"]).items():
                    copies.reference[index] -= unsent
        sent = serial.as_type(Update, serial.loads(state["sent"]))
        self._sent = lambda: sent

    def _encode_whole(self) -> Callable[[], Update]:
        copies, is_loaded = self.copies, self.is_loaded
        self.is_loaded = self._changes_codec = False
        for index in copies.shared() if is_loaded else ():
            copies.reference[index].copy_(copies.anchor[index])
        for half in self._halves:
            half.forget()
        pack = DenseSite(copies, Sync(), self._helper is not None).encode(1, AS_IT_WAS)
        return lambda: pack()._replace(is_loaded=is_loaded)

    def _pack(self, packers: list[Callable[[], Update]]) -> Update:
        with self.copies.workplace():
            return joined([pack() for pack in packers])

    def _decode(self, step: Update) -> Decoded:
        return [half.decode(step, self._sent()) for half in self._halves]

    def _catch_up(self) -> None:
        copies = self.copies
        while self._backlog:
            moved = {index for _, indices in self._backlog[0] for index in indices}
            if self.absence.is_away and moved - copies.anchor.keys():
                return
            copies.track(moved)
            with copies.workplace():
                for half, (delta, _) in zip(self._halves, self._backlog.pop(0), strict=True):
                    half.move_anchor(delta)
            self._weights_lag = True
        # Weights that have been loaded stay as they are, until they have been sent.
        if self._weights_lag and not (self.absence.is_away or self.is_loaded):
            copies.track(self._placed.tensors)
            with copies.workplace():
                for half in self._halves:
                    half.move_weights()
                copies.reset([index for index in self._placed.tensors if self.layout[index].rule == Rule.STATISTIC])
                self.batch_norm.follow(self._pooled_sites, copies.anchor)
            self._shift(self._placed, self.tensors)
            self._weights_lag, self._placed = False, Update()

    def _shift(self, drift: Update, start: BySegment) -> None:
        """The weights become `start` plus `drift`."""
        with self.copies.workplace():
            for index, payload in drift.tensors.items():
                if index not in self.copies.reshaped:
                    self.tensors[index].copy_(start[index] + to_device(payload.values(), start[index].device))


def _finite(norm2: float) -> float:
    if not math.isfinite(norm2):
        raise RunError(NOT_FINITE)
    return norm2
