"""The adaptive online sequential extreme learning machine: random features, and a ridge solution on top."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from mpifgm.errors import Refusal, RunError
from mpifgm.learning.config import ModelConfig

MAX_FEATURES, MAX_CLASSES = 100_000, 10_000
_SMOOTHING, _PATCH = 5 / 28, 11 / 28  # of an image's side


def check_widths(features: int, classes: int, error: type[Exception] = RunError) -> None:
    if features > MAX_FEATURES or classes > MAX_CLASSES:
        raise error(
            f"the data asks for {features:,} features and {classes:,} classes, but an ELM takes "
            f"{MAX_FEATURES:,} and {MAX_CLASSES:,} at most. Number the classes from 0, and check the inputs."
        )


class ELM(nn.Module):
    """`K` is here only when it is averaged; under exact merging it lives at the coordinator alone."""

    def __init__(self, config: ModelConfig, shape: Sequence[int], classes: int, seed: int) -> None:
        super().__init__()
        check_widths(math.prod(shape), classes, Refusal)
        if config.features == "patches" and len(shape) != 3:
            raise Refusal('model.features = "patches" needs images. Use "scaled".')
        self.config, self.shape, self.seed = config, tuple(shape), seed
        columns, biases = self._draw_nodes(math.prod(shape), 0, config.width)
        self.A = nn.Parameter(torch.from_numpy(columns), requires_grad=False)
        self.b = nn.Parameter(torch.from_numpy(biases), requires_grad=False)
        self.beta = nn.Parameter(torch.zeros(config.width, classes))
        if not config.sums_exactly:
            self.beta.data = self.beta.data.double()
            self.K = nn.Parameter(config.ridge * torch.eye(config.width, dtype=torch.float64))

    def hidden(self, x: torch.Tensor) -> torch.Tensor:
        """Features that an example lacks count as zeros; those that the model lacks are ignored."""
        x = x.flatten(1)[:, : len(self.A)]
        sums = torch.addmm(self.b, x, self.A[: x.shape[1]])
        return sums.tanh_() if self.config.features == "uniform" else sums.relu_()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.hidden(x).to(self.beta.dtype) @ self.beta

    def can_take(self, features: int, classes: int) -> bool:
        return features <= len(self.A) and classes <= self.beta.shape[1]

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """It may have grown before it was saved."""
        for name, parameter in self.named_parameters():
            parameter.data = state_dict[name]
        return super().load_state_dict(state_dict, *args, **kwargs)

    def draw(self, features: int, nodes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """New rows of A, then new columns and biases, to reach `features` inputs and `nodes` more nodes."""
        inputs, width = self.A.shape
        random = np.random.default_rng([self.seed, inputs, width, 1])
        rows = random.uniform(-1, 1, (max(0, features - inputs), width)).astype(np.float32)
        if self.config.features != "uniform":
            rows /= math.sqrt(inputs + len(rows))
        return rows, *self._draw_nodes(inputs + len(rows), width, nodes)

    def grow(self, classes: int, rows: np.ndarray, columns: np.ndarray, biases: np.ndarray) -> None:
        rows_, columns_, biases_ = (torch.tensor(part, device=self.A.device) for part in (rows, columns, biases))
        self.A.data = torch.cat([torch.cat([self.A, rows_]), columns_], 1)
        self.b.data = torch.cat([self.b, biases_])
        nodes = len(biases)
        self.beta.data = functional.pad(self.beta.data, (0, classes - self.beta.shape[1], 0, nodes))
        if not self.config.sums_exactly:
            ridge = self.config.ridge * torch.eye(nodes, dtype=torch.float64, device=self.A.device)
            self.K.data = torch.block_diag(self.K.data, ridge)

    def _draw_nodes(self, inputs: int, existing: int, nodes: int) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng([self.seed, inputs, existing, 0])
        columns, biases = random.uniform(-1, 1, (inputs, nodes)), random.uniform(-1, 1, nodes)
        if self.config.features == "patches" and nodes:
            pixels = math.prod(self.shape)
            columns[:pixels] = _patches(self.shape, nodes, random)
            columns[pixels:] = 0
        if self.config.features != "uniform":
            columns /= np.linalg.norm(columns, axis=0)
            biases *= 0.1
        return columns.astype(np.float32), biases.astype(np.float32)


def _patches(shape: tuple[int, ...], nodes: int, random: np.random.Generator) -> np.ndarray:
    """Smooth noise in a random window. It sums to zero there, which does the work of centring the pixels."""
    channels, height, width = shape
    blurs, windows = [], []
    for side in (height, width):
        place = np.arange(side)
        blurs.append((np.abs(place[:, None] - place) <= _SMOOTHING * side / 2).astype(float))
        size = min(side, max(4, round(_PATCH * side)))
        start = random.integers(side - size + 1, size=(nodes, 1))
        windows.append((place >= start) & (place < start + size))
    window = windows[0][:, None, :, None] & windows[1][:, None, None, :]
    noise = (blurs[0] @ random.standard_normal((nodes, channels, height, width)) @ blurs[1]) * window
    noise -= window * noise.sum((2, 3), keepdims=True) / window.sum((2, 3), keepdims=True)
    return noise.reshape(nodes, -1).T
