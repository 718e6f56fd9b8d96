"""The `[sync]` table, which says how a synchronisation is made cheap, and what a bit rate buys under it.

A *bit rate* is the bits of one site's message, for each parameter and batch.
"""

import math
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import ByteSize, Field, TypeAdapter, ValidationError, field_validator, model_validator

from mpifgm.compression.segments import Layout, Segment
from mpifgm.compression.sparse import density_for
from mpifgm.settings import AnyCase, Natural, Section

SPARSE_ROUND = 8  # A round of the sparse codec lasts this many batches at most, unless very little may be sent.
_MOST_RELAYED = 8  # With more sites than this, the coordinator sends the largest values of their mean.


_WORTH_COMPRESSING = 2048  # A network with fewer parameters than this is sent whole.
_WORTH_QUANTISING, _WORTH_FACTORING, _SHORT_OF_MEMORY, _LARGE = 4_096, 100_000, 10_000_000, 50_000_000
_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
DOWN_MESSAGES = 3  # A step that is not relayed has this many times the values of one site's message.
ROUND_OVERHEAD, START_OVERHEAD = 110, 5000  # These are bytes for each site, beside the payloads.
_BITS_A_FACTOR = 3.3  # Huffman coding makes this of the four bits of a low-rank factor's value.
_DENSEST_TENSOR, _LEAST_DENSITY = 0.5, 0.002
_HEADROOM = 1.3
_PAYLOAD_SHARE, _SET_ASIDE = 0.9, 30_000  # These leave room for headers, and for each site's start and end.


def _bits_a_second(text: str) -> float:
    """It is 0 for anything else, such as "100MB", which might mean bytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *((?i:[kmgt]?))(?:(?i:bits?(?:/s)?)|bps|b/s)", text.strip())
    return float(match[1]) * _PREFIXES[match[2].lower()] if match else 0.0


class Task(NamedTuple):
    """What `auto` goes by."""

    parameters: int
    network: bool = True
    sums: bool = False
    embeds: bool = False  # the model looks tokens up in a table
    rebalances: bool = False
    may_relay: bool = True
    frozen: int = 0  # These parameters are not trained at the start, and may be later.
    was_sparse: bool = False  # An earlier start has left residuals that only the sparse codec can send.
    may_guard: bool = False


class Sync(NamedTuple):
    """`SyncConfig` with every `auto` decided. The defaults are the plain, uncompressed exchange."""

    bits: int = 32
    low_rank: int = 0
    momentum: float = 0.0
    outer_lr: float = 1.0
    max_lag: int = 0
    cautious: bool = False  # the momentum backs off where it does harm
    residual_bits: int = 32
    sparse: bool = False
    round_length: int = 0  # Zero leaves that to the protocol.
    may_relay: bool = True
    density: float = 0.0  # This is the user's cap, on a round of usual length.
    densest: float = 0.0  # No sparse message has more than this share of the values.
    saving: float = 0.0
    spends_link: bool = False
    has_budget: bool = False
    may_wait: bool = False  # Nobody has set `max_lag`, so the steering chooses how long a step may be late.
    guard: bool = False

    @property
    def codec(self) -> str:
        return "sparse" if self.sparse else "low_rank" if self.low_rank else "dense"

    def relays(self, sites: int) -> bool:
        return self.may_relay and sites <= _MOST_RELAYED


class SyncConfig(Section):
    codec: Annotated[Literal["auto", "sparse", "low_rank", "dense"], AnyCase] = "auto"
    density: Literal["auto"] | Annotated[float, Field(gt=0, le=1)] = "auto"
    bits: Literal["auto", 32, 16, 8, 4, 3] = "auto"
    low_rank: Literal["auto"] | Annotated[int, Field(ge=0, le=4096)] = "auto"
    residual_bits: Literal["auto", 32, 16] = "auto"
    momentum: Literal["auto"] | Annotated[float, Field(ge=0, lt=1)] = "auto"
    outer_lr: Annotated[float, Field(gt=0)] = 1.0
    max_lag: Literal["auto"] | Natural = "auto"
    budget: str | int | None = None
    quorum: Annotated[float, Field(gt=0, le=1)] = 1.0
    grace: Annotated[float, Field(ge=0)] = 0.0
    saving: Annotated[Literal["auto"], AnyCase] | Annotated[float, Field(ge=1, le=1e6)] = "auto"
    link: str | None = None
    guard: bool = True

    @field_validator("link")
    @classmethod
    def _is_a_speed(cls, link: str | None) -> str | None:
        if link is not None and not _bits_a_second(link):
            raise ValueError('should be a speed in bits, such as "100Mbit"')
        return link

    @property
    def link_bits(self) -> float | None:
        """A site's link carries this many in a second."""
        return None if self.link is None else _bits_a_second(self.link)

    @field_validator("budget")
    @classmethod
    def _is_a_size(cls, budget: Any) -> Any:
        try:
            TypeAdapter(ByteSize).validate_python(budget or 0)
        except ValidationError:
            raise ValueError('should be a size such as "10MB"') from None
        return budget

    @property
    def budget_bytes(self) -> int | None:
        return None if self.budget is None else int(TypeAdapter(ByteSize).validate_python(self.budget))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.density != "auto" and self.codec not in ("auto", "sparse"):
            raise ValueError('sync.density is for sync.codec = "sparse"; remove one of the two')
        if self.asks_for_steering and (self.codec not in ("auto", "sparse") or self._rules_out_sparse):
            raise ValueError("sync.saving and sync.link steer the sparse codec; remove sync.codec, bits and low_rank")
        if self.asks_for_sparse and self._rules_out_sparse:
            raise ValueError("the sparse codec takes no sync.bits, low_rank, momentum or outer_lr; remove them")
        if self.low_rank != "auto" and self.codec == ("dense" if self.low_rank else "low_rank"):
            raise ValueError(f'sync.low_rank = {self.low_rank} contradicts sync.codec = "{self.codec}"; remove one')
        return self

    @property
    def asks_for_sparse(self) -> bool:
        return self.codec == "sparse" or self.density != "auto"

    @property
    def asks_for_steering(self) -> bool:
        return self.saving != "auto" or self.link is not None

    @property
    def asks_for_lossy(self) -> bool:
        plain = self.bits in ("auto", 32) and self.low_rank in ("auto", 0) and self.momentum in ("auto", 0)
        return not plain or self.outer_lr != 1 or self.asks_for_sparse or self.codec == "low_rank"

    @property
    def _rules_out_sparse(self) -> bool:
        return (self.bits, self.low_rank, self.outer_lr) != ("auto", "auto", 1) or self.momentum not in ("auto", 0)

    def resolve(self, task: Task) -> Sync:
        is_free = self.codec == "auto" and task.network and not (self._rules_out_sparse or task.rebalances)
        is_large = task.parameters + task.frozen >= _WORTH_COMPRESSING
        is_worth_it = is_large or self.saving != "auto" or task.was_sparse
        if self.asks_for_sparse or (is_free and is_worth_it):
            automatic = self._sparse(task)
        else:
            automatic = self._dense(task)._replace(round_length=SPARSE_ROUND if is_free else 0)
        chosen = self.model_dump(include=set(Sync._fields))
        chosen["saving"] = self.saving if automatic.sparse else 0.0
        chosen["guard"] = self.guard and task.may_guard
        return automatic._replace(**{key: value for key, value in chosen.items() if value != "auto"})

    def _sparse(self, task: Task) -> Sync:
        return Sync(
            sparse=True,
            max_lag=SPARSE_ROUND,
            round_length=SPARSE_ROUND,
            may_relay=task.may_relay,
            densest=0.0 if self.density == "auto" else self.density,
            spends_link=self.link is not None,
            has_budget=self.budget is not None,
            may_wait=self.max_lag == "auto",
        )

    def _dense(self, task: Task) -> Sync:
        if not task.network:
            return Sync(max_lag=16 if task.sums else 0)  # A sum loses nothing by being late.
        if task.parameters >= _LARGE:
            sync = Sync(bits=3, low_rank=96, max_lag=24)
        elif task.parameters >= _WORTH_FACTORING:
            sync = Sync(bits=3, low_rank=32, momentum=0.5, max_lag=24)
        else:
            sync = Sync(bits=8 if task.parameters >= _WORTH_QUANTISING else 32, momentum=0.5, max_lag=2)
        if self.codec != "auto":
            sync = sync._replace(low_rank=(sync.low_rank or 32) if self.codec == "low_rank" else 0)
        return sync._replace(
            momentum=0.0 if task.embeds else sync.momentum,
            cautious=self.momentum == "auto",
            residual_bits=16 if task.parameters >= _SHORT_OF_MEMORY else 32,
        )


class Size(NamedTuple):
    parameters: int
    bits_a_rank: float = 0.01  # Each rank of the factors costs this many for each value of the matrices,
    bits_a_rank_with_tables: float = 0.01  # and this many if the embedding tables are among them.
    bits_of_vectors: float = 0.0  # What cannot be factored costs this many for each parameter, at any rank.
    has_statistics: bool = False


def size_of(trained: Sequence[Segment]) -> Size:
    def bits_a_rank(matrices: list[Segment]) -> float:
        sides = sum(segment.shape[0] + segment.size // segment.shape[0] for segment in matrices)
        return _BITS_A_FACTOR * sides / sum(segment.size for segment in matrices) if matrices else Size(0).bits_a_rank

    matrices = [segment for segment in trained if segment.shape[1:] and segment.size]
    layers = [segment for segment in matrices if not segment.embedding]
    parameters = max(1, sum(segment.size for segment in trained))
    vectors = 1 - sum(segment.size for segment in matrices) / parameters
    return Size(parameters, bits_a_rank(layers), bits_a_rank(matrices), _BITS_A_FACTOR * vectors)


def messages_a_site(sync: Sync, sites: int) -> float:
    """What a site's link carries in a round, both ways, in units of its own message."""
    return sites if sync.relays(sites) else 1 + DOWN_MESSAGES


def within_budget(sync: Sync, budget: int | None, batches: int, sites: int, parameters: int) -> Sync:
    """A budget keeps the last round's bytes in hand, so it needs a bound on a message: a little above the mean."""
    if not (sync.sparse and budget):
        return sync
    messages = (2 + batches / sites / SPARSE_ROUND) * sites * messages_a_site(sync, sites)
    bits = 8 * _PAYLOAD_SHARE * max(1, budget - _SET_ASIDE * sites) / messages / max(1, parameters)
    densest = max(_LEAST_DENSITY, density_for(_HEADROOM * bits, densest=_DENSEST_TENSOR))
    return sync._replace(densest=min(sync.density or 1.0, densest))


class Allotment:
    """It shares a message's values out over the tensors.

    A small tensor's values each count for more, so its density is higher, by the fourth root of its smallness.
    """

    def __init__(self, layout: Layout, indices: Sequence[int], density: float) -> None:
        self._density = density
        sizes = [layout[index].size for index in indices]
        self._scale = density * sum(sizes) / max(1.0, sum(size**0.75 for size in sizes))

    def count(self, segment: Segment, shape: tuple[int, ...]) -> int:
        """For a part of that shape."""
        density = min(1.0, max(_DENSEST_TENSOR, 2 * self._density), self._scale / max(1, segment.size) ** 0.25)
        return math.ceil(math.prod(shape) * (1.0 if self._density == 1 else density))
