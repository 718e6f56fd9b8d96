"""A site's side of a sparse synchronisation.

The residual takes no memory of its own. The site trains from the anchor plus `LOOKAHEAD` times the residual, so it
does not learn again what it has yet to send, and the reference minus the anchor gives the residual back.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from mpifgm.compression import sparse
from mpifgm.compression.config import FADING, LOOKAHEAD, SPARSE_ROUND, WHITENED_GAIN, Sync
from mpifgm.compression.sparse import Entries, Sparse, values_sent
from mpifgm.errors import NOT_FINITE, RunError
from mpifgm.learning.buckets import Bucket
from mpifgm.learning.devices import OnTheirWay, backend, largest, to_device
from mpifgm.learning.tensors import Inputs
from mpifgm.learning.whitening import whiten

BySegment = Callable[[int], torch.Tensor]


class Copies(NamedTuple):
    weights: BySegment
    reference: BySegment
    anchor: BySegment


class Chosen(NamedTuple):
    """What a site will send: each bucket's places and values, on their way from the device."""

    buckets: list[Bucket]
    density: float
    arriving: OnTheirWay

    def pack(self, size: int) -> Sparse:
        arrays, parts = self.arriving.arrays(), [part for bucket in self.buckets for part in bucket.parts]
        places, values = Entries.joined(map(Entries, arrays[::2], arrays[1::2]))
        if not np.isfinite(values).all():
            raise RunError(NOT_FINITE)
        starts = np.repeat([part.position for part in parts], [values_sent(p.shape, self.density) for p in parts])
        return sparse.pack((size,), Entries(places + starts, values))


def choose(buckets: list[Bucket], copies: Copies, sync: Sync, batches: int) -> Chosen:
    """Adds the drift to the residual, and takes the largest values out of that. The drift is then zero."""
    density = sync.density_after(batches, sum(bucket.size for bucket in buckets))
    fading = FADING ** (batches / SPARSE_ROUND)
    # Made first: among the buckets' scratch space, they would keep a host's heap from using that again.
    outputs = [_room_for(bucket, density) for bucket in buckets]
    for bucket, output in zip(buckets, outputs, strict=True):
        _choose(bucket, copies, density, fading, output)
    return Chosen(buckets, density, OnTheirWay([tensor for output in outputs for tensor in output]))


def _room_for(bucket: Bucket, density: float) -> list[torch.Tensor]:
    count = sum(values_sent(part.shape, density) for part in bucket.parts)
    return [torch.empty(count, dtype=dtype, device=bucket.device) for dtype in (torch.int64, bucket.dtype)]


def _choose(bucket: Bucket, copies: Copies, density: float, fading: float, output: list[torch.Tensor]) -> None:
    weights, reference, anchor = map(bucket.of, copies)
    residual = bucket.scratch()
    parts, stacks = bucket.views(residual), list(zip(bucket.stacks, bucket.stacked(residual), strict=True))
    torch._foreach_copy_(parts, weights)
    torch._foreach_sub_(parts, reference)
    for (part, *_), rows in stacks:
        if part.inputs is not Inputs.NONE:
            matrices = rows.unflatten(1, (part.shape[0], -1))
            whiten(matrices if part.inputs is Inputs.COLUMNS else matrices.mT, WHITENED_GAIN)
    torch._foreach_sub_(reference, anchor)
    torch._foreach_add_(parts, reference, alpha=fading / LOOKAHEAD)

    chosen = []
    for (part, *_), rows in stacks:  # each tensor has its own share, or those that move least would never be sent
        places = largest(rows.abs(), values_sent(part.shape, density))
        sent = sparse.signed(rows.gather(1, places), backend(bucket.device))
        # What is sent counts in full from now, so a step that comes late brings only the other sites' part.
        rows.scatter_add_(1, places, sent * (1 / LOOKAHEAD - 1))
        chosen.append((places.flatten(), sent.flatten()))
    torch._foreach_copy_(reference, anchor)
    torch._foreach_add_(reference, parts, alpha=LOOKAHEAD)
    torch._foreach_copy_(weights, reference)
    for field, room in zip(zip(*chosen, strict=True), output, strict=True):
        torch.cat(field, out=room)


def add(buckets: list[Bucket], entries: Entries, *targets: BySegment) -> None:
    for bucket in buckets:
        places, values = bucket.take(entries)
        if len(places):
            change = bucket.scratch().fill_(-0.0)  # the one value whose addition changes no bit
            both = to_device(np.stack([places.astype(np.int32), values.view(np.int32)]), bucket.device)
            change[both[0]] = both[1].view(torch.float32).to(bucket.dtype)
            for target in targets:
                torch._foreach_add_(bucket.of(target), bucket.views(change))
