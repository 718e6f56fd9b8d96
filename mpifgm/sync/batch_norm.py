"""Letting BatchNorm see all the sites, while they keep close.

A site that normalises by its own batch erases what sets its data apart, and the shared model then fits no site. So a
layer normalises by the statistics of a pooled batch: this site's share is its batch, and the other sites' is the shared
running statistics less this site's part of them. Those are exchanged in every round already.

The backward pass has two means over the batch too: of the gradient, and of its product with the normalised input.
Without the other sites' share of those, a layer hardly learns to ignore what differs between sites, such as a camera's
brightness. So the sites exchange these *gradient means* as well. Their unit is the root mean square of the layer's
gradient, because each site may scale its loss in its own way.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from mpifgm.compression.dense import DenseCodec, Quantised
from mpifgm.compression.update import Update
from mpifgm.sync.base import Contribution
from mpifgm.tensors.devices import OnTheirWay, to_device
from mpifgm.tensors.module import Tensors

_LEAST_MOMENTUM = 0.1  # It is torch's default. Slower statistics would lag too far behind the weights.
_DAMPING = 0.5  # The others' gradient means come late, so more of them makes a model swing at a high learning rate.
_CODEC = DenseCodec(8)


class _Normalisation(torch.autograd.Function):
    """The gradient of `tally` is the two gradient means of each channel, and a row that counts them."""

    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, bias: Tensor, tally: Tensor, *pooled: Tensor) -> Tensor:
        mean, inverse, others, share = pooled
        context.save_for_backward(input, weight, mean, inverse, others, share)
        scale, shape = inverse * weight, (-1, *[1] * (input.ndim - 2))
        return torch.addcmul((bias - mean * scale).view(shape), input.float(), scale.view(shape)).to(input.dtype)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, inverse, others, share = context.saved_tensors
        outer, shape, batch = gradients[0].float(), (-1, *[1] * (input.ndim - 2)), (0, *range(2, input.ndim))
        centred, inner = input.float() - mean.view(shape), outer * weight.view(shape)
        if torch.is_grad_enabled():  # A second derivative must see how this site's batch moves the statistics.
            moments = torch.stack([centred.mean(batch), centred.square().mean(batch)])
            shift, spread = share * (moments - moments.detach())
            centred, inverse = centred - shift.view(shape), (inverse**-2 + spread - shift.square()).rsqrt()
        normalised = centred * inverse.view(shape)
        sums = torch.stack([outer.sum(batch), (outer * normalised).sum(batch)])
        own, unit = sums * weight * len(weight) / input.numel(), inner.detach().square().mean().sqrt()
        pooled = own * share + others * unit
        of_input = (inner - pooled[0].view(shape) - normalised * pooled[1].view(shape)) * inverse.view(shape)
        # A gradient scaler makes some passes overflow on purpose.
        tally = torch.cat([(own.detach() / unit).nan_to_num(0, 0, 0), torch.ones_like(mean)[None]])
        return of_input.to(input.dtype), sums[1], sums[0], tally, None, None, None, None


class _Layer:
    """It takes the place of the module's `forward`. torch.compile notices that, and would not notice a hook.

    Each statistic has a row of means, and one of mean squares about the shared mean. All tensors are only ever changed
    in place, as a CUDA graph needs.
    """

    def __init__(self, module: Any) -> None:
        self._module = module
        self.own, self.shared, self.others, self.running = (self._read() for _ in range(4))
        self.others_gradients = torch.zeros_like(self.own)
        self._tally = self.own.new_zeros(3, module.num_features).requires_grad_()
        self._tally.grad = torch.zeros_like(self._tally)
        self._share = torch.ones((), device=self.own.device)
        module.forward = self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model normalises as torch does, and needs no mpifgm."""
        return functools.partial, (_BatchNorm.forward, self._module)

    def __call__(self, input: Tensor) -> Tensor:
        module = self._module
        if not (module.training and input.numel()):
            return _BatchNorm.forward(module, input)
        with torch.no_grad():
            variance, mean = torch.var_mean(input.float(), (0, *range(2, input.ndim)), correction=0)
            batch = torch.stack([mean, variance + (mean - self.shared[0]).square()])
            mean, square = self.others + batch * self._share
            # The pooled variance is never less than this site's share of it.
            variance = torch.maximum(square - (mean - self.shared[0]).square(), variance * self._share)
            momentum = max(_LEAST_MOMENTUM, module.momentum or 0.0)
            self.own.lerp_(batch, momentum)
            self.running.lerp_(batch, momentum)
            module.running_mean.copy_(self.running[0])
            module.running_var.copy_(self.running[1])
            module.num_batches_tracked.add_(1)
        weight = torch.ones_like(mean) if module.weight is None else module.weight
        bias = torch.zeros_like(mean) if module.bias is None else module.bias
        tally = self._tally if input.requires_grad else self._tally.detach()  # Frozen layers need no backward pass.
        pooled = mean, (variance + module.eps).rsqrt(), self.others_gradients.clone(), self._share.clone()
        return _Normalisation.apply(input, weight, bias, tally, *pooled)

    def follow(self, sites: int) -> None:
        self.running.copy_(self.shared.copy_(self._read()))
        self.others.copy_(self.shared - self.own / sites)
        self._share.fill_(1 / sites)

    def take_gradient_means(self) -> Tensor:
        sums = self._sums()
        means = (sums[:2] / sums[2].clamp(min=1)).flatten()
        sums.zero_()
        return means

    def state(self) -> list[Tensor]:
        return [self.own, self.shared, self.others, self.running, self.others_gradients, self._sums()]

    def remove(self) -> None:
        del self._module.forward

    def _sums(self) -> Tensor:
        """Autograd adds each pass's gradient means up here."""
        return cast(Tensor, self._tally.grad)

    def _read(self) -> Tensor:
        return torch.stack([self._module.running_mean, self._module.running_var]).float()


class SharedBatchNorm:
    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._layers: list[_Layer] = []
        self._sites = 0
        self._heard: np.ndarray | None = None

    def encode(self) -> Callable[[], Update]:
        """Takes the gradient means since the last call. It never waits for the device; its result does."""
        if not self._layers:
            return Update
        means = [layer.take_gradient_means().to(self._layers[0].own.device) for layer in self._layers]
        arriving = OnTheirWay([torch.cat(means)])
        return lambda: Update(gradient_means=_CODEC.encode(arriving.arrays()[0]).payload)

    def hear(self, step: Update, sent: Update) -> None:
        """The other sites' share is kept for the next `follow`."""
        shared, own = step.gradient_means, sent.gradient_means
        if shared and own and self._sites and shared.shape == own.shape:
            self._heard = _DAMPING * (shared.values() - own.values() / self._sites)

    def follow(self, sites: int, shared: Collection[int]) -> None:
        """The running statistics have just become the shared ones. Under two sites, each layer goes its own way."""
        self._sites, heard, self._heard = sites, self._heard, None
        if sites < 2:
            for layer in self._layers:
                layer.remove()
            self._layers = []
        elif not self._layers:
            held = {id(self._tensors.held(index)) for index in shared}
            self._layers = [_Layer(each) for each in self._tensors.module.modules() if _can_share(each, held)]
        for layer in self._layers:
            layer.follow(sites)
        if heard is not None and self._layers:
            rows = [layer.others_gradients.view(-1) for layer in self._layers]
            torch._foreach_copy_(rows, to_device(heard, rows[0].device).split(list(map(len, rows))))

    def state_dict(self) -> dict[str, Any]:
        return {"batch_norm": (self._sites, [layer.state() for layer in self._layers])}

    def load_state_dict(self, state: dict[str, Any], shared: Collection[int]) -> None:
        sites, stored = state["batch_norm"]
        self.follow(sites, shared)
        for layer, tensors in zip(self._layers, stored, strict=False):
            torch._foreach_copy_(layer.state(), tensors)


def mean_of_gradient_means(heard: Sequence[Contribution]) -> Quantised | None:
    told = [(each.update.gradient_means, each.weight) for each in heard if each.update.gradient_means]
    if len({means.shape for means, _ in told}) != 1:
        return None
    largest = math.sqrt(told[0][0].shape[0])  # One channel with all of a layer's gradient has about this much.
    mean = np.average([means.values().clip(-largest, largest) for means, _ in told], 0, [weight for _, weight in told])
    return _CODEC.encode(mean.astype(np.float32)).payload


def _can_share(module: nn.Module, shared: set[int]) -> Any:
    """A subclass with a forward of its own may do more than normalise, which would be lost."""
    is_plain = isinstance(module, _BatchNorm) and type(module).forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward)
    return is_plain and id(module.running_mean) in shared and id(module.running_var) in shared
