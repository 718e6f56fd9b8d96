"""Models and data functions that configs in the tests name."""

import itertools
import time

import numpy as np
import torch
from torch import nn


def blobs(site, count=200, features=6):
    random = torch.Generator().manual_seed(site)
    y = torch.randint(3, (count,), generator=random)
    return torch.utils.data.TensorDataset(
        torch.randn(count, features, generator=random) + 3 * torch.eye(features)[y], y
    )


def stream(site, lengths=None, pause=0.0, slow_site=None, fail_at=None, poison_at=None, hang_at=None):
    """Batches without end, or `lengths` of them. What goes wrong happens at site 2."""
    data = blobs(site)
    for number in range(lengths[site - 1]) if lengths else itertools.count():
        x, y = data[number % 10 * 16 : number % 10 * 16 + 16]
        if number > 125 and slow_site in (None, site):  # the first are read ahead, to find the classes
            time.sleep(pause)
        if site == 2 and number == fail_at:
            raise ValueError("the sensor is unplugged")
        if site == 2 and number == hang_at:
            time.sleep(600)
        yield x * float("nan") if site == 2 and number == poison_at else x, y


def widening(site, changes):
    """`changes` lists [site, batch, features, classes]: from that batch on, that site's data is that wide."""
    random = np.random.default_rng(site)
    features, classes = 4, 2
    for number in itertools.count(-125):
        for where, when, *widths in changes:
            if (where, when) == (site, number):
                features, classes = widths
        y = random.integers(classes, size=16)
        y[0] = classes - 1
        yield random.uniform(-1, 1, (16, features)).astype(np.float32), y


def line(site):
    x = torch.randn(300, 3, generator=torch.Generator().manual_seed(site))
    return torch.utils.data.TensorDataset(x, x @ torch.tensor([1.0, -2.0, 0.5]) + 1)


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs)


def absolute_error(output, y):
    return (output[:, 0] - y).abs().mean()


def box(x, e, threshold):
    return threshold - np.abs(x - e).max()


class Awkward(nn.Module):
    """Buffers of every sort, and tied, frozen, unused and empty parameters."""

    def __init__(self, inputs=6, outputs=3, dtype="float32"):
        super().__init__()
        self.first, self.norm = nn.Linear(inputs, 8), nn.BatchNorm1d(8)
        self.second, self.twin, self.unused = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(2, 2)
        self.twin.weight = self.second.weight
        self.last, self.gain = nn.Linear(8, outputs), nn.Parameter(torch.tensor(1.0))
        self.empty = nn.Parameter(torch.zeros(0))
        self.first.bias.requires_grad = False
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("used", torch.tensor(False))
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        self.register_buffer("scratch", torch.zeros(3), persistent=False)
        self.to(getattr(torch, dtype))

    def forward(self, x):
        if self.training:
            self.calls, self.used = self.calls + 1, torch.tensor(True)
        hidden = nn.functional.dropout(self.norm(self.first(x)), 0.1, self.training)
        return self.last(self.twin(self.second(hidden).relu())) * self.gain


def ballast(inputs, outputs, values):
    """A model whose messages are large, as every batch moves all of it."""

    class Ballast(nn.Linear):
        def forward(self, x):
            return super().forward(x.flatten(1)) + self.load.mean()

    model = Ballast(inputs, outputs)
    model.load = nn.Parameter(torch.zeros(values))
    return model


def compiled_adapter(inputs, outputs):
    return torch.compile(
        nn.Sequential(nn.Linear(inputs, 32).requires_grad_(False), nn.Linear(32, outputs)), backend="eager"
    )


class Binned(nn.Module):
    """Looks each feature up in a table, by the whole number that it rounds to."""

    def __init__(self, width):
        super().__init__()
        self.table = nn.EmbeddingBag(6 * 8, width)

    def forward(self, x):
        return self.table((x.round().long() + 2).clamp(0, 7) + 8 * torch.arange(6))


def of_kind(kind, width=96):
    """One model for each kind whose tensors take another path. It is large enough for the default to compress it."""
    first = Binned(width) if kind == "embedding" else nn.Linear(6, width)
    norm = nn.BatchNorm1d(width) if kind == "batchnorm" else nn.Identity()
    model = nn.Sequential(first, norm, nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 3))
    first.requires_grad_(kind != "frozen")
    return model.bfloat16() if kind == "bf16" else model


def with_a_body(inputs, outputs, freeze=False):
    body = nn.Linear(inputs, 32).requires_grad_(not freeze)
    return nn.Sequential(nn.Flatten(), body, nn.ReLU(), nn.Linear(32, outputs))


def normalised(inputs, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, outputs))
