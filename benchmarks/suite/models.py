"""The suite's networks. Most have 100,000 to 300,000 parameters, so that a run takes seconds on one core."""

import torch
from torch import nn
from torch.nn import functional

from suite.sources import CONTEXT


class Block(nn.Module):
    """GPT-2's block, or with `llama` one with RMSNorm, rotary positions and SwiGLU."""

    def __init__(self, width: int, llama: bool = False, causal: bool = True) -> None:
        super().__init__()
        self.llama, self.causal = llama, causal
        norm = nn.RMSNorm if llama else nn.LayerNorm
        self.norm1, self.norm2 = norm(width), norm(width)
        self.attend, self.project = nn.Linear(width, 3 * width, not llama), nn.Linear(width, width, not llama)
        self.up = nn.Linear(width, 6 * width if llama else 4 * width, not llama)
        self.down = nn.Linear(3 * width if llama else 4 * width, width, not llama)
        angles = torch.arange(CONTEXT)[:, None] * 1000 ** -torch.linspace(0, 1, 8)
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles), persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attend(self.norm1(x)).unflatten(2, (3, -1, 16)).permute(2, 0, 3, 1, 4)
        if self.llama:
            query, key = self._rotated(query), self._rotated(key)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        hidden = self.up(self.norm2(x))
        if not self.llama:
            return x + self.down(hidden.relu())
        gate, hidden = hidden.chunk(2, -1)
        return x + self.down(functional.silu(gate) * hidden)

    def _rotated(self, heads: torch.Tensor) -> torch.Tensor:
        return torch.view_as_real(torch.view_as_complex(heads.unflatten(-1, (-1, 2))) * self.turns).flatten(-2)


class LanguageModel(nn.Module):
    def __init__(self, llama: bool = False, width: int = 64, depth: int = 2) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.places = None if llama else nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, llama) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256, False)
        for embedding in filter(None, (self.tokens, self.places)):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.tokens(ids) + self.places.weight if self.places else self.tokens(ids)
        return self.head(self.norm(self.blocks(x)))


class Adapted(nn.Module):
    """A frozen layer with a LoRA beside it."""

    def __init__(self, layer: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.layer = layer
        self.down, self.up = nn.Linear(layer.in_features, rank, False), nn.Linear(rank, layer.out_features, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x) + self.up(self.down(x))


def with_lora(model: LanguageModel) -> LanguageModel:
    model.requires_grad_(False)
    for block in model.blocks:
        for name in ("attend", "project", "up", "down"):
            setattr(block, name, Adapted(getattr(block, name)))
    return model


def cnn(norm: type[nn.Module] = nn.BatchNorm2d, hidden: int = 192) -> nn.Module:
    """For images of 14 by 14 pixels."""

    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, 2, 1), norm(outputs), nn.ReLU()]

    head = [nn.Flatten(), nn.Linear(32 * 16, hidden), nn.ReLU(), nn.Linear(hidden, 10)]
    return nn.Sequential(*stage(1, 16), *stage(16, 32), *head)


class VisionTransformer(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.patches, self.places = nn.Conv2d(1, width, 4, 4), nn.Parameter(0.02 * torch.randn(16, width))
        self.blocks = nn.Sequential(Block(width, causal=False), Block(width, causal=False))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.blocks(self.patches(x).flatten(2).mT + self.places)).mean(1))


def bag_of_words(width: int = 32) -> nn.Module:
    model = nn.Sequential(nn.EmbeddingBag(4096, width), nn.Linear(width, 20))
    nn.init.normal_(model[0].weight, std=0.1)
    return model


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.factors = nn.Embedding(3500, 32)
        nn.init.normal_(self.factors.weight, std=0.1)

    def forward(self, pairs: torch.Tensor) -> torch.Tensor:
        return self.factors(pairs).prod(1).sum(1)


def mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    layers = [nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs)]
    return nn.Sequential(nn.Flatten(), *layers)


class Lstm(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.tokens, self.cell = nn.Embedding(256, 32), nn.LSTM(32, width, batch_first=True)
        self.head = nn.Linear(width, 256)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.cell(self.tokens(ids))[0])


class Mixture(nn.Module):
    """Each image goes to two of six experts."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(196, 6)
        self.experts = nn.ModuleList(nn.Linear(196, 96) for _ in range(6))
        self.head = nn.Linear(96, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = images.flatten(1)
        scores = self.router(x).softmax(1)
        gates = scores * (scores >= scores.topk(2).values[:, 1:])
        return self.head(sum(gates[:, [number]] * expert(x).relu() for number, expert in enumerate(self.experts)))


def normalised_mlp(width: int = 256) -> nn.Module:
    def stage(inputs: int) -> list[nn.Module]:
        return [nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.ReLU()]

    return nn.Sequential(nn.Flatten(), *stage(196), *stage(width), nn.Linear(width, 10))


def pretrained_resnet() -> nn.Module:
    """ResNet-18 with timm's ImageNet weights and a new head. It takes grey images."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torchvision.models import resnet18

    model = resnet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    model.fc = nn.Linear(512, 10)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].expand(-1, 3, -1, -1))
    return model
