"""From a config to a network, built in or the user's own, and its optimiser."""

import difflib
import math
from collections.abc import Sequence

import psutil
import torch
from torch import nn

from mpifgm.errors import Refusal
from mpifgm.learning.config import ModelConfig, OptimizerConfig
from mpifgm.learning.models.gpt import GPT
from mpifgm.learning.models.small import MLP, LeNet
from mpifgm.settings import call_function

_SURELY_FITS = 2048  # width times depth
_BYTES_TO_TRAIN = 16  # a parameter: its value, gradient, anchor and reference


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
    classes = {
        name.lower(): value
        for name, value in vars(torch.optim).items()
        if isinstance(value, type) and issubclass(value, torch.optim.Optimizer) and name != "Optimizer"
    }
    if config.name not in classes:
        nearest = difflib.get_close_matches(config.name, classes, 1, 0)[0]
        raise Refusal(f'optimizer.name: torch.optim has no "{config.name}". Did you mean "{nearest}"?')
    try:
        return classes[config.name](model.parameters(), lr=config.lr, **config.args)  # type: ignore[call-arg]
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
