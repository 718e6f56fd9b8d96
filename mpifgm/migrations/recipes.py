"""What `auto` meant in the `[sync]` table of formats 1 and 2, which went by a model's size and kind."""

from typing import Any

_WORTH_QUANTISING, _WORTH_FACTORING, _SHORT_OF_MEMORY, _LARGE = 4_096, 100_000, 10_000_000, 50_000_000
SHARE_OF_DDP = 1 / 1200


def is_sparse(recipe: str, parameters: int, embeds: bool, pretrained: bool) -> bool:
    least = _WORTH_FACTORING if embeds else _SHORT_OF_MEMORY
    return recipe == "fixed-2" and parameters >= least and not pretrained


def dense_network(parameters: int) -> dict[str, Any]:
    """The settings of a network that does not get the sparse codec."""
    if parameters >= _LARGE:
        return {"bits": 3, "low_rank": 96, "momentum": 0.0, "max_lag": 24}
    if parameters >= _WORTH_FACTORING:
        return {"bits": 3, "low_rank": 32, "momentum": 0.5, "max_lag": 24}
    return {"bits": 8 if parameters >= _WORTH_QUANTISING else 32, "low_rank": 0, "momentum": 0.5, "max_lag": 2}


def caution(recipe: str, parameters: int, embeds: bool) -> dict[str, Any]:
    """What format 2 added to those."""
    if recipe == "fixed-1":
        return {}
    added = {"cautious": True, "residual_bits": 16 if parameters >= _SHORT_OF_MEMORY else 32}
    return (added | {"momentum": 0.0}) if embeds else added
