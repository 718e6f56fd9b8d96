"""Run by test_differential.py on one site. Each idiom trains twice: plainly, and as a site that compresses nothing."""

import contextlib
import copy
import sys
from pathlib import Path

import torch
import toys
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import prune
from torch.optim import swa_utils

import mpifgm

X, Y = toys.blobs(0)[:]


class Plainly(contextlib.nullcontext):
    def __init__(self, *_, **__):
        super().__init__(self)

    shared = contextlib.nullcontext


def batches():
    return ((number, X[number % 10 * 20 :][:20], Y[number % 10 * 20 :][:20]) for number in range(30))


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05, momentum=0.9)


def learn(model, optimizer, x, y):
    optimizer.zero_grad()
    cross_entropy(model(x), y).backward()
    optimizer.step()


def accumulating_clipping_and_scaling(join, model):
    optimizer, scaler = sgd(model.parameters()), torch.amp.GradScaler("cpu")
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.7)
    with join(model, optimizer):
        for number, x, y in batches():
            scaler.scale(cross_entropy(model(x), y)).backward()
            if number % 2:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad(), scheduler.step()


def swapping_an_average_in(join, model):
    optimizer, average = sgd(model.parameters()), swa_utils.AveragedModel(model)
    with join(model, optimizer) as site:
        for _, x, y in batches():
            learn(model, optimizer, x, y)
            average.update_parameters(model)
            own = copy.deepcopy(model.state_dict())
            model.load_state_dict(average.module.state_dict())
            model.load_state_dict(own)
            with site.shared(), torch.no_grad():
                model.eval()(x), model.train()


def parameters_outside_and_added(join, model):
    shift = nn.Parameter(torch.zeros(3))
    optimizer = sgd([*model.parameters(), shift])
    with join(model, optimizer):
        for number, x, y in batches():
            if number == 10:
                optimizer.add_param_group({"params": model.append(nn.Linear(3, 3))[-1].parameters()})
            learn(lambda x: model(x) + shift, optimizer, x, y)
    model.shift = shift


def several_optimisers(join, model):
    optimizers = [sgd(model[:2].parameters()), sgd(model[2:].parameters())]
    with join(model, optimizers):
        for _, x, y in batches():
            for optimizer in optimizers:
                learn(model, optimizer, x, y)


def a_new_optimiser_each_epoch(join, model):
    with join(model, optimizer := sgd(model.parameters())):
        for number, x, y in batches():
            optimizer = sgd(model.parameters()) if number % 10 == 0 else optimizer
            learn(model, optimizer, x, y)


def compiling_and_copying(join, model):
    with join(compiled := torch.compile(model, backend="eager"), optimizer := sgd(model.parameters())):
        for _, x, y in batches():
            learn(compiled, optimizer, x, y)
            copy.deepcopy(model)(x)


def queues_and_caches(join, model):
    for name, start in {"queue": torch.zeros(7), "pointer": torch.tensor(0), "least": torch.tensor(torch.inf)}.items():
        model.register_buffer(name, start)
    model.register_buffer("cache", torch.zeros(1))
    with join(model, optimizer := sgd(model.parameters())):
        for number, x, y in batches():
            model.queue[model.pointer], model.cache = x[0, 0], torch.arange(1.0 + number)
            model.pointer, model.least = (model.pointer + 1) % 7, model.least.minimum(x.min())
            learn(model, optimizer, x, y)


def pruning(join, model):
    prune.identity(model[0], "weight")
    with join(model, optimizer := sgd(model.parameters())):
        for number, x, y in batches():
            if number % 10 == 9:
                prune.l1_unstructured(model[0], "weight", 0.25)
            learn(model, optimizer, x, y)


def constraining(join, model):
    with join(model, optimizer := sgd(model.parameters())):
        for _, x, y in batches():
            learn(model, optimizer, x, y)
            model[0].weight.data /= model[0].weight.data.norm(dim=1, keepdim=True)
            model[3].weight.data.clamp_(min=0)


def moving_a_frozen_layer(join, model):
    model[0].requires_grad_(False)
    with join(model, optimizer := sgd(model[1:].parameters())):
        for _, x, y in batches():
            learn(model, optimizer, x, y)
            model[0].weight.data *= 0.99


def loading_the_best_in_a_second_block(join, model):
    optimizer = sgd(model.parameters())
    for _ in range(2):
        with join(model, optimizer):
            for number, x, y in batches():
                learn(model, optimizer, x, y)
                if number == 20:
                    best = copy.deepcopy(model.state_dict())
            model.load_state_dict(best)


IDIOMS = [
    accumulating_clipping_and_scaling, swapping_an_average_in, parameters_outside_and_added, several_optimisers,
    a_new_optimiser_each_epoch, compiling_and_copying, queues_and_caches, pruning, constraining, moving_a_frozen_layer,
    loading_the_best_in_a_second_block,
]  # fmt: skip

if __name__ == "__main__":
    mpifgm.init(device="cpu")
    root, blocks = Path(sys.argv[1]), iter(range(1000))
    exact = {"bits": 32, "low_rank": 0, "momentum": 0, "max_lag": 0}

    def joined(*given):
        return mpifgm.join(*given, out=root / str(next(blocks)), sync=exact, timing="lockstep")

    for idiom in IDIOMS:
        for name, join in {"plain": Plainly, "site": joined}.items():
            torch.manual_seed(0)
            idiom(join, model := nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 3)))
            save_file(model.state_dict(), root / f"{idiom.__name__}-{name}.safetensors")
