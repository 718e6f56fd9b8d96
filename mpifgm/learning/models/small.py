"""The networks for tables and small images."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional


class MLP(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(inputs, hidden), nn.Linear(hidden, outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.fc2(self.fc1(x.reshape(len(x), -1)).relu())


class LeNet(nn.Module):
    def __init__(self, shape: Sequence[int] = (1, 28, 28), hidden: int = 256, outputs: int = 10) -> None:
        super().__init__()
        channels, height, width = shape
        self.conv1, self.conv2 = nn.Conv2d(channels, 32, 5, padding=2), nn.Conv2d(32, 64, 5, padding=2)
        self.fc1, self.fc2 = nn.Linear(64 * (height // 4) * (width // 4), hidden), nn.Linear(hidden, outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Channels-last is faster, and pooling before ReLU gives the same values for a quarter of the work.
        x = x.to(memory_format=torch.channels_last)
        x = functional.max_pool2d(self.conv1(x), 2).relu()
        x = functional.max_pool2d(self.conv2(x), 2).relu()
        return self.fc2(functional.dropout(self.fc1(x.flatten(1)).relu(), 0.5, self.training))
