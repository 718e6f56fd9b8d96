"""DP-SGD at a site: Poisson sampling, clipping of each example's gradient, and noise. Opacus does the last two.

Its proof assumes that one example moves a step by its own clipped gradient, and by nothing else. That fails if the
model or the loss mixes the examples of a batch, or if a forward pass writes to the model. The checks of that use
made-up rows, so a refusal says nothing of the site's data.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from opacus.validators import ModuleValidator
from torch import nn

from mpifgm.data.base import Batch
from mpifgm.data.stream import Concepts, augment
from mpifgm.errors import Refusal, RunError
from mpifgm.learning.config import Span
from mpifgm.learning.learners import NetworkLearner, default_generator
from mpifgm.learning.networks import GPT
from mpifgm.learning.score import Score
from mpifgm.learning.scoring import Loss, fit_input, score
from mpifgm.privacy.randomness import secret_generator

_TABLES = nn.Embedding, nn.EmbeddingBag
_ROWS = 4
_MOST_LABELS = 64
_ROUNDING = 0.01  # A GPU may compute with 10 bits of precision.


def check_model(learner: NetworkLearner) -> None:
    if faults := ModuleValidator.validate(learner.module, strict=False):
        cause = str(faults[0]).partition(".")[0]
        raise Refusal(
            f"Opacus cannot train this model privately: {cause}. Use GroupNorm or LayerNorm in place of BatchNorm, or "
            "return opacus.validators.ModuleValidator.fix(model) from your function."
        )
    if any(getattr(part, "max_norm", None) for part in learner.module.modules()):
        raise Refusal("An embedding with max_norm rescales the rows that it looks up, with no noise. Remove max_norm.")
    tensors = learner.replica.tensors
    if tensors.buffers:
        raise Refusal(
            f"The buffer {tensors.layout[tensors.buffers[0]].name} could carry examples out without noise. If it is a "
            "constant, register it with persistent=False."
        )


def poisson_sample(count: int, rate: float, random: np.random.Generator) -> list[int]:
    """Each row is in it with that chance. Drawing how many, and then which, takes no time for the other rows."""
    return sorted(random.choice(count, random.binomial(count, rate), replace=False).tolist())


class PrivateTraining:
    """It draws the learner's batches too, because the guarantee depends on how they are drawn."""

    def __init__(self, learner: NetworkLearner, examples: Concepts) -> None:
        self._learner, self._examples = learner, examples
        self._count = len(examples.source)
        self.sample_rate = min(1.0, examples.config.batch_size / self._count)
        self._random = np.random.default_rng()  # Its seed is secret.
        # Opacus's quicker rule for a LayerNorm needs it to have a bias.
        is_bare = any(isinstance(part, torch.nn.LayerNorm) and part.bias is None for part in learner.module.modules())
        self._module = GradSampleModule(learner.module, force_functorch=is_bare)
        if isinstance(learner.module, GPT):
            learner.module.looks_places_up = True
        self._optimizer: Any = None
        x, y = examples.source.take(np.array([0]))
        x = fit_input(learner.module, x)
        check_sensitivity(self._module, learner.trained_loss, (x, y.to(x.device)))

    def set_noise(self, noise_multiplier: float, clip: float) -> None:
        self._optimizer = DPOptimizer(
            self._learner.optimizer,
            noise_multiplier=noise_multiplier,
            max_grad_norm=clip,
            expected_batch_size=round(self.sample_rate * self._count),
            generator=secret_generator(next(self._module.parameters()).device),
            secure_mode=True,
        )

    def train(self, number: int, span: Span, seed: Sequence[int]) -> Score:
        learner, rows = self._learner, poisson_sample(self._count, self.sample_rate, self._random)
        x, y = self._batch(rows or [0])
        x = fit_input(learner.module, x)
        y = y.to(x.device)
        learner.prepare(number, span, seed, x)
        # Dropout goes by a row's place in the batch, so with a known seed one row would change the others' masks.
        default_generator(x.device).set_state(secret_generator(x.device).get_state())
        self._optimizer.zero_grad()
        loss = learner.trained_loss(output := self._module(x), y)
        try:
            with warnings.catch_warnings(action="ignore"):  # torch remarks on the hooks that Opacus uses.
                (loss if rows else 0 * loss).backward()  # An empty batch gives a step of noise alone.
            self._optimizer.step()
        except ValueError as error:
            raise RunError(
                "Opacus found no gradient for each example of some parameter. Use every parameter through its module's "
                "forward, or freeze it."
            ) from error
        return score(output, y, loss) if rows else Score()

    def _batch(self, rows: list[int]) -> Batch:
        x, y = self._examples.source.take(np.array(rows))
        return augment(x, np.random.default_rng()) if self._examples.config.augment else x, y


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
