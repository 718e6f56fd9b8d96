"""SparseLoCo, from its paper (Sarfi et al., arXiv 2508.15706). It uses mpifgm's top-k and coder, for their speed."""

import math

import numpy as np
import torch
from torch import distributed, nn
from torch.nn import functional

from mpifgm.compression import sparse
from mpifgm.tensors.devices import largest

_SIDE, _CHUNK, _DECAY = 64, 64 * 64, 0.95
_BITS_BESIDE_POSITION = 3.6  # Two are for the value, and the rest is what random gaps cost beyond their mean's length.


class SparseLoCo:
    def __init__(self, model: nn.Module, chosen: int, outer_rate: float) -> None:
        """`chosen` values are sent of each chunk."""
        self._weights, self._chosen, self._outer_rate = (
            [each.detach() for each in model.parameters()],
            chosen,
            outer_rate,
        )
        self._shared = [weights.clone() for weights in self._weights]
        self._errors = [torch.zeros_like(_chunks(weights)) for weights in self._weights]
        # The place in its tensor of each value of each chunk, counted from one. Padding has zero.
        self._places = [_chunks(torch.arange(1, each.numel() + 1).view_as(each).int()) for each in self._weights]
        self._counts = [len(error) * chosen for error in self._errors]

    def exchange(self) -> None:
        chosen = [self._choose(*each) for each in zip(self._weights, self._shared, self._errors, strict=True)]
        own = self._packed(*map(torch.cat, zip(*chosen, strict=True)))
        messages = [torch.empty_like(own) for _ in range(distributed.get_world_size())]
        distributed.all_gather(messages, own)
        for number, sent in enumerate(zip(*map(self._unpacked, messages), strict=True)):
            places = torch.cat([self._places[number].view(-1)[positions] for positions, _ in sent]).long()
            values = torch.cat([values for _, values in sent])
            senders = torch.zeros(self._weights[number].numel() + 1, dtype=torch.uint8)
            senders.index_add_(0, places, torch.ones_like(places, dtype=torch.uint8))
            step = (self._outer_rate * values / senders[places])[places > 0]
            self._shared[number].view(-1).index_add_(0, places[places > 0] - 1, step)
            self._weights[number].copy_(self._shared[number])

    def _choose(self, weights: torch.Tensor, shared: torch.Tensor, error: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Each value is sent as its sign, and as one of its tensor's two magnitudes."""
        torch.add(_chunks(weights.sub_(shared)), error, alpha=_DECAY, out=error)
        places = torch.from_numpy(np.sort(largest(error.abs(), self._chosen).numpy()))
        values = error.gather(1, places)
        is_large = values.abs() > values.abs().mean()
        levels = torch.stack([values.abs()[side].mean() for side in (~is_large, is_large)]).nan_to_num()
        error.scatter_add_(1, places, -levels[is_large.long()].copysign(values))
        return places.flatten(), values.signbit().flatten(), is_large.flatten(), levels

    def _packed(
        self, places: torch.Tensor, negative: torch.Tensor, large: torch.Tensor, levels: torch.Tensor
    ) -> torch.Tensor:
        positions = places.numpy() + np.arange(len(places)) // self._chosen * _CHUNK
        parts = [
            *sparse.encode_gaps(np.diff(positions, prepend=-1), negative.numpy()),
            np.packbits(large.numpy()).tobytes(),
        ]
        message = b"".join([np.array(list(map(len, parts)), np.int32).tobytes(), *parts, levels.numpy().tobytes()])
        room = int(len(places) * (math.log2(_CHUNK / self._chosen) + _BITS_BESIDE_POSITION) / 8) + 8 * len(levels)
        return torch.frombuffer(bytearray(message.ljust(room, b"\0")), dtype=torch.uint8)

    def _unpacked(self, message: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        raw, total = message.numpy(), sum(self._counts)
        symbols, bits, large, rest = np.split(raw[12:], np.cumsum(raw[:12].view(np.int32)))
        steps, negative = sparse.decode_gaps(symbols.tobytes(), bits.tobytes(), total)
        levels = np.frombuffer(rest.tobytes(), np.float32, 2 * len(self._counts))
        values = levels[2 * np.repeat(np.arange(len(self._counts)), self._counts) + np.unpackbits(large)[:total]]
        values = torch.from_numpy(np.where(negative, -values, values)).split(self._counts)
        positions = torch.from_numpy(np.cumsum(steps) - 1).split(self._counts)
        starts = np.cumsum([0, *(error.numel() for error in self._errors)])
        return [(own - start, part) for own, start, part in zip(positions, starts, values, strict=False)]


def _chunks(tensor: torch.Tensor) -> torch.Tensor:
    """A row for each square of a matrix, or for each stretch of a vector."""
    if tensor.ndim != 2:
        return functional.pad(tensor.flatten(), (0, -tensor.numel() % _CHUNK)).view(-1, _CHUNK)
    if any(side % _SIDE for side in tensor.shape):
        tensor = functional.pad(tensor, (0, -tensor.shape[1] % _SIDE, 0, -tensor.shape[0] % _SIDE))
    return tensor.unflatten(1, (-1, _SIDE)).unflatten(0, (-1, _SIDE)).transpose(1, 2).reshape(-1, _CHUNK)
