"""The `[model]` and `[optimizer]` tables."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from mpifgm.settings import AnyCase, Count, Name, Positive, Section, builtin_or_function

MODELS = ("mlp", "lenet", "gpt", "elm", "passive-aggressive")
MAX_HIDDEN_NODES = 8_192

Share = Annotated[float, Field(ge=0, le=1)]


Span = tuple[float, float] | None  # A schedule starts and ends at these batches of a site.


class ModelConfig(Section):
    name: Name = "mlp"
    args: dict[str, Any] = {}
    init: str | None = None
    hidden: Annotated[Count, Field(le=1 << 20)] | None = None
    depth: Annotated[Count, Field(le=1024)] = 2
    heads: Count = 4
    loss: str | None = None
    precision: Annotated[Literal["float32", "bfloat16", "auto"], AnyCase] = "float32"
    aggressiveness: Positive = 1.0
    merge: Annotated[Literal["exact", "average"], AnyCase] = "exact"
    features: Annotated[Literal["uniform", "scaled", "patches"], AnyCase] = "scaled"
    ridge: Positive = 1e-3
    forget: Annotated[float, Field(gt=0, le=1)] = 1.0
    grow_at: list[Annotated[list[Count], Field(min_length=2, max_length=2)]] = []

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        return builtin_or_function(name, MODELS)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.name == "elm" and self.init:
            raise ValueError("model.init cannot continue an ELM, whose sums are not in its file; remove it")
        if self.name != "elm" and self.grow_at:
            raise ValueError('model.grow_at is for model.name = "elm"; remove it')
        if self.name == "elm" and self.width + sum(nodes for _, nodes in self.grow_at) > MAX_HIDDEN_NODES:
            raise ValueError(f"model.hidden and model.grow_at may add up to {MAX_HIDDEN_NODES} nodes at most")
        if self.name == "elm" and self.merge == "average" and self.forget < 1:
            raise ValueError('model.forget needs model.merge = "exact"; set it to 1')
        if self.name == "gpt" and self.width % self.heads:
            raise ValueError(f"model.heads = {self.heads} must divide model.hidden = {self.width}; change one")
        return self

    @property
    def width(self) -> int:
        return self.hidden or {"lenet": 256, "elm": 192}.get(self.name, 128)

    @property
    def is_network(self) -> bool:
        return self.name not in ("elm", "passive-aggressive")

    @property
    def grows(self) -> bool:
        return self.name == "elm"

    @property
    def sums_exactly(self) -> bool:
        return self.name == "elm" and self.merge == "exact"


class OptimizerConfig(Section):
    name: Name = "adam"
    lr: Positive = 2e-3
    args: dict[str, Any] = {}
    schedule: Annotated[Literal["constant", "linear", "cosine"], AnyCase] = "linear"
    warmup: Share = 0.0
    decay: Share = 0.4
    clip: Positive | None = None

    def rate(self, number: int, span: Span) -> float:
        """The learning rate for a site's batch. A run of unknown length has no schedule."""
        if not span or span[1] <= span[0]:
            return self.lr
        batch, quota = max(0.0, number - span[0]), span[1] - span[0]
        rising = min(1.0, (batch + 1) / (self.warmup * quota)) if self.warmup else 1.0
        if self.schedule == "constant" or not self.decay:
            return self.lr * rising
        left = min(1.0, (quota - batch) / (self.decay * quota))
        return self.lr * rising * (left if self.schedule == "linear" else (1 - math.cos(math.pi * left)) / 2)
