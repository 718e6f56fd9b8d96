"""A module's parameters and buffers, seen as segments."""

from collections.abc import Iterator
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import nn

from mpifgm.compression.segments import Segment, State
from mpifgm.errors import Refusal
from mpifgm.learning.devices import to_device, to_host


class Inputs(Enum):
    """Along which side of a hidden layer's weights its inputs lie."""

    NONE, COLUMNS, ROWS = range(3)


class Tensors:
    """Tied tensors count once. Each is looked up afresh, as a module may assign a buffer anew."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._places: list[tuple[str, nn.Module, str]] = []
        seen = set()
        for prefix, owner in module.named_modules():
            for name, tensor in (*owner._parameters.items(), *owner._buffers.items()):
                if tensor is None or id(tensor) in seen or name in owner._non_persistent_buffers_set:
                    continue
                full_name = f"{prefix}.{name}".lstrip(".")
                if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                    raise Refusal(f"{full_name} has no values yet. Run one batch through the model first.")
                seen.add(id(tensor))
                self._places.append((full_name, owner, name))
        self.layout = self.describe()

    def describe(self) -> list[Segment]:
        return [self._segment(index) for index in range(len(self._places))]

    def __getitem__(self, index: int) -> torch.Tensor:
        tensor = self.held(index).detach()
        return torch.view_as_real(tensor) if tensor.is_complex() else tensor

    def held(self, index: int) -> torch.Tensor:
        _, owner, name = self._places[index]
        return getattr(owner, name)

    def inputs(self, index: int) -> Inputs:
        """The last matrix is taken for the model's head, whose rows are classes or tokens."""
        segment, owner = self.layout[index], self._places[index][1]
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
        else:  # a model that has grown since it was built
            self.held(index).data = values.to(self[index].device, self[index].dtype, copy=True)
            self.layout[index] = self._segment(index)

    def _segment(self, index: int) -> Segment:
        tensor, held = self[index], self.held(index)
        parameter = isinstance(held, nn.Parameter)
        rules: dict[str, Any] = {"monitored": False, "compressible": False}
        if not tensor.is_floating_point():
            rules |= {"merge": "max", "frozen": parameter}
        elif parameter:
            rules = {"frozen": not held.requires_grad, "compressible": not hasattr(self.module, "lossless")}
            rules["embedding"] = isinstance(self._places[index][1], nn.Embedding | nn.EmbeddingBag)
        else:
            rules["frozen"] = not bool(tensor.isfinite().all())  # a mask of infinities has no differences
        return Segment(self._places[index][0], tuple(tensor.shape), str(tensor.dtype)[6:], **rules)
