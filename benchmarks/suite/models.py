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
    def __init__(self, llama: bool = False, width: int = 64, depth: int = 2, words: int = 0) -> None:
        """It reads bytes, or that many `words`, whose embeddings are then its head too."""
        super().__init__()
        self.tokens = nn.Embedding(words or 256, width)
        self.places = None if llama else nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, llama) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256, False)
        for embedding in filter(None, (self.tokens, self.places)):
            nn.init.normal_(embedding.weight, std=0.1)
        if words:
            self.head.weight = self.tokens.weight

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


class Gru(nn.Module):
    def __init__(self, width: int = 112) -> None:
        super().__init__()
        self.tokens, self.cell = nn.Embedding(256, 48), nn.GRU(48, width, batch_first=True)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.cell(self.tokens(ids))[0])


class TiedLanguageModel(nn.Module):
    """A model of words that is built of torch's own layers, with dropout, and whose head is its embedding table."""

    def __init__(self, vocabulary: int = 2048, width: int = 64) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(CONTEXT, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0.1, "gelu", batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(width), enable_nested_tensor=False)
        for weights in self.parameters():
            if weights.ndim == 2:
                nn.init.normal_(weights, std=0.02)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        return self.layers(self.tokens(ids) + self.places.weight, mask, is_causal=True) @ self.tokens.weight.T


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class Mixer(nn.Module):
    """An MLP-Mixer for images of 16 by 16 pixels."""

    def __init__(self, width: int = 80) -> None:
        super().__init__()

        def mixing(size: int, hidden: int) -> nn.Module:
            return Residual(nn.LayerNorm(size), nn.Linear(size, hidden), nn.GELU(), nn.Linear(hidden, size))

        self.patches = nn.Conv2d(1, width, 4, 4)
        self.blocks = nn.ModuleList(part for _ in range(2) for part in (mixing(width, 4 * width), mixing(16, 64)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.patches(images).flatten(2)
        for block in self.blocks:
            x = block(x.mT)
        return self.head(self.norm(x.mT).mean(1))


def small_resnet(width: int = 64) -> nn.Module:
    def layer(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    stem = [*layer(1, width // 2, 2), *layer(width // 2, width, 2)]
    block = Residual(*layer(width, width), *layer(width, width))
    return nn.Sequential(*stem, block, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * width, 10))


def flow_network(width: int = 48) -> nn.Module:
    """It takes an image of 12 by 12 pixels, with the time as a second channel, and gives a velocity."""

    def layer() -> list[nn.Module]:
        return [nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, width, 3, 1, 1)]

    blocks = [Residual(*layer(), *layer()) for _ in range(2)]
    return nn.Sequential(nn.Conv2d(2, width, 4, 2, 1), *blocks, nn.Conv2d(width, 4, 3, 1, 1), nn.PixelShuffle(2))


def autoencoder(width: int = 224, code: int = 24) -> nn.Module:
    def half(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, outputs)]

    return nn.Sequential(nn.Flatten(), *half(196, code), nn.LayerNorm(code), *half(code, 196))


def pretrained_resnet(name: str = "resnet18") -> nn.Module:
    """A ResNet with timm's ImageNet weights and a new head. It takes grey images."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torchvision.models import get_model

    model = get_model(name)
    model.load_state_dict(load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors")))
    model.fc = nn.Linear(model.fc.in_features, 10)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].expand(-1, 3, -1, -1))
    return model
