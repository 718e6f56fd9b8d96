"""The `[sync]` table: how a synchronisation is made cheap."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ByteSize, Field, TypeAdapter, ValidationError, field_validator

from mpifgm.settings import Natural, Section

# Below these sizes, headers outweigh what a codec saves, and low rank costs accuracy.
_WORTH_QUANTISING, _WORTH_FACTORING = 4_096, 100_000
# A model this large is usually being fine-tuned, in few rounds, where outer momentum overshoots. Its matrices are
# so wide that rank 96 still sends under 1% of the bytes.
_LARGE = 50_000_000


class Sync(NamedTuple):
    """`SyncConfig` with every `auto` decided. The defaults are the plain, uncompressed exchange."""

    bits: int = 32
    low_rank: int = 0
    momentum: float = 0.0
    outer_lr: float = 1.0
    max_lag: int = 0


class SyncConfig(Section):
    bits: Literal["auto", 32, 16, 8, 4, 3] = "auto"
    low_rank: Literal["auto"] | Annotated[int, Field(ge=0, le=4096)] = "auto"
    momentum: Literal["auto"] | Annotated[float, Field(ge=0, lt=1)] = "auto"
    outer_lr: Annotated[float, Field(gt=0)] = 1.0
    max_lag: Literal["auto"] | Natural = "auto"
    budget: str | int | None = None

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

    @property
    def asks_for_lossy(self) -> bool:
        plain = self.bits in ("auto", 32) and self.low_rank in ("auto", 0) and self.momentum in ("auto", 0)
        return not plain or self.outer_lr != 1

    def resolve(self, parameters: int, network: bool, sums: bool = False) -> Sync:
        automatic = Sync(max_lag=16 if sums else 0)  # a sum loses nothing by being late
        if network and parameters >= _LARGE:
            automatic = Sync(3, 96, 0.0, max_lag=24)
        elif network and parameters >= _WORTH_FACTORING:
            automatic = Sync(3, 32, 0.5, max_lag=24)
        elif network:
            automatic = Sync(8 if parameters >= _WORTH_QUANTISING else 32, 0, 0.5, max_lag=2)
        chosen = self.model_dump(exclude={"budget"})
        return automatic._replace(**{key: value for key, value in chosen.items() if value != "auto"})
