"""How each kind of model learns a batch. A batch is scored before it is learnt."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from mpifgm.compression.segments import Rules
from mpifgm.errors import Refusal, RunError
from mpifgm.learning.config import ModelConfig, OptimizerConfig, Span
from mpifgm.learning.elm import ELM, SumReplica
from mpifgm.learning.networks import autocast, build_network, build_optimizer
from mpifgm.learning.score import Score
from mpifgm.learning.scoring import Loss, Scoring, evaluate, fit_input, loss_for, one_hot_score, score
from mpifgm.records.checkpoints import Saveable
from mpifgm.sync.replica import TensorReplica
from mpifgm.tensors.devices import is_accelerator, to_host
from mpifgm.tensors.module import Tensors


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


class OneAgainstRest(nn.Module):
    def __init__(self, inputs: int, classes: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(classes, inputs)), nn.Parameter(torch.zeros(classes))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x.flatten(1), self.weight, self.bias)


class Learner:
    def __init__(self, module: Any, config: ModelConfig, optimizer: OptimizerConfig, rules: Rules) -> None:
        self.module, self.config, self.loss, self._rules = module, config, loss_for(config), rules
        self.trained_loss = self.loss  # it may weigh the classes
        self.replica = self._replica()
        self.trained = module  # or a wrapper that averages its gradients over the site's ranks
        self.may_lag = False  # then an accelerator's scores come one batch late, and it is never waited for
        self.stateful: dict[str, Saveable] = {}  # whatever else a checkpoint must hold

    def train(self, x: torch.Tensor, y: torch.Tensor, number: int, span: Span, seed: Sequence[int]) -> Score:
        x = fit_input(self.module, x)
        result = self._learn(x, y.to(x.device, non_blocking=True), number, span, seed)
        if not math.isfinite(result.loss):
            raise RunError(f"its loss is {result.loss}. Lower the learning rate, or check the data.")
        return result

    def score_shared(self, batches: Iterable[tuple[torch.Tensor, torch.Tensor]], loss: Loss) -> Score:
        if not isinstance(self.replica, TensorReplica):  # it predicts with the shared weights anyway
            return evaluate(self.module, loss, batches)
        own = self.replica.copies.show_anchor()
        result = evaluate(self.module, loss, batches)
        self.replica.copies.put_back(own)
        return result

    def _replica(self) -> TensorReplica | SumReplica:
        return TensorReplica(Tensors(self.module, self._rules))

    def _learn(self, x: torch.Tensor, y: torch.Tensor, number: int, span: Span, seed: Sequence[int]) -> Score:
        raise NotImplementedError


class NetworkLearner(Learner):
    def __init__(self, module: nn.Module, config: ModelConfig, optimizer: OptimizerConfig, rules: Rules) -> None:
        super().__init__(module.train(), config, optimizer, rules)
        self.schedule = optimizer
        self.optimizer = self.stateful["optimizer"] = build_optimizer(optimizer, module)
        self.replica.tensors.optimizers = [self.optimizer]
        self._autocast = autocast(config, next(module.parameters()).device)
        self._scoring: Scoring | None = None

    def prepare(self, number: int, span: Span, seed: Sequence[int], x: torch.Tensor) -> None:
        # Dropout depends on the site and the batch alone: not on other simulated sites, nor on a resume.
        default_generator(x.device).manual_seed(int(np.random.SeedSequence([*seed, number]).generate_state(1)[0]))
        for group in self.optimizer.param_groups:
            group["lr"] = self.schedule.rate(number, span)

    def _learn(self, x: torch.Tensor, y: torch.Tensor, number: int, span: Span, seed: Sequence[int]) -> Score:
        self.prepare(number, span, seed, x)
        scores = []

        def closure() -> Any:
            self.optimizer.zero_grad()
            with self._autocast:
                output = self.trained(x)
                loss = self.trained_loss(output, y)
            loss.backward()
            if self.schedule.clip:
                nn.utils.clip_grad_norm_(self.module.parameters(), self.schedule.clip)
            scores.append(Scoring(output, y, loss))
            return loss

        self.optimizer.step(closure)  # a closure suits every optimiser, L-BFGS too
        if not (self.may_lag and is_accelerator(x.device)):
            return scores[0].result()
        earlier, self._scoring = self._scoring, scores[0]
        return earlier.result() if earlier else Score()


class PassiveAggressiveLearner(Learner):
    """PA-I, one example at a time. The bias is the weight of a constant feature."""

    @torch.no_grad()
    def _learn(self, x: torch.Tensor, y: torch.Tensor, number: int, span: Span, seed: Sequence[int]) -> Score:
        x = x.flatten(1)
        output = self.module(x)
        signs = (2 * functional.one_hot(y, output.shape[1]) - 1).cpu().numpy()
        # Each update's effect on the later examples' margins comes from the batch's Gram matrix.
        gram, margins = (x @ x.T + 1).cpu().numpy(), output.cpu().numpy()
        steps = np.zeros_like(margins)
        for i, sign in enumerate(signs):
            margin = margins[i] + gram[i] @ steps
            steps[i] = sign * np.clip((1 - sign * margin) / gram[i, i], 0, self.config.aggressiveness)
        moves = torch.from_numpy(steps).to(x.device)
        self.module.weight.addmm_(moves.T, x)
        self.module.bias += moves.sum(0)
        return score(output, y, self.loss(output, y))


class ElmLearner(Learner):
    """How an ELM learns a batch: by adding to its sums, or by the thesis's recursive least squares."""

    module: ELM

    def _replica(self) -> TensorReplica | SumReplica:
        return SumReplica(self.module) if self.config.sums_exactly else super()._replica()

    @torch.no_grad()
    def _learn(self, x: torch.Tensor, y: torch.Tensor, number: int, span: Span, seed: Sequence[int]) -> Score:
        elm = self.module
        hidden = elm.hidden(x).to(elm.beta.dtype)
        output = hidden @ elm.beta
        if isinstance(self.replica, SumReplica):
            self.replica.add(hidden, y)
        else:
            error = functional.one_hot(y, output.shape[1]) - output
            elm.K.addmm_(hidden.T, hidden)
            elm.beta.add_(torch.linalg.solve(elm.K, hidden.T @ error))
        return one_hot_score(to_host(output), to_host(y))


def build_module(config: ModelConfig, shape: Sequence[int], outputs: int, classifies: bool, seed: int) -> nn.Module:
    if config.is_network:
        return build_network(config, shape, outputs, seed)
    if not classifies:
        raise Refusal(f'model.name = "{config.name}" only classifies. Use "mlp" for regression.')
    return ELM(config, shape, outputs, seed) if config.name == "elm" else OneAgainstRest(math.prod(shape), outputs)


def build_learner(
    module: nn.Module, config: ModelConfig, optimizer: OptimizerConfig, rules: Rules | None = None
) -> Learner:
    kinds = {"elm": ElmLearner, "passive-aggressive": PassiveAggressiveLearner}
    return kinds.get(config.name, NetworkLearner)(module, config, optimizer, rules or Rules())
