"""A module's parameters and buffers, and whatever else its optimisers update, seen as segments."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from mpifgm.compression.segments import Layout, Rule, Rules, Segment, State, digest
from mpifgm.errors import Refusal
from mpifgm.escaping import some_of
from mpifgm.tensors.devices import to_device, to_host


def remarks(layout: Layout) -> list[str]:
    """What happens to the tensors whose rule a user might not expect."""
    named = [s.name for s in layout if s.rule == Rule.STATISTIC and "running_" not in s.name]
    kept, states = ([s.name for s in layout if s.rule == rule] for rule in (Rule.LOCAL, Rule.STATE))
    found = {
        "stay at each site": kept,
        "are averaged as statistics, going by their names": named,
        "are not averaged, and end with one site's values (the key statistics names buffers to average)": states,
    }
    return [f"these tensors {what}: {some_of(names)}" for what, names in found.items() if names]


class Inputs(Enum):
    """Along which side of a hidden layer's weights its inputs lie."""

    NONE, COLUMNS, ROWS = range(3)


class Slot(NamedTuple):
    name: str
    tensor: torch.Tensor
    owner: nn.Module | None = None
    buffer: str | None = None  # its name in the owner, which may assign it anew


def plain_name(name: str) -> str:
    """Without the wrappers that `torch.compile` adds."""
    return name.replace("_orig_mod.", "")


def optimised_by(*optimizers: Optimizer) -> dict[int, torch.Tensor]:
    """Their parameters, in order and by identity. One that is still being built has none."""
    return {id(p): p for each in optimizers for group in getattr(each, "param_groups", ()) for p in group["params"]}


class Tensors:
    """Tied tensors count once. `order` has the names of a run that is being resumed, and is empty in format 1."""

    def __init__(
        self,
        module: nn.Module,
        rules: Rules | None = None,
        optimizers: Sequence[Optimizer] = (),
        order: Sequence[str] | None = None,
    ) -> None:
        self.module, self.optimizers, self._rules = module, optimizers, rules or Rules()
        # Under `launch` the site's weights are here, wherever the module points.
        self.own: dict[int, torch.Tensor] = {}
        self._sharding = [part for part in module.modules() if "FSDPModule" in _class_names(part)]
        self.reshard()
        self._slots = list(_slots_in(module))
        self._stand_ins: dict[str, int] = {}  # for parameters that other sites have added, and this one has yet to
        self._optimised: list[int] = []
        self._slots += [slot for slot in self.additions() if order is None or slot.name in order]
        position = {name: number for number, name in enumerate(order or ())}
        self._slots.sort(key=lambda slot: position.get(slot.name, len(position)))
        self._optimised = []
        self.layout = self.describe()
        self._rules.check(self.layout)
        self.buffers = [index for index, slot in enumerate(self._slots) if slot.buffer]

    @property
    def are_sharded(self) -> bool:
        return any(is_sharded(slot.tensor) for slot in self._slots)

    def reshard(self) -> None:
        """FSDP keeps the weights that it gathered for a forward pass, and would not see the shards change."""
        for part in self._sharding:
            part.reshard()  # type: ignore[operator]

    def describe(self) -> list[Segment]:
        names = defaultdict(list)
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            names[id(parameter)].append(name)
        slots = (slot._replace(tensor=self.held(index)) for index, slot in enumerate(self._slots))
        return [self.segment_of(slot)._replace(aliases=tuple(names[id(slot.tensor)][1:])) for slot in slots]

    def __getitem__(self, index: int) -> torch.Tensor:
        return real(self.own[index] if index in self.own else self.held(index))

    def held(self, index: int) -> torch.Tensor:
        _, tensor, owner, buffer = self._slots[index]
        now = getattr(owner, buffer, None) if buffer else None
        return tensor if now is None else now

    def inputs(self, index: int) -> Inputs:
        """The last matrix is taken for the model's head, whose rows are classes or tokens."""
        segment, owner = self.layout[index], self._slots[index].owner
        is_last = all(len(later.shape) < 2 or not later.is_trained for later in self.layout[index + 1 :])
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
        if not self._slots[index].buffer:  # a buffer keeps its first shape there, as other sites may not have grown
            self.layout[index] = self.segment_of(self._slots[index])

    def additions(self) -> list[Slot]:
        """Parameters that an optimiser has gained. Until it gains more, asking again is quick."""
        if self._optimised == list(optimised := optimised_by(*self.optimizers)):
            return []
        known = {id(slot.tensor) for slot in self._slots}
        new = {key: parameter for key, parameter in optimised.items() if key not in known}
        in_module = {id(slot.tensor): slot for slot in _slots_in(self.module)} if new else {}
        taken = {slot.name for slot in self._slots} - self._stand_ins.keys()
        slots = []
        for key, parameter in new.items():
            slot = in_module.get(key, Slot("outside the model", parameter))
            names = itertools.chain([slot.name], (f"{slot.name} ({count})" for count in itertools.count(2)))
            taken.add(name := next(name for name in names if name not in taken))
            slots.append(slot._replace(name=name))
        self._optimised = [] if slots else list(optimised)
        return slots

    def stand_in(self, segment: Segment, values: torch.Tensor) -> None:
        self._stand_ins[segment.name] = len(self._slots)
        self._slots.append(Slot(segment.name, values.to(getattr(torch, segment.dtype), copy=True)))
        self.layout.append(segment)

    def take_over(self, slot: Slot) -> int | None:
        """If something stands in for this parameter, it gets those values and that index."""
        index = self._stand_ins.pop(slot.name, None)
        if index is not None:
            if real(slot.tensor).shape != self[index].shape:
                raise Refusal(f"The sites added the parameter {slot.name} in different shapes. Add the same ones.")
            real(slot.tensor).copy_(self[index])
            self._slots[index] = slot
        return index

    def unregistered(self) -> dict[str, bytes]:
        """Digests of the tensors that the module has gained, and that no optimiser was given."""
        return {slot.name: digest([to_host(real(slot.tensor).double())]) for slot in self._gained()}

    def gained_buffers(self, names: Collection[str]) -> dict[str, np.ndarray]:
        slots = (slot for slot in self._gained() if slot.buffer and slot.name in names)
        return {slot.name: to_host(self.in_anchor_type(slot)) for slot in slots}

    def in_anchor_type(self, slot: Slot) -> torch.Tensor:
        return real(slot.tensor).to(getattr(torch, self.segment_of(slot).anchor_dtype))

    def write_gained_buffers(self, values: Mapping[str, np.ndarray]) -> None:
        for name, array in values.items():
            prefix, _, own_name = name.rpartition(".")
            owner, tensor = self.module.get_submodule(prefix), torch.tensor(array)
            if (old := getattr(owner, own_name, None)) is not None:
                tensor = (torch.view_as_complex(tensor) if old.is_complex() else tensor).to(old)
            owner.register_buffer(own_name, tensor)

    def _gained(self) -> list[Slot]:
        self.reshard()
        known = {id(self.held(index)) for index in range(len(self._slots))}
        new = (slot for slot in _slots_in(self.module) if id(slot.tensor) not in known)
        return [slot for slot in new if self.segment_of(slot).rule != Rule.LOCAL]

    def frozen_digests(self) -> dict[int, bytes]:
        frozen = (index for index, segment in enumerate(self.layout) if segment.frozen)
        return {index: digest([to_host(self.widened(index, self[index]))]) for index in frozen}

    def still_as(self, earlier: dict[int, bytes]) -> set[int]:
        """The segments that have not changed since `frozen_digests` gave `earlier`."""
        return {index for index, _ in earlier.items() & self.frozen_digests().items()} if earlier else set()

    def for_the_file(self, untrained: Collection[int] = ()) -> dict[str, torch.Tensor]:
        """The module's state, less the `untrained` segments. Of the buffers, only local ones are ever left out."""
        kept = {index for index in self.buffers if self.layout[index].rule != Rule.LOCAL}
        left_out = {id(self.held(index)) for index in untrained if index not in kept}
        own = {id(self.held(index)): weights for index, weights in self.own.items()}
        return {
            plain_name(name): local(own.get(id(value), value))
            for name, value in self.module.state_dict(keep_vars=True).items()
            if isinstance(value, torch.Tensor) and value.layout == torch.strided and id(value) not in left_out
        }

    def segment_of(self, slot: Slot) -> Segment:
        tensor = real(slot.tensor)
        rule = self._rules.of(plain_name(slot.name), tensor.is_floating_point(), is_buffer=bool(slot.buffer))
        if slot.buffer:  # Infinities have no differences, so a statistic that starts with one is merged at the end.
            frozen = rule == Rule.STATISTIC and not bool(tensor.isfinite().all())
        else:
            frozen = not slot.tensor.requires_grad
        embedding = not slot.buffer and isinstance(slot.owner, nn.Embedding | nn.EmbeddingBag)
        dtype = str(tensor.dtype).removeprefix("torch.")
        return Segment(slot.name, tuple(tensor.shape), dtype, rule, frozen, embedding)


def is_sharded(value: object) -> bool:
    return hasattr(value, "_local_tensor")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Detached; and of a sharded tensor, this rank's shard."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(local(tensor)) if tensor.is_complex() else local(tensor)


def _class_names(module: nn.Module) -> list[str]:
    return [cls.__name__ for cls in type(module).__mro__]


def _slots_in(module: nn.Module) -> Iterator[Slot]:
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
                yield Slot(full_name, tensor, owner, buffer)
