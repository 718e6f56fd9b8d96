"""Error feedback for the dense and low-rank codecs: what is dropped from one message is added to the next."""

from mpifgm.compression.base import HOST, Array, Backend, Codec, Payload
from mpifgm.compression.config import Sync
from mpifgm.compression.dense import DenseCodec, raw
from mpifgm.compression.low_rank import LowRankCodec
from mpifgm.compression.segments import Layout, Segment
from mpifgm.compression.sparse import SparseCodec


class Encoder:
    def __init__(self, sync: Sync) -> None:
        self.sync = sync
        self.residuals: dict[int, Array] = {}
        self.whole_shapes: dict[int, tuple[int, ...]] = {}  # of the segments that are shards

    def encode(self, index: int, segment: Segment, values: Array, backend: Backend = HOST) -> Payload:
        """Takes `values` over, and may change them."""
        codec = _codec(segment, self.sync)
        if isinstance(codec, LowRankCodec) and index in self.whole_shapes:
            codec = codec.for_a_shard(segment.shape, self.whole_shapes[index])
        if segment.merge == "max" or (codec == DenseCodec(32) and segment.anchor_dtype == "float32"):
            return raw(backend.to_host(values))
        if index in self.residuals:
            values += self.residuals.pop(index)
        payload, sent = codec.encode(values, backend)
        values -= sent
        narrow = self.sync.residual_bits == 16 and segment.compressible and backend is not HOST
        self.residuals[index] = values.bfloat16() if narrow else values
        return payload


def largest_message(layout: Layout, sync: Sync, sites: int) -> int:
    """A bound on the mean of the bytes of an encoded drift and of a step."""
    moving = [segment for segment in layout if not segment.frozen]
    sparse = [segment for segment in moving if sync.sparse and segment.compressible]
    size = sum(_codec(segment, sync).largest_size(segment.shape) for segment in moving if segment not in sparse)
    if sync.density:
        one = sum(SparseCodec(sync.density).largest_size(segment.shape) for segment in sparse)
        size += one * max(2, sites) // 2 if sync.relay else one
    return size


def _codec(segment: Segment, sync: Sync) -> Codec:
    if not segment.compressible:
        return DenseCodec(64 if segment.merge == "max" else 32)
    return LowRankCodec(sync.low_rank, DenseCodec(sync.bits)) if sync.low_rank else DenseCodec(sync.bits)
