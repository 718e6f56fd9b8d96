"""DDP, DiLoCo and SparseLoCo on the `gpt` preset's model, streams and schedule, with all sites in one process.

Bytes are those that each method would need at best: 16 bits a value for DDP's ring and for DiLoCo, and the ideal code
length for SparseLoCo, whose messages are relayed. Run by gpt.py.
"""

import argparse
import copy
import json
import math

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from mpifgm import config as configs
from mpifgm.data.base import Reader
from mpifgm.data.source import Source
from mpifgm.data.stream import held_out_batches
from mpifgm.learning.models.networks import build_network, build_optimizer
from mpifgm.learning.scoring import evaluate, standard_loss

SITES, TILE = 4, 64


class DiLoCo:
    """Douillard et al., arXiv 2311.08105: Nesterov's momentum on the mean drift."""

    def __init__(self, options: argparse.Namespace, model: nn.Module) -> None:
        self.options, self.velocity = options, torch.zeros(())

    def step(self, drifts: torch.Tensor) -> tuple[torch.Tensor, float]:
        mean = drifts.mean(0)
        self.velocity = self.options.momentum * self.velocity + mean
        return self.options.outer_lr * (mean + self.options.momentum * self.velocity), 2 * 2 * drifts.numel()


class SparseLoCo:
    """Sarfi et al., arXiv 2508.15706: the largest values of each tile of a fading residual, in 2 bits."""

    def __init__(self, options: argparse.Namespace, model: nn.Module) -> None:
        self.options, self.residuals, self.tiles = options, torch.zeros(()), []
        start = 0
        for parameter in model.parameters():
            places = torch.arange(start, start := start + parameter.numel()).view(parameter.shape)
            square = places.unfold(0, TILE, TILE).unfold(1, TILE, TILE) if places.ndim == 2 else places
            self.tiles.append(square.reshape(-1, TILE**2) if places.ndim == 2 else places[None])
        assert sum(tiles.numel() for tiles in self.tiles) == start, "the width must be a multiple of the tile"

    def step(self, drifts: torch.Tensor) -> tuple[torch.Tensor, float]:
        self.residuals = self.options.momentum * self.residuals + drifts
        sent, bits = torch.zeros_like(drifts), 0.0
        for tiles in self.tiles:
            values, count = self.residuals[:, tiles], math.ceil(self.options.density * tiles.shape[1])
            sizes, places = values.abs().topk(count)
            large = sizes > sizes.mean((1, 2), keepdim=True)  # one bit for the sign, and one for this
            low, high = (
                (sizes * side).sum((1, 2), True) / side.sum((1, 2), True).clamp(min=1) for side in (~large, large)
            )
            coded = values.gather(2, places).sign() * torch.where(large, high, low)
            sent[:, tiles] = torch.zeros_like(values).scatter_(2, places, coded)
            bits += 32 + len(tiles) * (math.log2(math.comb(tiles.shape[1], count)) + 2 * count)
        self.residuals -= sent
        return self.options.outer_lr * sent.sum(0) / (sent != 0).sum(0).clamp(min=1), SITES**2 * bits / 8


def train(options: argparse.Namespace) -> dict[str, float]:
    config = configs.load("gpt", options.keys)
    sources = [Source(config.data, config.seed, rank, SITES) for rank in range(SITES + 1)]
    schema = Reader.agree({1: sources[1].summary()}, config.data)
    streams = [source.stream(schema) for source in sources[1:]]
    shared = build_network(config.model, schema.shape, schema.outputs, config.seed)
    # DDP's step is that of one model on all the sites' batches.
    outer = {"diloco": DiLoCo, "sparseloco": SparseLoCo}.get(options.method)
    models = [copy.deepcopy(shared) for _ in streams] if outer else [shared]
    optimizers = [build_optimizer(config.optimizer, model) for model in models]
    anchor, quota = parameters_to_vector(shared.parameters()).detach(), config.stop.batches // SITES
    exchange, size = (outer(options, shared), 0.0) if outer else (None, 4.0 * (SITES - 1) * len(anchor) * quota)

    def held_out_loss() -> float:
        return evaluate(shared, standard_loss, held_out_batches(sources[0].held_out(schema), 0)).mean_loss

    curve = []
    for number in range(quota):
        if options.curve and number and number % (quota // 10) == 0:
            curve.append((number * SITES, round(size if outer else size * number / quota), held_out_loss()))
        batches = [stream.batch(number) for stream in streams]
        batches = batches if outer else [tuple(map(torch.cat, zip(*batches, strict=True)))]
        for model, optimizer, (x, y) in zip(models, optimizers, batches, strict=True):
            optimizer.param_groups[0]["lr"] = config.optimizer.rate(number, quota)
            optimizer.zero_grad()
            standard_loss(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), config.optimizer.clip)
            optimizer.step()
        if exchange and ((number + 1) % options.period == 0 or number + 1 == quota):
            with torch.no_grad():
                step, cost = exchange.step(torch.stack([parameters_to_vector(m.parameters()) for m in models]) - anchor)
                anchor, size = anchor + step, size + cost
                for model in (shared, *models):
                    nn.utils.vector_to_parameters(anchor.clone(), model.parameters())
    curve.append((quota * SITES, round(size), held_out_loss()))
    return {"loss": curve[-1][2], "bytes": round(size)} | ({"curve": curve} if options.curve else {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["ddp", "diloco", "sparseloco"])
    parser.add_argument("keys", nargs="*", help="overrides of the preset")
    parser.add_argument("--period", type=int, default=8)
    parser.add_argument("--momentum", type=float, help="DiLoCo's; or how much of SparseLoCo's residual a round keeps")
    parser.add_argument("--outer-lr", type=float, default=1.0)
    parser.add_argument("--density", type=float)
    parser.add_argument("--curve", action="store_true", help="also evaluate at every tenth of the run")
    torch.set_num_threads(1)
    print(json.dumps(train(parser.parse_args())))
