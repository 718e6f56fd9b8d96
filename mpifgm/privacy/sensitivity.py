"""Checking what DP-SGD's proof assumes: one example moves a step by its own clipped gradient, and by nothing else.

That fails if the model or the loss mixes the examples of a batch, or if a forward pass writes to the model. The checks
use made-up rows, so a refusal says nothing of the site's data.
"""

import warnings
from typing import Any

import torch
from opacus import GradSampleModule
from torch import nn

from mpifgm.data.base import Batch
from mpifgm.errors import Refusal
from mpifgm.learning.scoring import Loss

_TABLES = nn.Embedding, nn.EmbeddingBag
_ROWS = 4
_MOST_LABELS = 64
_ROUNDING = 0.01  # A GPU may compute with 10 bits of precision.


def check_sensitivity(module: GradSampleModule, loss: Loss, like: Batch) -> None:
    """Of `like`, only the shapes, types and device are used."""
    device = like[0].device
    with torch.random.fork_rng([device] if device.type == "cuda" else []), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        before = [tensor.clone() for tensor in _state(module)]
        x = _made_up_inputs(module, like[0])
        with torch.no_grad():
            output = module(x[:_ROWS])
        _check_loss(loss, output, like[1])
        _check_model(module, loss, x, _made_up_labels(output, like[1], len(x)))
    if not all(map(torch.equal, before, _state(module))):
        raise Refusal("The model writes to its own tensors in a forward pass, which no noise hides. Remove that.")


def _state(module: nn.Module) -> list[torch.Tensor]:
    return [tensor.detach() for tensor in (*module.parameters(), *module.buffers())]


def _made_up_inputs(module: nn.Module, like: torch.Tensor) -> torch.Tensor:
    shape = _ROWS + 1, *like.shape[1:]
    if like.is_floating_point():
        return torch.rand(shape).to(like)
    ids = min((part.num_embeddings for part in module.modules() if isinstance(part, _TABLES)), default=2)
    return torch.randint(ids, shape).to(like)


def _made_up_labels(output: torch.Tensor, like: torch.Tensor, rows: int) -> torch.Tensor:
    shape = torch.Size((rows, *like.shape[1:]))
    if like.is_floating_point():
        return torch.rand(shape).to(like)
    return (torch.arange(shape.numel()).view(shape) % max(2, output[0].numel() // like[0].numel())).to(like)


def _check_loss(loss: Loss, output: torch.Tensor, like: torch.Tensor) -> None:
    """Each example must have the same gradient in a mixed batch as in one of its own."""
    rows = _MOST_LABELS if like.ndim == 1 else _ROWS
    outputs = output[torch.arange(rows) % len(output)]
    labels = _made_up_labels(output, like, rows)

    def gradients(chosen: list[int]) -> torch.Tensor:
        leaf = outputs[chosen].requires_grad_()
        return torch.autograd.grad(loss(leaf, labels[chosen]), leaf)[0] * len(chosen)

    apart = torch.stack([gradients([row, row])[0] for row in range(rows)])
    if _differ([gradients(list(range(rows)))], [apart]):
        raise Refusal(
            "model.loss lets one example change the others' gradients, so no epsilon would be true. Return the plain "
            'mean of each example\'s own loss, as with reduction="none" and then .mean().'
        )


def _check_model(module: GradSampleModule, loss: Loss, x: torch.Tensor, y: torch.Tensor) -> None:
    def gradients(rows: list[int], seed: int = 0) -> list[torch.Tensor]:
        """Those of all but the first made-up row and its substitute."""
        torch.manual_seed(seed)
        loss(module(x[rows]), y[rows]).backward()
        found: list[Any] = [getattr(p, "grad_sample", None) for p in module.parameters() if p.requires_grad]
        module.zero_grad(set_to_none=True)
        if not all(isinstance(each, torch.Tensor) and len(each) == len(rows) for each in found):
            raise Refusal(
                "Opacus finds no gradient for each example of some parameter. Use every parameter through its "
                "module's forward, with the examples along the first dimension, or freeze it."
            )
        return [each[1 - _ROWS :] for each in found]

    rest = list(range(1, _ROWS))
    usual = gradients([0, *rest])
    # Dropout goes by a row's place, so where there is any, the rows must keep their places.
    is_random = _differ(usual, gradients([0, *rest], seed=1))
    if _differ(usual, gradients([_ROWS, *rest])) or (not is_random and _differ(usual, gradients(rest))):
        raise Refusal(
            "The model mixes the examples of a batch, as BatchNorm does, so no epsilon would be true. Make each output "
            "depend on its own example alone, as GroupNorm and LayerNorm do."
        )


def _differ(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> bool:
    gap = sum(float((one - other).square().sum()) for one, other in zip(ours, theirs, strict=True))
    return not gap <= _ROUNDING**2 * sum(float(one.square().sum()) for one in ours)
