"""A module's parameters and buffers, and whatever else its optimisers update, seen as segments."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from mpifgm.compression.segments import Segment, State, digest
from mpifgm.errors import Refusal
from mpifgm.learning.devices import to_device, to_host

_TRAINED_SPREAD = 0.25  # far more than a few warm-up steps before `join` bring about


class Inputs(Enum):
    """Along which side of a hidden layer's weights its inputs lie."""

    NONE, COLUMNS, ROWS = range(3)


class Place(NamedTuple):
    name: str
    tensor: torch.Tensor
    owner: nn.Module | None = None
    buffer: str | None = None  # its name in the owner, which may assign it anew


def plain_name(name: str) -> str:
    """Without the wrappers that `torch.compile` adds."""
    return name.replace("_orig_mod.", "")


class Tensors:
    """Tied tensors count once. `order` has the names of a run that is being resumed."""

    def __init__(
        self, module: nn.Module, optimizers: Sequence[torch.optim.Optimizer] = (), order: Sequence[str] | None = None
    ) -> None:
        self.module, self._optimizers = module, optimizers
        self._sharding = [part for part in module.modules() if "FSDPModule" in _class_names(part)]
        self.reshard()
        self._places = list(_places_in(module))
        self._stand_ins: dict[str, int] = {}  # for parameters that other sites have added, and this one has yet to
        self._optimised: list[int] = []
        self._places += [place for place in self.additions() if order is None or place.name in order]
        position = {name: number for number, name in enumerate(order or ())}
        self._places.sort(key=lambda place: position.get(place.name, len(position)))
        self._optimised = []
        self.layout = self.describe()
        self.buffers = [index for index, place in enumerate(self._places) if place.buffer]

    @property
    def are_sharded(self) -> bool:
        return any(is_sharded(place.tensor) for place in self._places)

    def look_pretrained(self) -> bool:
        """A normalisation layer's weights all start alike, and long training parts them."""
        norms = (local(p.tensor) for p in self._places if not p.buffer and "Norm" in type(p.owner).__name__)
        return any(weights.numel() and bool(weights.max() - weights.min() > _TRAINED_SPREAD) for weights in norms)

    def reshard(self) -> None:
        """FSDP keeps the weights that it gathered for a forward pass, and would not see the shards change."""
        for part in self._sharding:
            part.reshard()  # type: ignore[operator]

    def describe(self) -> list[Segment]:
        return [self.segment_of(place._replace(tensor=self.held(i))) for i, place in enumerate(self._places)]

    def __getitem__(self, index: int) -> torch.Tensor:
        return _real(self.held(index))

    def held(self, index: int) -> torch.Tensor:
        _, tensor, owner, buffer = self._places[index]
        now = getattr(owner, buffer, None) if buffer else None
        return tensor if now is None else now

    def inputs(self, index: int) -> Inputs:
        """The last matrix is taken for the model's head, whose rows are classes or tokens."""
        segment, owner = self.layout[index], self._places[index].owner
        is_last = all(len(later.shape) < 2 or not later.monitored for later in self.layout[index + 1 :])
        if len(segment.shape) < 2 or segment.embedding or is_last:
            return Inputs.NONE
        return Inputs.ROWS if type(owner).__name__ == "Conv1D" else Inputs.COLUMNS  # GPT-2 stores them transposed

    def widened(self, index: int, tensor: torch.Tensor, copy: bool = False) -> torch.Tensor:
        dtype = getattr(torch, self.layout[index].anchor_dtype)
        return tensor.to(dtype, copy=copy, memory_format=torch.contiguous_format)

    def arrays(self) -> Iterator[np.ndarray]:
        return (to_host(self.widened(i, self[i], copy=True)) for i in range(len(self.layout)))

    def load(self, state: State) -> None:
        for index, values in state.items():
            self.write(index, to_device(values, self[index].device))

    def share(self, state: State) -> None:
        """Like `load` on the CPU, but using the arrays' own memory where the types allow."""
        for index, values in state.items():
            if self.held(index).dtype == (tensor := torch.from_numpy(values)).dtype:
                self.held(index).data = tensor
            else:
                self.write(index, tensor)
        self.layout = self.describe()

    def write(self, index: int, values: torch.Tensor) -> None:
        if values.shape == self[index].shape:
            self[index].copy_(values)
            return
        self.held(index).data = values.to(self[index].device, self[index].dtype, copy=True)
        if not self._places[index].buffer:  # a buffer keeps its first shape there, as other sites may not have grown
            self.layout[index] = self.segment_of(self._places[index])

    def additions(self) -> list[Place]:
        """Parameters that an optimiser has gained. Until it gains more, asking again is quick."""
        optimised = [p for optimizer in self._optimizers for group in optimizer.param_groups for p in group["params"]]
        if self._optimised == (identities := list(map(id, optimised))):
            return []
        known = {id(place.tensor) for place in self._places}
        new = {id(parameter): parameter for parameter in optimised if id(parameter) not in known}
        in_module = {id(place.tensor): place for place in _places_in(self.module)} if new else {}
        taken = {place.name for place in self._places} - self._stand_ins.keys()
        places = []
        for key, parameter in new.items():
            place = in_module.get(key, Place("outside the model", parameter))
            names = itertools.chain([place.name], (f"{place.name} ({count})" for count in itertools.count(2)))
            taken.add(name := next(name for name in names if name not in taken))
            places.append(place._replace(name=name))
        self._optimised = [] if places else identities
        return places

    def stand_in(self, segment: Segment, values: torch.Tensor) -> None:
        self._stand_ins[segment.name] = len(self._places)
        self._places.append(Place(segment.name, values.to(getattr(torch, segment.dtype), copy=True)))
        self.layout.append(segment)

    def take_over(self, place: Place) -> int | None:
        """If something stands in for this parameter, it gets those values and that index."""
        index = self._stand_ins.pop(place.name, None)
        if index is not None:
            if _real(place.tensor).shape != self[index].shape:
                raise Refusal(f"The sites added the parameter {place.name} in different shapes. Add the same ones.")
            _real(place.tensor).copy_(self[index])
            self._places[index] = place
        return index

    def strangers(self) -> dict[str, bytes]:
        """Digests of the tensors that the module has gained, and that no optimiser was given."""
        self.reshard()
        known = {id(self.held(index)) for index in range(len(self._places))}
        new = (place for place in _places_in(self.module) if id(place.tensor) not in known)
        return {place.name: digest([to_host(_real(place.tensor).double())]) for place in new}

    def frozen_digests(self) -> dict[int, bytes]:
        frozen = (index for index, segment in enumerate(self.layout) if segment.frozen)
        return {index: digest([to_host(self.widened(index, self[index]))]) for index in frozen}

    def still_as(self, earlier: dict[int, bytes]) -> set[int]:
        """The segments that have not changed since `frozen_digests` gave `earlier`."""
        return {index for index, _ in earlier.items() & self.frozen_digests().items()} if earlier else set()

    def for_the_file(self, untrained: Collection[int] = ()) -> dict[str, torch.Tensor]:
        """The module's state, less the parameters among the `untrained` segments."""
        left_out = {id(self.held(index)) for index in untrained if not self._places[index].buffer}
        return {
            plain_name(name): local(value)
            for name, value in self.module.state_dict(keep_vars=True).items()
            if isinstance(value, torch.Tensor) and value.layout == torch.strided and id(value) not in left_out
        }

    def segment_of(self, place: Place) -> Segment:
        tensor = _real(place.tensor)
        rules: dict[str, Any] = {"monitored": False, "compressible": False}
        if not tensor.is_floating_point():
            rules |= {"merge": "max", "frozen": not place.buffer}
        elif place.buffer:
            rules["frozen"] = not bool(tensor.isfinite().all())  # infinities have no differences
        else:
            rules = {"frozen": not place.tensor.requires_grad, "compressible": not hasattr(self.module, "lossless")}
            rules["embedding"] = isinstance(place.owner, nn.Embedding | nn.EmbeddingBag)
        return Segment(place.name, tuple(tensor.shape), str(tensor.dtype)[6:], **rules)


def is_sharded(value: object) -> bool:
    return hasattr(value, "_local_tensor")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Detached; and of a sharded tensor, this rank's shard."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(local(tensor)) if tensor.is_complex() else local(tensor)


def _class_names(module: nn.Module) -> list[str]:
    return [cls.__name__ for cls in type(module).__mro__]


def _places_in(module: nn.Module) -> Iterator[Place]:
    """Buffers that are sparse, or that the module does not save, stay at their site."""
    seen = set()
    for prefix, owner in module.named_modules():
        unsaved = getattr(owner, "_non_persistent_buffers_set", ())
        parameters = [(name, tensor, None) for name, tensor in owner.named_parameters(recurse=False)]
        buffers = [(name, tensor, name) for name, tensor in owner.named_buffers(recurse=False) if name not in unsaved]
        for name, tensor, buffer in (*parameters, *buffers):
            full_name = f"{prefix}.{name}".lstrip(".")
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise Refusal(f"{full_name} has no values yet. Run one batch through the model first.")
            if tensor.layout != torch.strided and not buffer:
                raise Refusal(f"{full_name} is a sparse parameter, which cannot be shared. Make it dense.")
            if id(tensor) not in seen and tensor.layout == torch.strided:
                seen.add(id(tensor))
                yield Place(full_name, tensor, owner, buffer)
