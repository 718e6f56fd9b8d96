"""The `[data]` table."""

import codecs
import heapq
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from mpifgm.errors import Refusal
from mpifgm.settings import AnyCase, Count, Name, Natural, Positive, Section, builtin_or_function

EMBEDDED = ("digits", "breast-cancer", "mnist")
FILES = ("table", "images", "hdf5", "text")
BYTE_TOKENS = "bytes"
SITE_MARK = "{site}"


class DataConfig(Section):
    name: Name = "digits"
    args: dict[str, Any] = {}
    path: str | None = None
    test_path: str | None = None
    public_path: str | None = None
    split: bool = True
    split_by: Literal["content", "position"] = "content"
    holdout: Annotated[float, Field(ge=0, lt=1)] | None = None
    label: str | Count | None = None
    task: Annotated[Literal["auto", "classification", "regression"], AnyCase] = "auto"
    header: bool | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str = "utf-8"
    day_first: bool | None = None
    common: Count = 5
    validation: Annotated[float, Field(ge=0, le=0.5)] | None = None
    class_weights: Annotated[Literal["none", "balanced"], AnyCase] | dict[str, Positive] = "none"
    categorical: list[str] = []
    numeric: list[str] = []
    calibrate: bool = True
    ignore: list[str] = []
    image_size: Annotated[int, Field(ge=4, le=1024)] = 32
    context: Annotated[Count, Field(le=1 << 20)] = 64
    tokenizer: str = BYTE_TOKENS
    vocabulary: Annotated[Count, Field(le=1 << 24)] | None = None
    token_bits: Literal[16, 32, 64] | None = None
    text_column: str = "text"
    batched: bool | None = None
    batch_size: Count = 64
    augment: bool = False
    augmented_test: Natural = 0
    warmup: Natural = 0
    partition: Annotated[Literal["iid", "by-label", "dirichlet"], AnyCase] = "iid"
    alpha: Positive = 0.5
    rates: Annotated[Literal["auto", "uniform", "skewed"], AnyCase] | list[Positive] = "auto"
    drift: Annotated[Literal["none", "virtual", "recurring", "sudden", "hybrid", "relabel"], AnyCase] = "none"
    drift_at: Count | None = None

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
        except (LookupError, ValueError):
            raise ValueError('should be the name of an encoding, such as "cp1252"') from None
        return codecs.lookup(name).name.removesuffix("-sig")

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        return builtin_or_function(name, EMBEDDED + FILES)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.name in FILES and not self.path:
            raise ValueError(f'data.name = "{self.name}" needs data.path, the file or folder to read')
        if self.name in ("digits", "breast-cancer") and self.path:
            raise ValueError(f'data.path is not read by data.name = "{self.name}"; choose one of {FILES}')
        if self.name in EMBEDDED and self.test_path:
            raise ValueError(f'data.name = "{self.name}" has its own held-out data; remove data.test_path')
        if self.name == "text" and self.partition != "iid":
            raise ValueError("data.partition deals by label, and text has none; remove it")
        if self.per_site and self.warmup:
            raise ValueError("data.warmup trains on rank 0, which has no data of its own here; set it to 0")
        if self.per_site and self.partition != "iid":
            raise ValueError("data.partition splits one source, but here each site has its own; remove it")
        return self

    @property
    def per_site(self) -> bool:
        """Whether each site has a source of its own, which no other rank reads."""
        return ":" in self.name or (self.name in FILES and (SITE_MARK in (self.path or "") or not self.split))

    @property
    def is_at_the_sites(self) -> bool:
        """Whether each site has files of its own, which are nobody else's business."""
        return self.per_site and self.name in FILES

    @property
    def holds_out_at_the_sites(self) -> bool:
        return SITE_MARK in self.test_path if self.test_path else self.per_site

    def shares(self, sites: int, sizes: Sequence[float] = ()) -> list[float]:
        """Each site's share of the batches. `auto` goes by the `sizes`, where there are any."""
        if self.rates == "auto" and sizes:
            return [size / sum(sizes) for size in sizes]
        if isinstance(self.rates, list):
            if len(self.rates) != sites:
                raise Refusal(f"data.rates has {len(self.rates)} shares for {sites} sites. Give one a site.")
            return [rate / sum(self.rates) for rate in self.rates]
        if self.rates in ("auto", "uniform") or sites == 1:
            return [1 / sites] * sites
        fast = max(1, sites // 4)
        return [0.9 / fast] * fast + [0.1 / (sites - fast)] * (sites - fast)


def deal(total: int, shares: Sequence[float]) -> list[int]:
    """Whole quotas in proportion to `shares`, by D'Hondt's rule: a larger total never lowers a quota."""
    quotas = [max(0, int(total * share) - 1) for share in shares]
    claims = [((quotas[i] + 1) / share, i) for i, share in enumerate(shares)]
    heapq.heapify(claims)
    for _ in range(total - sum(quotas)):
        i = claims[0][1]
        quotas[i] += 1
        heapq.heapreplace(claims, ((quotas[i] + 1) / shares[i], i))
    return quotas
