"""DP-SGD at a site: Poisson sampling, clipping of each example's gradient, and noise. Opacus does the last two."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from opacus.validators import ModuleValidator

from mpifgm.data.base import Batch
from mpifgm.data.stream import Concepts
from mpifgm.data.transforms import augment
from mpifgm.errors import Refusal, RunError
from mpifgm.learning.config import Span
from mpifgm.learning.learners import NetworkLearner, default_generator
from mpifgm.learning.networks import GPT
from mpifgm.learning.score import Score
from mpifgm.learning.scoring import fit_input, score
from mpifgm.privacy.randomness import secret_generator
from mpifgm.privacy.sensitivity import check_sensitivity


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
