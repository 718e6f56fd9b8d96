"""Error feedback: what the codec drops from one message is added to the next."""

from typing import Any

from mpifgm.compression import codec
from mpifgm.compression.codec import HOST, Backend, Piece
from mpifgm.compression.config import Sync
from mpifgm.compression.segments import Layout, Segment


class Encoder:
    def __init__(self, sync: Sync, backend: Backend = HOST) -> None:
        self.sync, self.backend = sync, backend
        self.residuals: dict[int, Any] = {}

    def encode(self, index: int, segment: Segment, values: Any) -> Piece:
        """Takes `values` over, and may change them."""
        if segment.merge == "max":
            return codec.raw(self.backend.to_host(values))
        bits, rank = _precision(segment, self.sync)
        if (bits, rank, segment.anchor_dtype) == (32, 0, "float32"):
            return codec.raw(self.backend.to_host(values))
        if index in self.residuals:
            values += self.residuals.pop(index)
        piece = codec.encode(values, bits, rank, self.backend)
        values -= self.backend.from_host(codec.decode(piece))
        self.residuals[index] = values
        return piece


def largest_message(layout: Layout, sync: Sync) -> int:
    """A bound on the bytes of one encoded drift or step."""
    moving = (segment for segment in layout if not segment.frozen)
    return sum(codec.largest_size(segment.shape, *_precision(segment, sync)) for segment in moving)


def _precision(segment: Segment, sync: Sync) -> tuple[int, int]:
    if segment.merge == "max":
        return 64, 0
    return (sync.bits, sync.low_rank) if segment.compressible else (32, 0)
