"""The `[sync]` table: how a synchronisation is made cheap."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import ByteSize, Field, TypeAdapter, ValidationError, field_validator, model_validator

from mpifgm.migrations import recipes
from mpifgm.settings import AnyCase, Natural, Section

SPARSE_ROUND = 8  # A round of the sparse codec lasts this many batches.
_MOST_RELAYED = 8  # With more sites than this, the coordinator sends the largest values of their mean.


class Task(NamedTuple):
    """What `auto` goes by."""

    parameters: int
    network: bool = True
    sums: bool = False
    sites: int = 1
    embeds: bool = False  # the model looks tokens up in a table
    rebalances: bool = False
    may_relay: bool = True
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
    density: float = 0.0  # A sparse message has this share of the values,
    share: float = 0.0  # or else the run sends this share of DDP's bytes.
    may_relay: bool = True

    @property
    def sparse(self) -> bool:
        return bool(self.density or self.share)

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
    recipe: Literal["fixed-1", "fixed-2"] = "fixed-2"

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
        is_free = self.codec == "auto" and task.network and not (self._rules_out_sparse or task.rebalances)
        suits = recipes.is_sparse(self.recipe, task.parameters, task.embeds, task.pretrained)
        if self.asks_for_sparse or (is_free and suits):
            automatic = Sync(max_lag=SPARSE_ROUND, share=recipes.SHARE_OF_DDP, may_relay=task.may_relay)
        else:
            automatic = self._dense(task)
        chosen = self.model_dump(include=set(Sync._fields))
        return automatic._replace(**{key: value for key, value in chosen.items() if value != "auto"})

    def _dense(self, task: Task) -> Sync:
        if not task.network:
            return Sync(max_lag=16 if task.sums else 0)  # A sum loses nothing by being late.
        sync = Sync(
            **recipes.dense_network(task.parameters) | recipes.caution(self.recipe, task.parameters, task.embeds)
        )
        if self.codec != "auto":
            sync = sync._replace(low_rank=(sync.low_rank or 32) if self.codec == "low_rank" else 0)
        return sync._replace(cautious=sync.cautious and self.momentum == "auto")
