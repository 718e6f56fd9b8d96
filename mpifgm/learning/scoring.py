"""Loss and accuracy of a model's outputs."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from mpifgm.data.base import Batch, Schema, class_indices
from mpifgm.data.config import DataConfig
from mpifgm.errors import Refusal
from mpifgm.learning.config import ModelConfig
from mpifgm.learning.score import Score
from mpifgm.learning.tally import Tally
from mpifgm.settings import load_function
from mpifgm.tensors.devices import OnTheirWay

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def standard_loss(output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if y.is_floating_point():
        return functional.mse_loss(output.float().reshape(y.shape), y)
    if y.ndim > 1 and _class_side(output, y) == -1:
        output, y = output.flatten(0, -2), y.flatten()
    return functional.cross_entropy(output.float(), y)


def one_hot_loss(output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Squared error against one-hot labels. A class that the model lacks so far counts as an output of 0."""
    hit = output.gather(1, y.clamp(max=output.shape[1] - 1)[:, None])[:, 0] * (y < output.shape[1])
    return (output.square().sum(1) - 2 * hit + 1).mean()


def hinge_loss(output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (1 - (2 * functional.one_hot(y, output.shape[1]) - 1) * output).relu().sum(1).mean()


def loss_for(config: ModelConfig) -> Loss:
    if config.loss:
        return load_function(config.loss, "model.loss")
    return {"elm": one_hot_loss, "passive-aggressive": hinge_loss}.get(config.name, standard_loss)


def weighted_loss(config: DataConfig, schema: Schema, device: torch.device) -> Loss | None:
    """The training loss under `data.class_weights`. An average example weighs 1, where the counts are known."""
    if config.class_weights == "none":
        return None
    counts = np.array(schema.class_counts or [1] * len(schema.classes), np.float64)
    if not schema.classes or (config.class_weights == "balanced" and not schema.class_counts):
        raise Refusal('data.class_weights needs classes, and "balanced" a table or images. Give each class a weight.')
    weights = 1 / counts
    if isinstance(config.class_weights, dict):
        weights[:] = 1
        weights[class_indices(config.class_weights, schema, "data.class_weights")] = [*config.class_weights.values()]
    scaled = torch.tensor(weights * counts.sum() / (weights @ counts), dtype=torch.float32, device=device)
    return lambda output, y: functional.cross_entropy(output.float(), y, scaled, reduction="none").mean()


class Scoring:
    """A batch's score, on its way from the device."""

    def __init__(self, output: torch.Tensor, y: torch.Tensor, loss: torch.Tensor) -> None:
        classifies = not y.is_floating_point() and isinstance(output, torch.Tensor) and output.ndim == y.ndim + 1
        hits = [(output.argmax(_class_side(output, y)) == y).sum()] if classifies else []
        self._examples, self._classified = len(y), y.numel() * classifies
        self._sums = OnTheirWay([loss if loss.element_size() >= 4 else loss.float(), *hits])

    def result(self) -> Score:
        loss, *hits = (array.item() for array in self._sums.arrays())
        return Score(self._examples, loss * self._examples, self._classified, sum(hits))


def score(output: torch.Tensor, y: torch.Tensor, loss: torch.Tensor) -> Score:
    return Scoring(output, y, loss).result()


def _class_side(output: torch.Tensor, y: torch.Tensor) -> int:
    """Second, as torch has it; or last, as language models do."""
    return 1 if output.shape[2:] == y.shape[1:] else -1


def one_hot_score(output: np.ndarray, y: np.ndarray) -> Score:
    """`score` with `one_hot_loss`, in the few calls that an ELM's quick batches can afford."""
    loss = float(np.vdot(output, output)) - 2 * sum(output[np.arange(len(y)), y].tolist()) + len(y)
    return Score(len(y), loss, len(y), int(np.count_nonzero(output.argmax(1) == y)))


def fit_input(module: nn.Module, x: torch.Tensor) -> torch.Tensor:
    """Inputs go to the model's device, and floats to its precision."""
    like = next(module.parameters())
    return x.to(like.device, like.dtype if x.is_floating_point() and like.is_floating_point() else None, True)


@torch.no_grad()
def evaluate(module: nn.Module, loss: Loss, batches: Iterable[Batch], *tallies: Tally | None) -> Score:
    training = module.training
    module.eval()
    total = Score()
    for x, y in batches:
        x = fit_input(module, x)
        output, y = module(x), y.to(x.device)
        total = total.plus(score(output, y, loss(output, y)))
        for tally in filter(None, tallies):
            tally.add(output, y)
    module.train(training)
    return total
