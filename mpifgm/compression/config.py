"""The `[sync]` table: how a synchronisation is made cheap."""

import math
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import ByteSize, Field, TypeAdapter, ValidationError, field_validator, model_validator

from mpifgm.compression.sparse import density_for
from mpifgm.settings import AnyCase, Natural, Section

# Below these sizes, headers outweigh what a codec saves, and low rank costs accuracy.
_WORTH_QUANTISING, _WORTH_FACTORING = 4_096, 100_000
_SHORT_OF_MEMORY = 10_000_000
# A model this large is usually being fine-tuned, in few rounds, where outer momentum overshoots. Its matrices are
# so wide that rank 96 still sends under 1% of the bytes.
_LARGE = 50_000_000

# The sparse recipe; docs/benchmarks.md says what it was chosen on.
SPARSE_ROUND = 8  # batches a site
FADING = 0.95  # of the residual, in such a round
LOOKAHEAD = 0.7  # the share of its residual that a site keeps in its weights
WHITENED_GAIN = 1.5
_SHARE_OF_DDP = 1 / 1200  # of its bytes at 16 bits, which leaves room for TCP and MPI under a thousandth
_HEADER_BITS = 2700  # what a round costs on a TCP link beside its payloads, for each of them
_HEADER_SHARE, _LONGEST_SPARSE_ROUND = 0.25, 32  # a small model's rounds are lengthened until headers take no more
_MOST_RELAYED = 8  # sites; with more, the coordinator sends the largest values of their sum


class Task(NamedTuple):
    """What `auto` goes by."""

    parameters: int
    network: bool = True
    sums: bool = False
    sites: int = 1
    embeds: bool = False  # the model looks tokens up in a table
    rebalances: bool = False
    format: int = 2
    pretrained: bool = False


class Sync(NamedTuple):
    """`SyncConfig` with every `auto` decided. The defaults are the plain, uncompressed exchange."""

    bits: int = 32
    low_rank: int = 0
    momentum: float = 0.0
    outer_lr: float = 1.0
    max_lag: int = 0
    cautious: bool = False  # the momentum backs off where it does harm
    residual_bits: int = 32
    density: float = 0.0  # of a sparse message
    bit_rate: float = 0.0  # or else its bits, for each parameter and each batch since the last
    relay: bool = False
    round: int = SPARSE_ROUND  # batches a site, under the sparse codec

    @property
    def sparse(self) -> bool:
        return bool(self.density or self.bit_rate)

    def density_after(self, batches: int, size: int) -> float:
        bits = self.bit_rate * batches
        return self.density or density_for(max(bits / 2, bits - _HEADER_BITS / max(1, size)))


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
        if self.asks_for_sparse and self._rules_out_sparse:
            raise ValueError("the sparse codec takes no sync.bits, low_rank, momentum or outer_lr; remove them")
        if self.low_rank != "auto" and self.codec == ("dense" if self.low_rank else "low_rank"):
            raise ValueError(f'sync.low_rank = {self.low_rank} contradicts sync.codec = "{self.codec}"; remove one')
        return self

    @property
    def asks_for_sparse(self) -> bool:
        return self.codec == "sparse" or self.density != "auto"

    @property
    def asks_for_lossy(self) -> bool:
        plain = self.bits in ("auto", 32) and self.low_rank in ("auto", 0) and self.momentum in ("auto", 0)
        return not plain or self.outer_lr != 1 or self.asks_for_sparse or self.codec == "low_rank"

    @property
    def _rules_out_sparse(self) -> bool:
        return (self.bits, self.low_rank, self.outer_lr) != ("auto", "auto", 1) or self.momentum not in ("auto", 0)

    def resolve(self, task: Task) -> Sync:
        free = self.codec == "auto" and task.format > 1 and not (self._rules_out_sparse or task.rebalances)
        suits = task.network and task.parameters >= (_WORTH_FACTORING if task.embeds else _SHORT_OF_MEMORY)
        # A fine-tune is often over before the sparse codec, at its bit rate, has delivered much of it.
        suits = suits and not task.pretrained
        automatic = self._sparse(task) if self.asks_for_sparse or (free and suits) else self._dense(task)
        chosen = self.model_dump(exclude={"budget", "codec", "quorum", "grace"})
        return automatic._replace(**{key: value for key, value in chosen.items() if value != "auto"})

    def _sparse(self, task: Task) -> Sync:
        relay = task.sites <= _MOST_RELAYED
        messages = task.sites**2 if relay else 2 * task.sites
        rate = _SHARE_OF_DDP * 32 * max(1, task.sites - 1) / messages  # a ring all-reduce sends 2(k − 1) models
        sync = Sync(max_lag=SPARSE_ROUND, bit_rate=rate, relay=relay)
        if self.density == "auto":
            length = math.ceil(_HEADER_BITS / (_HEADER_SHARE * rate * max(1, task.parameters)))
            sync = sync._replace(round=min(_LONGEST_SPARSE_ROUND, max(SPARSE_ROUND, length)))
        # A budget steers the length of the rounds, which would do nothing if their bytes followed it.
        return sync._replace(density=sync.density_after(SPARSE_ROUND, task.parameters)) if self.budget else sync

    def _dense(self, task: Task) -> Sync:
        parameters = task.parameters
        sync = Sync(max_lag=16 if task.sums else 0)  # a sum loses nothing by being late
        if task.network and parameters >= _LARGE:
            sync = Sync(3, 96, 0.0, max_lag=24)
        elif task.network and parameters >= _WORTH_FACTORING:
            sync = Sync(3, 32, 0.5, max_lag=24)
        elif task.network:
            sync = Sync(8 if parameters >= _WORTH_QUANTISING else 32, 0, 0.5, max_lag=2)
        if self.codec != "auto":
            sync = sync._replace(low_rank=(sync.low_rank or 32) if self.codec == "low_rank" else 0)
        if task.format == 1:
            return sync
        if task.embeds:  # no rule was found under which a language model near its highest rate is safe from momentum
            sync = sync._replace(momentum=0.0)
        narrow = task.network and parameters >= _SHORT_OF_MEMORY
        return sync._replace(cautious=self.momentum == "auto", residual_bits=16 if narrow else 32)
