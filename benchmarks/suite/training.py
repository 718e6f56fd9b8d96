"""One task's training loop, which is the same at a site and under DDP's arithmetic."""

import functools
import math

import torch
from torch import nn
from torch.nn import functional

from suite.sources import Examples
from suite.tasks import Dealt, Task


@functools.lru_cache(maxsize=4)
def data_of(task: Task) -> Dealt:
    return task.data(task.sites)


class Muon(torch.optim.Optimizer):
    """Muon with AdamW's step size. torch's own works in bfloat16, which most CPUs are slow at."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for weights in self.param_groups[0]["params"]:
            velocity = self.state[weights].setdefault("momentum_buffer", torch.zeros_like(weights))
            velocity.lerp_(weights.grad, 0.05)
            x = weights.grad.lerp(velocity, 0.95)
            is_tall = x.shape[0] > x.shape[1]
            x = (x.T if is_tall else x) / x.norm().clamp(min=1e-7)
            for _ in range(5):
                gram = x @ x.T
                x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            weights.sub_(x.T if is_tall else x, alpha=self.param_groups[0]["lr"] * 0.2 * max(x.shape) ** 0.5)


class Trainer:
    """It trains on the batches of `sites`, together. With `pools`, BatchNorm sees them as one batch."""

    def __init__(self, task: Task, rate: float, seed: int, sites: list[int], pools: bool = False) -> None:
        torch.manual_seed(seed)
        self.task, self.model = task, task.model()
        self._steps, self._noise = 0, torch.Generator().manual_seed(1000 * seed + 500 + sites[0])
        self._pools = pools or not (
            has_batch_norm(self.model) or task.noise
        )  # Then the gradient is the same, and comes sooner.
        self.optimizers = _optimizers(task, self.model, rate)
        self._schedules = [torch.optim.lr_scheduler.LambdaLR(each, self._share_of_rate) for each in self.optimizers]
        self._streams = [(data_of(task)[0][site], torch.Generator().manual_seed(1000 * seed + site)) for site in sites]

    def step(self) -> None:
        batches = []
        for (x, y), random in self._streams:
            rows = torch.randint(len(y), (self.task.batch,), generator=random)
            is_early = self.task.changes and self._steps < self.task.steps / 2
            batches.append((x[rows], (y[rows] + 3) % 10 if is_early else y[rows]))
        self._steps += 1
        if self._pools:
            batches = [tuple(map(torch.cat, zip(*batches, strict=True)))]
        self.model.zero_grad()
        kept: list[torch.Tensor] = []
        for x, y in batches:
            if self.task.noise:
                self._add_private_gradient(x, y, 1 / len(batches))
            else:
                (_loss(self.model(x), y) / len(batches)).backward()
            kept = kept or [buffer.clone() for buffer in self.model.buffers() if len(batches) > 1]
        for buffer, values in zip(self.model.buffers(), kept, strict=False):  # DDP keeps those of rank 0.
            buffer.copy_(values)
        if self.task.clip:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.task.clip, foreach=True)
        for optimizer, schedule in zip(self.optimizers, self._schedules, strict=True):
            optimizer.step()
            schedule.step()

    def _add_private_gradient(self, x: torch.Tensor, y: torch.Tensor, share: float) -> None:
        """Each example's gradient is clipped to a length of one, and noise is added to their sum."""

        def loss(weights: dict[str, torch.Tensor], x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
            return _loss(torch.func.functional_call(self.model, weights, x[None]), y[None])

        weights = {name: parameter.detach() for name, parameter in self.model.named_parameters()}
        gradients = torch.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, y).values()
        clips = 1 / sum(each.flatten(1).square().sum(1) for each in gradients).sqrt().clamp(min=1)
        for parameter, each in zip(self.model.parameters(), gradients, strict=True):
            noise = self.task.noise * torch.randn(parameter.shape, generator=self._noise)
            mean = (torch.tensordot(clips, each, 1) + noise) * share / len(y)
            parameter.grad = mean if parameter.grad is None else parameter.grad + mean

    def _share_of_rate(self, step: int) -> float:
        steps = self.task.steps
        warm_up = min(1, (step + 1) / (0.05 * steps))
        return {
            "trapezoid": min(warm_up, (steps - step) / (0.4 * steps)),
            "cosine": warm_up * (1 + math.cos(math.pi * step / steps)) / 2,
            "linear": 1 - step / steps,
            "constant": 1.0,
        }[self.task.schedule]


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) for module in model.modules())


def as_ddp(task: Task, rate: float, seed: int, pools: bool = False) -> nn.Module:
    """One process averages the sites' gradients, as DDP does. `suite.real_ddp` checks that."""
    trainer = Trainer(task, rate, seed, list(range(task.sites)), pools)
    for _ in range(task.steps):
        trainer.step()
    return trainer.model


def alone(task: Task, rate: float, seed: int) -> nn.Module:
    """The first site takes as many steps by itself, on its own data."""
    trainer = Trainer(task, rate, seed, [0])
    for _ in range(task.steps):
        trainer.step()
    return trainer.model


@torch.no_grad()
def score(task: Task, model: nn.Module, held_out: Examples | None = None) -> float:
    x, y = held_out or data_of(task)[1]
    output = torch.cat([model.eval()(part) for part in x.split(100 if task.is_real else 500)])
    return float((output.argmax(1) == y).float().mean() if task.measure == "accuracy" else _loss(output, y))


def gap(task: Task, ours: float, ddp: float) -> float:
    """How far we are behind: in points of accuracy, or in per cent of the loss."""
    return 100 * (ddp - ours) if task.measure == "accuracy" else 100 * (ours / ddp - 1)


def _loss(output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if y.is_floating_point():
        return functional.mse_loss(output.view_as(y), y)
    return functional.cross_entropy(output.flatten(0, -2), y.flatten())


def _optimizers(task: Task, model: nn.Module, rate: float) -> list[torch.optim.Optimizer]:
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if task.optimizer == "sgd":
        return [torch.optim.SGD(trained.values(), rate, momentum=0.9, fused=True)]
    if task.optimizer == "nesterov":
        return [torch.optim.SGD(trained.values(), rate, momentum=0.9, weight_decay=5e-4, nesterov=True, fused=True)]
    if task.optimizer == "rmsprop":
        return [torch.optim.RMSprop(trained.values(), rate, foreach=True)]
    if task.optimizer == "adam":
        return [torch.optim.Adam(trained.values(), rate, fused=True)]
    optimizers: list[torch.optim.Optimizer] = []
    if task.optimizer == "muon":
        hidden = [trained.pop(name) for name in list(trained) if name.startswith("blocks") and trained[name].ndim == 2]
        optimizers.append(Muon(hidden, {"lr": rate}))
    return [*optimizers, torch.optim.AdamW(trained.values(), rate, (0.9, 0.99), fused=True)]
