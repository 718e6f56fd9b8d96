"""A site's copy of a torch model: its weights, the anchor, and the reference that drift is measured from.

The weights belong to whoever trains. Between `detach` and `attach` they are neither read nor written: the site has
nothing new to give, and steps move only the anchor.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch
from torch import nn

from mpifgm.compression.config import Sync
from mpifgm.compression.dense import raw
from mpifgm.compression.feedback import Encoder
from mpifgm.compression.packed import SPARSE, Capture, Packed, by_segment, entries_of
from mpifgm.compression.segments import Segment, State, digest, offsets
from mpifgm.compression.sparse import NO_ENTRIES, Entries
from mpifgm.errors import NOT_FINITE, Refusal, RunError
from mpifgm.learning import buckets, drift, sparse_sync
from mpifgm.learning.devices import Workplace, backend, is_accelerator, to_device, to_host
from mpifgm.learning.tensors import Tensors

P = ParamSpec("P")
T = TypeVar("T")

_MOST_MISSED = 16  # sparse steps kept for a site that is away; after more, its residual is stale and is dropped


class Step(NamedTuple):
    """Decoded. The weights have this site's own entries already, so they move by `others`."""

    dense: Packed
    entries: Entries
    others: Entries


def _ours(method: Callable[Concatenate["TensorReplica", P], T]) -> Callable[Concatenate["TensorReplica", P], T]:
    @functools.wraps(method)
    def at_work(self: "TensorReplica", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self.workplace():
            return method(self, *args, **kwargs)

    return at_work


class TensorReplica:
    """A frozen segment has no anchor or reference until it first moves, here or at another site."""

    def __init__(self, module: nn.Module | Tensors) -> None:
        self.tensors = module if isinstance(module, Tensors) else Tensors(module)
        watched = [index for index, segment in enumerate(self.layout) if segment.monitored]
        if not watched:
            raise Refusal("The model has no parameters to train. Pass the module that holds them.")
        self.device = self.tensors[watched[0]].device
        self.workplace = Workplace(self.tensors[index].device for index in range(len(self.layout)))
        self.encoder = Encoder(Sync())
        self.anchor: dict[int, torch.Tensor] = {}
        self.reference: dict[int, torch.Tensor] = {}
        self.attached = True
        self._helper: ThreadPoolExecutor | None = None  # packs and unpacks, while an accelerator trains on
        self._meter = drift.LateMeter()
        self._plan: list[buckets.Bucket] | None = None
        self._own: Callable[[], Entries] = lambda: NO_ENTRIES  # sent, and not yet part of a step
        self._unpacking: tuple[Packed, Future[Step]] | None = None
        self._missed: list[Entries] | None = None  # what the weights have yet to follow, if anything
        self._backlog: list[Step] = []  # steps that need a frozen tensor's values
        self._placed: Packed = {}
        self.reshaped: set[int] = set()  # buffers, which from then on take no part in the rounds
        self._takes_newcomers = True
        self.passed_over = 0  # absences in which it was asked for its drift, since it last gave one
        self._asked_while_away = False
        with self.workplace():
            for index, segment in enumerate(self.layout):
                if not segment.frozen:
                    self._track(index)

    @property
    def layout(self) -> list[Segment]:
        return self.tensors.layout

    def configure(self, sync: Sync, may_lag: bool = False, takes_newcomers: bool = True) -> None:
        """With `may_lag`, an accelerator is never waited for, and its drift is read one batch late."""
        self.encoder.sync, self._takes_newcomers = sync, takes_newcomers
        self._helper = ThreadPoolExecutor(1, "mpifgm-codec") if may_lag and is_accelerator(self.device) else None

    def after_batch(self) -> None:
        self._meter.after_batch()
        self._notice_changes()

    @_ours
    def drift_norm2(self) -> float:
        if not self.attached:
            return 0.0
        return _finite(self._meter.read(self._measure) if self._helper else self._measure()())

    @_ours
    def projection(self, direction: Packed) -> float:
        along = length2 = 0.0
        dense, entries, starts = by_segment(direction), entries_of(direction), offsets(self.layout)
        for index, moved in self._drifts(self._monitored()):
            if index in dense:
                part = to_device(dense[index].values(), moved.device)
            else:
                places, values = entries.within(starts[index], starts[index + 1])
                part, moved = to_device(values, moved.device), moved.flatten()[to_device(places, moved.device)]
            along += torch.vdot(moved.flatten().float(), part.flatten().float()).item()
            length2 += part.square().sum().item()
        return along / math.sqrt(length2) if length2 else 0.0

    @_ours
    def sketch(self, rows: int, width: int, seed: int) -> np.ndarray:
        return drift.sketch(self._drifts(self._monitored()), rows, width, seed, self.device)

    @_ours
    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        watched = [index for index in self._monitored() if not self.layout[index].frozen]
        anchor = np.concatenate([to_host(self.anchor[index]) for index in watched], None)
        moved = [to_host(values) for _, values in self._drifts(watched)]
        return anchor, np.concatenate(moved, None) if moved else np.zeros_like(anchor)

    @_ours
    def capture(self, batches: int = 1) -> Capture:
        if not self._gives():
            return Capture(0.0, {})
        measured, sync, chosen = self._measure(), self.encoder.sync, None
        self._meter.reset()
        if not self._helper:
            _finite(measured())
        if sync.sparse and batches:
            chosen = sparse_sync.choose(self._buckets(), self._copies(), sync, batches)
        whole = self._taken(index for index in sorted(self._shared()) if not self._is_sparse(index))
        if not self._helper:
            packed = self._pack(whole, chosen)
            self._own = lambda: entries_of(packed)
            return Capture(measured(), packed)
        norm2 = self._helper.submit(lambda: _finite(measured()))
        packing = self._helper.submit(self._pack, list(whole), chosen)
        self._own = lambda: entries_of(packing.result())
        return Capture(norm2, packing)

    @_ours
    def peek(self) -> Packed:
        if not self._gives():
            return self._placed
        moved = self._moved(self._drifts(sorted(self._shared())))
        return {
            index: raw(to_host(values.float() if values.is_floating_point() else values)) for index, values in moved
        }

    def ready_for(self, step: Packed) -> bool:
        """Whether applying `step` now would keep an accelerator busy. If not, it is being unpacked."""
        if self._helper and not self._unpacking:
            self._unpacking = step, self._helper.submit(self._unpack, step)
        return not self._unpacking or self._unpacking[1].done()

    @_ours
    def apply(self, step: Packed) -> None:
        begun, self._unpacking = self._unpacking, None
        self._backlog.append(begun[1].result() if begun and begun[0] is step else self._unpack(step))
        self._own = lambda: NO_ENTRIES
        self._catch_up()

    @_ours
    def place(self, drift: Packed) -> None:
        if not self.attached:
            self._placed, self._missed = drift, []
            return
        self._track_all(drift)
        offset = by_segment(drift)
        for index, anchor in self._shared().items():
            moved = to_device(offset[index].values(), anchor.device) if index in offset else 0
            self.tensors[index].copy_(anchor + moved)
        self._meter.reset()

    @_ours
    def export(self, weight: float = 1.0) -> State:
        state, own = {}, self._shared() if self._gives() else {}
        for index, segment in enumerate(self.layout):
            if not segment.frozen:
                source = self.tensors[index] if index in own else self.anchor[index]
                values = self.tensors.widened(index, source, copy=True)
                if segment.monitored and weight != 1 and index in own:
                    values += (weight - 1) * self._drift(index)
                state[index] = to_host(self._checked(index, values))
        return state

    @_ours
    def adopt(self, state: State) -> None:
        for index, array in state.items():
            values = to_device(array, self.anchor[index].device if index in self.anchor else self.tensors[index].device)
            if self.attached and not (index in self.reshaped and array.shape == self.layout[index].shape):
                self.tensors.write(index, values)
            if index in self.anchor:
                self.anchor[index] = self.tensors.widened(index, values, copy=True)
            if index in self.anchor and self.attached:
                self.reference[index] = self.tensors[index].clone()
        self._own = lambda: NO_ENTRIES
        self._plan, self._missed = None, None if self.attached else []

    def detach(self) -> None:
        self.attached = False

    def attach(self) -> None:
        """The weights follow the steps that they missed, and keep what they have learnt meanwhile."""
        self.workplace.follow_caller()
        self._notice_changes()
        if not self.attached:
            self.passed_over += self._asked_while_away
            self.attached, self._asked_while_away = True, False
            with self.workplace():
                self._catch_up()

    @_ours
    def extend(self, segment: Segment, values: np.ndarray) -> None:
        """A site has added a parameter. A private tensor stands in for it until this site has added it too."""
        self.tensors.stand_in(segment, to_device(values, self.device))
        self._track(len(self.layout) - 1)

    def take_up_additions(self) -> list[tuple[Segment, torch.Tensor]]:
        """Returns those of the optimisers' new parameters that no site has announced yet."""
        unknown = []
        for place in self.tensors.additions():
            if not self._takes_newcomers:
                raise Refusal(f"The parameter {place.name} was added during the run. Use fgm, or add it before join.")
            with self.workplace():
                if (index := self.tensors.take_over(place)) is None:
                    segment = self.tensors.segment_of(place)
                    values = torch.view_as_real(place.tensor) if place.tensor.is_complex() else place.tensor
                    unknown.append((segment, values.to(getattr(torch, segment.anchor_dtype))))
                    continue
                for copies in (self.anchor, self.reference):
                    copies[index] = copies[index].to(place.tensor.device)
                self._plan = None
        return unknown

    def unshared(self) -> set[int]:
        return set(range(len(self.layout))) - self._shared().keys()

    @_ours
    def settle(self) -> None:
        """The run is over: the weights become the anchor, and any residual is dropped."""
        self.attach()
        for index, anchor in self._shared().items():
            self.tensors[index].copy_(anchor)
            self.reference[index].copy_(anchor)

    def forget_drift(self) -> None:
        """With whatever was held back or under way, which may have been sent since."""
        self.settle()
        self.encoder.residuals, self._own, self._unpacking = {}, lambda: NO_ENTRIES, None

    @_ours
    def mirrored(self, weights: Iterable[int], anchor: Sequence[int]) -> list[torch.Tensor]:
        self._track_all(anchor)
        return [*map(self.tensors.__getitem__, weights), *map(self.anchor.__getitem__, anchor)]

    def strangers(self) -> dict[str, bytes]:
        return self.tensors.strangers()

    def for_the_file(self, untrained: Collection[int] = ()) -> dict[str, torch.Tensor]:
        return self.tensors.for_the_file(untrained)

    @_ours
    def show_anchor(self) -> dict[int, torch.Tensor]:
        """Returns the weights, for `put_back`."""
        self._notice_changes()
        own = {index: self.tensors[index].clone() for index in self._shared()}
        self.put_back(self._shared())
        return own

    @_ours
    def set_weights_aside(self) -> State:
        """Returns the weights, and goes back to the reference, as if nothing had been trained since."""
        self._notice_changes()
        state = {i: to_host(self.tensors.widened(i, self.tensors[i], copy=True)) for i in self._shared()}
        self.put_back({index: self.reference[index] for index in state})
        return state

    @_ours
    def put_back(self, weights: dict[int, torch.Tensor]) -> None:
        for index, values in weights.items():
            if self.tensors[index].shape == values.shape:
                self.tensors[index].copy_(values)

    def anchor_arrays(self, segments: Iterable[int] | None = None) -> Iterator[np.ndarray]:
        shared = self._shared()
        for index in range(len(self.layout)) if segments is None else segments:
            yield to_host(shared[index] if index in shared else self.tensors.widened(index, self.tensors[index]))

    def digest(self) -> bytes:
        return digest(self.anchor_arrays())

    def reshape(self) -> None:
        """Tensors have grown at their ends: their new entries are shared as they stand."""
        self.tensors.layout, self._plan = self.tensors.describe(), None
        for state in (self.anchor, self.reference, self.encoder.residuals):
            for index, old in state.items():
                state[index] = self.tensors[index].to(old.dtype, copy=True)
                if state is self.encoder.residuals:
                    state[index].zero_()
                state[index][tuple(map(slice, old.shape))] = old

    def state_dict(self) -> dict[str, Any]:
        assert self.attached
        own = [torch.from_numpy(field) for field in self._own()]  # first, as it waits for the helper
        weights = {index: self.tensors[index] for index in range(len(self.layout))}
        copies = {"anchor": self.anchor, "reference": self.reference, "residuals": self.encoder.residuals}
        return {"weights": weights, "own": own} | copies

    @_ours
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for index, weights in state["weights"].items():
            self.tensors.write(index, weights)
        self.anchor, self.reference, self.encoder.residuals = (
            {index: tensor.to(self.tensors[index].device) for index, tensor in state[name].items()}
            for name in ("anchor", "reference", "residuals")
        )
        own = Entries(*(field.numpy() for field in state["own"])) if "own" in state else NO_ENTRIES
        self._own, self._plan = lambda: own, None

    @_ours
    def _pack(self, whole: Iterable[tuple[int, torch.Tensor]], chosen: sparse_sync.Chosen | None) -> Packed:
        packed: Packed = {
            index: self.encoder.encode(index, self.layout[index], values, backend(values.device))
            for index, values in self._moved(whole)
        }
        if chosen and (payload := chosen.pack(int(offsets(self.layout)[-1]))).blocks:
            packed[SPARSE] = payload
        return packed

    def _unpack(self, step: Packed) -> Step:
        own = self._held_here(self._own())
        entries = entries_of(step, own, self._held_here)
        positions, values = Entries.combined([entries, own.scaled(-1)])
        return Step(step, entries, Entries(positions[values != 0], values[values != 0]))

    def _held_here(self, entries: Entries) -> Entries:
        return entries

    def _catch_up(self) -> None:
        while self._backlog:
            step = self._backlog[0]
            dense = by_segment(step.dense)
            touched = {*dense, *step.entries.segments(offsets(self.layout))}
            if not self.attached and touched - self.anchor.keys():
                return
            self._track_all(touched)
            for index, payload in dense.items():
                self.anchor[index] += to_device(payload.values(), self.anchor[index].device)
            sparse_sync.add(self._buckets(), step.entries, self.anchor.__getitem__)
            self._missed = [*(self._missed or ())[:_MOST_MISSED], self._backlog.pop(0).others]
        if self.attached and self._missed is not None:
            self._follow_anchor(self._missed)

    def _follow_anchor(self, missed: list[Entries]) -> None:
        keeps_residual = self.encoder.sync.sparse and len(missed) <= _MOST_MISSED
        if keeps_residual:
            copies = self._copies()
            sparse_sync.add(self._buckets(), Entries.combined(missed), copies.weights, copies.reference)
        self._track_all(self._placed)
        placed = by_segment(self._placed)
        for index, anchor in self._shared().items():
            if not (keeps_residual and self._is_sparse(index)):
                segment = self.layout[index]
                # Running statistics are not carried over: anchor + drift could be a negative variance.
                weights = self._drift(index).add_(anchor) if segment.monitored or segment.merge == "max" else anchor
                if index in placed:
                    weights = weights + to_device(placed[index].values(), anchor.device)
                self.tensors[index].copy_(weights)
                self.reference[index].copy_(anchor)
        self._missed, self._placed = None, {}

    def _gives(self) -> bool:
        """Whether the site has anything to give, now that it is asked."""
        self._asked_while_away = not self.attached
        self.passed_over *= not self.attached
        return self.attached

    def _shared(self) -> dict[int, torch.Tensor]:
        return {index: anchor for index, anchor in self.anchor.items() if index not in self.reshaped}

    def _notice_changes(self) -> None:
        """Parameters that have thawed join in, and buffers that have changed shape drop out."""
        layout, tensors = self.layout, self.tensors
        self.reshaped.update(index for index in tensors.buffers if tensors[index].shape != layout[index].shape)
        for index in range(len(layout)) if self._takes_newcomers and len(self.anchor) < len(layout) else ():
            if index not in self.anchor and tensors.held(index).requires_grad:
                with self.workplace():
                    self._track(index)

    def _track_all(self, indices: Iterable[int]) -> None:
        for index in set(indices) - self.anchor.keys():
            self._track(index)

    def _track(self, index: int) -> None:
        self.reference[index] = self.tensors[index].clone()
        self.anchor[index] = self.tensors.widened(index, self.tensors[index], copy=True)
        self._plan = None

    def _buckets(self) -> list[buckets.Bucket]:
        if self._plan is None:
            self._plan = buckets.plan(self.tensors, {index: self.anchor[index].device for index in self._monitored()})
        return self._plan

    def _copies(self) -> sparse_sync.Copies:
        return sparse_sync.Copies(self.tensors.__getitem__, self.reference.__getitem__, self.anchor.__getitem__)

    def _is_sparse(self, index: int) -> bool:
        return self.encoder.sync.sparse and self.layout[index].compressible

    def _monitored(self) -> list[int]:
        return [index for index in sorted(self.anchor) if self.layout[index].monitored]

    def _measure(self) -> Callable[[], float]:
        """Starts to measure the squared drift."""
        if is_accelerator(self.device):
            return drift.Measurement(self._buckets(), self.tensors.__getitem__, self.reference.__getitem__).norm2
        norm2 = drift.norm2((self.tensors[index], self.reference[index]) for index in self._monitored())
        return lambda: norm2

    def _drift(self, index: int) -> torch.Tensor:
        values = self.tensors.widened(index, self.tensors[index], copy=True)
        return values.sub_(self.reference[index].to(values.dtype))

    def _drifts(self, indices: Iterable[int]) -> Iterator[tuple[int, torch.Tensor]]:
        return ((index, self._drift(index)) for index in indices if self.attached)

    def _taken(self, indices: Iterable[int]) -> Iterator[tuple[int, torch.Tensor]]:
        for index, values in self._drifts(indices):
            self.reference[index].copy_(self.tensors[index])
            yield index, values

    def _moved(self, drifts: Iterable[tuple[int, torch.Tensor]]) -> Iterator[tuple[int, torch.Tensor]]:
        return ((index, self._checked(index, values)) for index, values in drifts if values.any())

    def _checked(self, index: int, values: torch.Tensor) -> torch.Tensor:
        if not math.isfinite(values.sum().item()):
            raise RunError(
                f"{self.layout[index].name} is no longer finite. Lower the learning rate, or check the data."
            )
        return values


def _finite(norm2: float) -> float:
    if not math.isfinite(norm2):
        raise RunError(NOT_FINITE)
    return norm2
