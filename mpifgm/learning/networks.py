"""The built-in networks, and how a config becomes a network and its optimiser."""

import difflib
import math
from collections.abc import Sequence

import psutil
import torch
from torch import nn
from torch.nn import functional

from mpifgm.errors import Refusal
from mpifgm.learning.config import ModelConfig, OptimizerConfig
from mpifgm.settings import call_function

_SURELY_FITS = 2048  # width times depth
_BYTES_TO_TRAIN = 16  # a parameter: its value, gradient, anchor and reference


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


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        self.attend, self.project = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attend(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.down(self.up(self.norm2(x)).relu())


class GPT(nn.Module):
    """Takes ids as (examples, tokens), and scores each next token as (examples, tokens, vocabulary)."""

    looks_places_up = False  # That is slower, but Opacus finds each example's gradient only through a forward call.

    def __init__(self, vocabulary: int, context: int, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Layer(width, heads) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width, bias=False), nn.Linear(width, vocabulary, False)
        for embedding in (self.tokens, self.places):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        if self.looks_places_up:
            places = self.places(torch.arange(ids.shape[1], device=ids.device).expand_as(ids))
        else:
            places = self.places.weight[: ids.shape[1]]
        return self.head(self.norm(self.blocks(self.tokens(ids) + places)))


def build_network(config: ModelConfig, shape: Sequence[int], outputs: int, seed: int) -> nn.Module:
    """The same seed gives every rank the same weights, which spares the first broadcast."""
    if config.width * config.depth > _SURELY_FITS and ":" not in config.name:
        with torch.device("meta"):
            parameters = sum(map(torch.numel, _build(config, shape, outputs).parameters()))
        if (needed := _BYTES_TO_TRAIN * parameters) > (memory := _largest_memory()):
            raise Refusal(
                f"A model of {parameters:,} parameters needs {needed / 1e9:,.0f} GB to train, and this host has "
                f"{memory / 1e9:,.0f}. Lower model.hidden."
            )
    torch.default_generator.manual_seed(seed)
    return _build(config, shape, outputs)


def _largest_memory() -> int:
    gpus = (torch.cuda.get_device_properties(gpu).total_memory for gpu in range(torch.cuda.device_count()))
    return max([psutil.virtual_memory().total, *gpus])


def _build(config: ModelConfig, shape: Sequence[int], outputs: int) -> nn.Module:
    if config.name == "mlp":
        return MLP(math.prod(shape), config.width, outputs)
    if config.name == "lenet":
        if len(shape) != 3 or min(shape[1:]) < 4:
            raise Refusal(
                f'model.name = "lenet" needs images as (channels, height, width), not {tuple(shape)}. Use "mlp".'
            )
        return LeNet(shape, config.width, outputs)
    if config.name == "gpt":
        return GPT(outputs, shape[0], config.width, config.depth, config.heads)
    offered = {"shape": tuple(shape), "inputs": math.prod(shape), "outputs": outputs}
    model = call_function(config.name, "model.name", offered, config.args)
    if not isinstance(model, nn.Module):
        raise Refusal(f"model.name: {config.name} returned {type(model).__name__}. Return a torch.nn.Module.")
    return model


def build_optimizer(config: OptimizerConfig, model: nn.Module) -> torch.optim.Optimizer:
    named = {name.lower(): value for name, value in vars(torch.optim).items() if isinstance(value, type)}
    classes = {name: value for name, value in named.items() if torch.optim.Optimizer in value.__mro__[1:]}
    if config.name not in classes:
        nearest = difflib.get_close_matches(config.name, classes, 1, 0)[0]
        raise Refusal(f'optimizer.name: torch.optim has no "{config.name}". Did you mean "{nearest}"?')
    try:
        return classes[config.name](model.parameters(), lr=config.lr, **config.args)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Refusal(f"optimizer: {config.name} refused this model or optimizer.args: {error}.") from error


def autocast(config: ModelConfig, device: torch.device) -> torch.autocast:
    """Mixed precision for training. `auto` uses bfloat16 where the hardware has instructions for it."""
    if config.precision != "auto":
        enabled = config.precision == "bfloat16"
    elif device.type == "cuda":
        enabled = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        enabled = torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16, enabled)
