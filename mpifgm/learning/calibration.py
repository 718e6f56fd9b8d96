"""Fitting the shared model's probabilities to one site, whose classes may be far more or less common than elsewhere."""

from collections.abc import Iterable

import torch
from pydantic import BaseModel
from torch import nn

from mpifgm.data.base import Batch
from mpifgm.learning.scoring import Loss, fit_input

# The prior that the model is right as it stands weighs as much as a few rows do.
_OFFSET_PRIOR, _SCALE_PRIOR = 0.5, 10.0


class Calibration(BaseModel):
    """The logits are multiplied by `scale`, and each class's is then moved by its offset."""

    scale: float
    offsets: list[float]

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        return self.scale * logits + logits.new_tensor(self.offsets)


class Calibrated(nn.Module):
    def __init__(self, module: nn.Module, calibration: Calibration) -> None:
        super().__init__()
        self.module, self._calibration = module, calibration

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._calibration(self.module(x))


def fitted(module: nn.Module, loss: Loss, batches: Iterable[Batch]) -> Calibration:
    logits, y = _outputs(module, batches)
    log_scale, offsets = (logits.new_zeros(shape, requires_grad=True) for shape in ((), logits.shape[1:]))
    optimizer = torch.optim.LBFGS([log_scale, offsets], max_iter=50, line_search_fn="strong_wolfe")

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        prior = _OFFSET_PRIOR * offsets.square().sum() + _SCALE_PRIOR * log_scale.square()
        (total := loss(log_scale.exp() * logits + offsets, y) + prior / len(y)).backward()
        return total

    optimizer.step(closure)
    # The model has seen these rows, so they may make it less sure of itself, but never more.
    return Calibration(scale=min(1.0, log_scale.exp().item()), offsets=offsets.tolist())


@torch.no_grad()
def _outputs(module: nn.Module, batches: Iterable[Batch]) -> Batch:
    training, logits, labels = module.training, [], list[torch.Tensor]()
    module.eval()
    for x, y in batches:
        logits.append(module(x := fit_input(module, x)).float())
        labels.append(y.to(x.device))
    module.train(training)
    return torch.cat(logits), torch.cat(labels)
