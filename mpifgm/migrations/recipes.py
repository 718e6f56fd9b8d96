"""What `auto` meant in the `[sync]` table of formats 1 and 2, which went by a model's size and kind."""

import math
from typing import Any

from mpifgm.compression.sparse import density_for

_WORTH_QUANTISING, _WORTH_FACTORING, _SHORT_OF_MEMORY, _LARGE = 4_096, 100_000, 10_000_000, 50_000_000
SHARE_OF_DDP = 1 / 1200
WHITENED_GAIN = 1.5
_HEADER_BITS, _HEADER_SHARE = 2700, 0.25  # Rounds are lengthened until headers take no more than this share.
_SHORTEST_ROUND, _LONGEST_ROUND = 8, 32


def is_sparse(recipe: str, parameters: int, embeds: bool, pretrained: bool) -> bool:
    least = _WORTH_FACTORING if embeds else _SHORT_OF_MEMORY
    return recipe == "fixed-2" and parameters >= least and not pretrained


def rate(share: float, sites: int, relays: bool, parameters: int) -> tuple[float, int]:
    """The bit rate that sends that share of DDP's bytes, and the batches of a round."""
    bit_rate = share * 32 * max(1, sites - 1) / (sites**2 if relays else 2 * sites)
    length = math.ceil(_HEADER_BITS / (_HEADER_SHARE * bit_rate * max(1, parameters)))
    return bit_rate, min(_LONGEST_ROUND, max(_SHORTEST_ROUND, length))


def density_after(bit_rate: float, batches: int, parameters: int) -> float:
    bits = bit_rate * batches
    return density_for(max(bits / 2, bits - _HEADER_BITS / max(1, parameters)))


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
