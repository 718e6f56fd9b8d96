"""A digest of what a script's model is given in its first batch, by which sites with the same data are noticed."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from mpifgm.api.hooks import entries
from mpifgm.tensors.hooks import Uncopied

_BYTES = 3  # These are too few to tell a batch by, and enough to tell two apart.


class FirstBatch:
    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._hash, self._has_any = hashlib.sha256(), False
        # Under Opacus, nothing but the noisy gradients may depend on the data.
        self._is_over = any(hasattr(optimizer, "noise_multiplier") for optimizer in optimizers)
        hook = Uncopied(self._before_forward)
        self._hooks = [module.register_forward_pre_hook(hook, with_kwargs=True) for module in entries(model)]

    def add(self, inputs: Any) -> None:
        for tensor in () if self._is_over else tree_leaves(inputs):
            if type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested:
                self._hash.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
                self._has_any = True

    def end(self) -> bytes | None:
        """Only the first call gives it."""
        is_due, self._is_over = self._has_any and not self._is_over, True
        while self._hooks:
            self._hooks.pop().remove()
        return self._hash.digest()[:_BYTES] if is_due else None

    def _before_forward(self, module: nn.Module, *inputs: Any) -> None:
        is_traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
        if not is_traced and torch.is_grad_enabled() and module.training:
            self.add(inputs)
