"""Letting BatchNorm see all the sites, while they keep close.

A site that normalises by its own batch erases what sets its data apart, and the shared model then fits no site. So a
layer normalises by the statistics of a pooled batch: this site's share is its batch, and the other sites' is the shared
running statistics less this site's part of them. Those are exchanged in every round already, so nothing more is sent.
"""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from mpifgm.tensors.module import Tensors

_LEAST_MOMENTUM = 0.1  # It is torch's default. Slower statistics would lag too far behind the weights.


class _Layer:
    """It takes the place of the module's `forward`. torch.compile notices that, and would not notice a hook.

    Each tensor has a row of means, and one of mean squares about the shared mean. They are only ever changed in place,
    as a CUDA graph needs.
    """

    def __init__(self, module: Any) -> None:
        self._module = module
        self.own, self.shared, self.others, self.running = (self._read() for _ in range(4))
        self._share = torch.ones((), device=self.own.device)
        module.forward = self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model normalises as torch does, and needs no mpifgm."""
        return functools.partial, (_BatchNorm.forward, self._module)

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        module = self._module
        if not (module.training and input.numel()):
            return _BatchNorm.forward(module, input)
        # Only the input is kept for the backward pass, as under torch's own layer, and not its copy in float32.
        output, batch = checkpoint(self._normalised, input, use_reentrant=False, preserve_rng_state=False)
        with torch.no_grad():
            momentum = max(_LEAST_MOMENTUM, module.momentum or 0.0)
            self.own.lerp_(batch, momentum)
            self.running.lerp_(batch, momentum)
            module.running_mean.copy_(self.running[0])
            module.running_var.copy_(self.running[1])
            module.num_batches_tracked.add_(1)
        return output

    def follow(self, sites: int) -> None:
        self.running.copy_(self.shared.copy_(self._read()))
        self.others.copy_(self.shared - self.own / sites)
        self._share.fill_(1 / sites)

    def remove(self) -> None:
        del self._module.forward

    def _read(self) -> torch.Tensor:
        return torch.stack([self._module.running_mean, self._module.running_var]).float()

    def _normalised(self, input: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        module, x, shape = self._module, input.float(), (-1, *[1] * (input.ndim - 2))
        variance, mean = torch.var_mean(x, (0, *range(2, x.ndim)), correction=0)
        batch = torch.stack([mean, variance + (mean - self.shared[0]).square()])
        mean, square = self.others + batch * self._share
        # The pooled variance is never less than this site's share of it.
        variance = torch.maximum(square - (mean - self.shared[0]).square(), variance * self._share)
        scale = (variance + module.eps).rsqrt() * (1 if module.weight is None else module.weight)
        shift = (0 if module.bias is None else module.bias) - mean * scale
        return torch.addcmul(shift.view(shape), x, scale.view(shape)).to(input.dtype), batch.detach()


class SharedBatchNorm:
    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._layers: list[_Layer] = []
        self._sites = 0

    def follow(self, sites: int, shared: Collection[int]) -> None:
        """The running statistics have just become the shared ones. Under two sites, each layer goes its own way."""
        self._sites = sites
        if sites < 2:
            for layer in self._layers:
                layer.remove()
            self._layers = []
        elif not self._layers:
            held = {id(self._tensors.held(index)) for index in shared}
            self._layers = [_Layer(each) for each in self._tensors.module.modules() if _can_share(each, held)]
        for layer in self._layers:
            layer.follow(sites)

    def state_dict(self) -> dict[str, Any]:
        rows = [torch.stack([layer.own, layer.shared, layer.others, layer.running]) for layer in self._layers]
        return {"batch_norm": (self._sites, rows)}

    def load_state_dict(self, state: dict[str, Any], shared: Collection[int]) -> None:
        sites, rows = state["batch_norm"]
        self.follow(sites, shared)
        for layer, own in zip(self._layers, rows, strict=False):
            layer.own, layer.shared, layer.others, layer.running = own.to(layer.own.device)


def _can_share(module: nn.Module, shared: set[int]) -> Any:
    """A subclass with a forward of its own may do more than normalise, which would be lost."""
    is_plain = isinstance(module, _BatchNorm) and type(module).forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward)
    return is_plain and id(module.running_mean) in shared and id(module.running_var) in shared
