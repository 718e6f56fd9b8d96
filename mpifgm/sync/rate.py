"""How many bits the next round gets. A *bit rate* is the bits of one site's message, for each parameter and batch."""

import math

from mpifgm.compression.sparse import density_for
from mpifgm.protocols.base import Rate
from mpifgm.sync.config import SPARSE_ROUND, Sync

_HEADER_BITS = 2700  # A message costs this much on a TCP link, beside its payload.
_HEADER_SHARE, _LONGEST_SPARSE_ROUND = 0.25, 32  # A small model's rounds are lengthened until headers take no more.


def density_after(bit_rate: float, batches: int, parameters: int) -> float:
    """The density follows the batches since the last message, so that a run's bytes do not depend on its timing."""
    bits = bit_rate * batches
    return density_for(max(bits / 2, bits - _HEADER_BITS / max(1, parameters)))


def rate_for(sync: Sync, sites: int, parameters: int) -> Rate:
    if not sync.sparse:
        return Rate()
    messages = sites**2 if sync.relays(sites) else 2 * sites
    bit_rate = sync.share * 32 * max(1, sites - 1) / messages  # A ring all-reduce sends 2(k − 1) models of 16 bits.
    if sync.density:
        return Rate(0.0, SPARSE_ROUND)
    length = math.ceil(_HEADER_BITS / (_HEADER_SHARE * bit_rate * max(1, parameters)))
    return Rate(bit_rate, min(_LONGEST_SPARSE_ROUND, max(SPARSE_ROUND, length)))
