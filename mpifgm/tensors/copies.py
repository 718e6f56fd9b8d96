"""The three copies that a rank keeps of each tensor that takes part in the rounds.

The *weights* are the model's own, and belong to whoever trains. The *anchor* is the shared model, with the same bits
at every site. The *reference* is where the weights stood after they were last sent, so that the *drift*, the weights
minus the reference, is the training that has yet to be sent. A frozen tensor has no copies until it first moves.

Tensors are handled in a few flat *buckets*, so that a device is called once a bucket and not once a tensor.
A `Shard` says where a rank's tensors lie in the whole model, and a model that is not sharded is the case of one shard.
Everything that a site sends or is sent speaks of the whole model, so sites agree however each of them shards.
"""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from mpifgm.compression.base import Form
from mpifgm.compression.segments import Layout, Rule, Segment, State, offsets
from mpifgm.compression.sparse import Entries
from mpifgm.compression.update import Tiled
from mpifgm.errors import Refusal
from mpifgm.tensors.devices import Workplace, is_accelerator, to_device, to_host
from mpifgm.tensors.module import Inputs, Tensors, is_sharded

_SMALLEST, _LARGEST = 1 << 20, 1 << 25
# Scratch space is a few buckets. A GPU is charged by the call, so it gets fewer and larger ones.
_BUCKETS_ON_A_CPU, _BUCKETS_ON_AN_ACCELERATOR = 24, 7

BySegment = Tensors | Mapping[int, torch.Tensor]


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


class Part(NamedTuple):
    """A tensor, or some rows of a large one."""

    segment: int
    rows: slice | None
    shape: tuple[int, ...]
    position: int  # of its first value, when all segments are laid end to end
    inputs: Inputs

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole[self.rows] if self.rows else whole


class Bucket:
    def __init__(self, parts: list[Part], device: torch.device, like: Segment) -> None:
        self.parts, self.device, self.dtype = parts, device, getattr(torch, like.anchor_dtype)
        self.is_narrow = like.dtype != like.anchor_dtype
        self.sizes = [part.size for part in parts]
        self.starts = np.cumsum([0, *self.sizes])
        self.size = int(self.starts[-1])
        self.stacks = [list(alike) for _, alike in itertools.groupby(parts, lambda part: (part.inputs, part.shape))]

    def of(self, tensors: BySegment) -> list[torch.Tensor]:
        return [part.of(tensors[part.segment]) for part in self.parts]

    def scratch(self) -> torch.Tensor:
        return torch.empty(self.size, dtype=self.dtype, device=self.device)

    def gathered(self, tensors: BySegment) -> torch.Tensor:
        """A copy of those parts, end to end and in the anchor's type."""
        torch._foreach_copy_(self.views(flat := self.scratch()), self.of(tensors))
        return flat

    def views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        return [piece.view(part.shape) for piece, part in zip(flat.split(self.sizes), self.parts, strict=True)]

    def stacked(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """For each stack of like parts, a view with a row for each part."""
        pieces = flat.split([len(stack) * stack[0].size for stack in self.stacks])
        return [piece.view(len(stack), -1) for piece, stack in zip(pieces, self.stacks, strict=True)]

    def take(self, entries: Entries) -> Entries:
        """Those `entries` of the whole model that fall in this bucket, by their places in it."""
        found = (entries.within(part.position, part.position + part.size) for part in self.parts)
        pairs = zip(found, self.starts, strict=False)
        return Entries.joined(Entries(own.positions + start, own.values) for own, start in pairs)


def _buckets_for(tensors: Tensors, devices: dict[int, torch.device]) -> list[Bucket]:
    """Buckets for the segments in `devices`."""
    layout, starts = tensors.layout, offsets(tensors.layout)
    kinds: dict[tuple[torch.device, str], list[int]] = {}
    for index, device in devices.items():
        if layout[index].size:
            kinds.setdefault((device, layout[index].dtype), []).append(index)
    buckets = []
    for (device, _), indices in kinds.items():
        wanted = _BUCKETS_ON_AN_ACCELERATOR if is_accelerator(device) else _BUCKETS_ON_A_CPU
        limit = min(_LARGEST, max(_SMALLEST, sum(layout[index].size for index in indices) // wanted + 1))
        wholes = (Part(i, None, layout[i].shape, int(starts[i]), tensors.inputs(i)) for i in indices)
        parts = [part for whole in wholes for part in _split(whole, limit)]
        parts.sort(key=lambda part: (part.inputs.value, part.shape))
        numbers = (np.cumsum([part.size for part in parts]) - 1) // limit
        for _, members in itertools.groupby(zip(numbers, parts, strict=True), lambda pair: pair[0]):
            buckets.append(Bucket([part for _, part in members], device, layout[indices[0]]))
    return buckets


def _split(whole: Part, limit: int) -> list[Part]:
    if whole.size <= limit:
        return [whole]
    count, row = whole.shape[0], whole.size // whole.shape[0]
    rows = math.ceil(count / math.ceil(whole.size / limit))
    rows += -rows % 16 if rows > 16 else 0  # suits `largest`
    parts = []
    for first in range(0, count, rows):
        shape = min(rows, count - first), *whole.shape[1:]
        parts.append(Part(whole.segment, slice(first, first + rows), shape, whole.position + first * row, whole.inputs))
    return parts


class Copies:
    def __init__(self, tensors: Tensors, shard: Shard | None = None) -> None:
        self.tensors, self.shard = tensors, shard or Shard(tensors)
        trained = [index for index, segment in enumerate(tensors.layout) if segment.is_trained]
        if not trained:
            raise Refusal("The model has no parameters to train together. Pass the module that holds them.")
        self.device = tensors[trained[0]].device
        self.workplace = Workplace(tensors[index].device for index in range(len(tensors.layout)))
        self.anchor: dict[int, torch.Tensor] = {}
        self.reference: dict[int, torch.Tensor] = {}
        self.reshaped: set[int] = set()  # These buffers take no more part in the rounds.
        self.takes_newcomers = True
        self._plans: dict[tuple[int, ...], list[Bucket]] = {}
        self.track(index for index, segment in enumerate(tensors.layout) if segment.is_exchanged and not segment.frozen)

    @property
    def layout(self) -> list[Segment]:
        return self.tensors.layout

    def shared(self) -> list[int]:
        return sorted(self.anchor.keys() - self.reshaped)

    def trained(self) -> list[int]:
        return [index for index in sorted(self.anchor) if self.layout[index].is_trained]

    def buckets(self, indices: Sequence[int]) -> list[Bucket]:
        if (key := tuple(indices)) not in self._plans:
            self._plans[key] = _buckets_for(self.tensors, {index: self.anchor[index].device for index in indices})
        return self._plans[key]

    def drift(self, index: int) -> torch.Tensor:
        values = self.tensors.widened(index, self.tensors[index], copy=True)
        return values.sub_(self.reference[index].to(values.dtype))

    def drift_of(self, bucket: Bucket) -> torch.Tensor:
        """The drift of the bucket's parts, end to end."""
        drift = bucket.gathered(self.tensors)
        if not drift.is_floating_point():  # torch cannot subtract booleans.
            return drift.sub_(bucket.gathered(self.reference))
        torch._foreach_sub_(bucket.views(drift), bucket.of(self.reference))
        return drift

    def rebase(self, indices: Sequence[int]) -> None:
        """The weights become the anchor plus their drift, and the reference becomes the anchor."""
        statistics = [index for index in indices if self.layout[index].rule == Rule.STATISTIC]
        for bucket in self.buckets(sorted(set(indices) - set(statistics))):
            torch._foreach_add_(bucket.views(weights := self.drift_of(bucket)), bucket.of(self.anchor))
            self._set(bucket, weights)
        # A statistic that has moved keeps no drift, because the anchor plus a drift could be a negative variance.
        for bucket in self.buckets(statistics):
            own = bucket.gathered(self.tensors)
            reference, anchor = bucket.gathered(self.reference), bucket.gathered(self.anchor)
            is_unmoved = reference == anchor.to(self.reference[bucket.parts[0].segment].dtype)
            self._set(bucket, own.where(is_unmoved, anchor))

    def _set(self, bucket: Bucket, weights: torch.Tensor) -> None:
        torch._foreach_copy_(bucket.of(self.tensors), bucket.views(weights))
        torch._foreach_copy_(bucket.of(self.reference), bucket.of(self.anchor))

    def reset(self, indices: Sequence[int]) -> None:
        """The weights and the reference become the anchor."""
        for target in (self.tensors, self.reference) if indices else ():
            torch._foreach_copy_([target[index] for index in indices], [self.anchor[index] for index in indices])

    def adopt(self, state: State, weights_too: bool) -> None:
        for index, array in state.items():
            values = to_device(array, self.anchor[index].device if index in self.anchor else self.tensors[index].device)
            has_outgrown = index in self.reshaped and array.shape == self.layout[index].shape
            if weights_too and not has_outgrown:
                self.tensors.write(index, values)
            if index in self.anchor:
                self.anchor[index] = self.tensors.widened(index, values, copy=True)
            if index in self.anchor and weights_too:
                self.reference[index] = self.tensors[index].clone()
        self._plans = {}

    def anchor_arrays(self, segments: Iterable[int] | None = None) -> Iterator[np.ndarray]:
        """A tensor that has no anchor is given as it stands."""
        shared = set(self.shared())
        for index in range(len(self.layout)) if segments is None else segments:
            with self.workplace():
                values = self.anchor[index] if index in shared else self.tensors.widened(index, self.tensors[index])
                array = to_host(values)
            yield array

    # Showing the shared model for a while.

    def show_anchor(self) -> dict[int, torch.Tensor]:
        """Returns the weights, for `put_back`."""
        self.notice_changes()
        with self.workplace():
            own = {index: self.tensors[index].clone() for index in self.shared()}
        self.put_back({index: self.anchor[index] for index in own})
        return own

    def set_weights_aside(self) -> State:
        """Returns the weights, and goes back to the reference, as if nothing had been trained since."""
        self.notice_changes()
        with self.workplace():
            state = {i: to_host(self.tensors.widened(i, self.tensors[i], copy=True)) for i in self.shared()}
        self.put_back({index: self.reference[index] for index in state})
        return state

    def put_back(self, weights: dict[int, torch.Tensor]) -> None:
        self.tensors.reshard()
        with self.workplace():
            for index, values in weights.items():
                if self.tensors[index].shape == values.shape:
                    self.tensors[index].copy_(values)

    # Models that change during the run.

    @contextlib.contextmanager
    def as_first_placed(self) -> Iterator[None]:
        """A script may have moved its model to another device, or given it another type, before the last round."""
        pairs = ((self.tensors.held(index), self.tensors[index], like) for index, like in self.reference.items())
        moved = [(held, like) for held, now, like in pairs if (now.device, now.dtype) != (like.device, like.dtype)]
        moved = [(held, like) for held, like in moved if held.is_floating_point() and not self.tensors.own]
        chosen = [(held.device, held.dtype) for held, _ in moved]
        for held, like in moved:
            held.data = held.data.to(like)
        yield
        for (held, _), (device, dtype) in zip(moved, chosen, strict=True):
            held.data = held.data.to(device, dtype)

    def track(self, indices: Iterable[int]) -> None:
        for index in sorted(set(indices) - self.anchor.keys()):
            with self.workplace():
                self.reference[index] = self.tensors[index].clone()
                self.anchor[index] = self.tensors.widened(index, self.tensors[index], copy=True)

    def notice_changes(self) -> None:
        """Parameters that have thawed join in, and buffers that have changed shape drop out."""
        layout, tensors = self.layout, self.tensors
        self.reshaped.update(index for index in tensors.buffers if tensors[index].shape != layout[index].shape)
        if self.takes_newcomers and len(self.anchor) < len(layout):
            untracked = (index for index in range(len(layout)) if index not in self.anchor)
            self.track(index for index in untracked if layout[index].is_trained and tensors.held(index).requires_grad)

    def extend(self, segment: Segment, values: np.ndarray) -> None:
        """A site has added a parameter. A private tensor stands in for it until this site has added it too."""
        with self.workplace():
            self.tensors.stand_in(segment, to_device(values, self.device))
        self.track([len(self.layout) - 1] if segment.is_exchanged else [])

    def take_up_additions(self) -> list[tuple[Segment, torch.Tensor]]:
        """Returns those of the optimisers' new parameters that no site has announced yet."""
        unknown = []
        for slot in self.tensors.additions():
            if not self.takes_newcomers:
                raise Refusal(f"The parameter {slot.name} was added during the run. Use fgm, or add it before join.")
            with self.workplace():
                if (index := self.tensors.take_over(slot)) is None:
                    unknown.append((self.tensors.segment_of(slot), self.tensors.in_anchor_type(slot)))
                elif index in self.anchor:
                    for copies in (self.anchor, self.reference):
                        copies[index] = copies[index].to(slot.tensor.device)
            self._plans = {}
        return unknown

    def reshape(self) -> None:
        """Tensors have grown at their ends, and their new entries are shared as they stand."""
        self.tensors.layout, self._plans = self.tensors.describe(), {}
        for copies in (self.anchor, self.reference):
            for index, old in copies.items():
                copies[index] = self.tensors[index].to(old.dtype, copy=True)
                copies[index][tuple(map(slice, old.shape))] = old

    # Checkpoints.

    def state_dict(self) -> dict[str, dict[int, torch.Tensor]]:
        weights = {index: self.tensors[index] for index in range(len(self.layout))}
        return {"weights": weights, "anchor": self.anchor, "reference": self.reference}

    def load_state_dict(self, state: dict[str, dict[int, torch.Tensor]]) -> None:
        for index, weights in state["weights"].items():
            self.tensors.write(index, weights)
        for name in ("anchor", "reference"):
            exchanged = {index: values for index, values in state[name].items() if self.layout[index].is_exchanged}
            setattr(self, name, self.on_their_devices(exchanged))
        self._plans = {}

    def on_their_devices(self, stored: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        return {index: tensor.to(self.tensors[index].device) for index, tensor in stored.items()}
