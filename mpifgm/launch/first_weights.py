"""DistributedDataParallel gives every rank the weights of rank 0. Between sites, only those that differ are sent."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from mpifgm import serial
from mpifgm.compression.segments import Rule, mark
from mpifgm.errors import Refusal
from mpifgm.launch.group import Gather, packed, unpacked, write
from mpifgm.tensors.module import plain_name
from mpifgm.tensors.rules import Rules

_OPERATION = "DistributedDataParallel"
_PART_BYTES = 32 << 20


def start_alike(wrapper: DistributedDataParallel, gather: Gather, rules: Rules, is_first: bool) -> None:
    def from_every_rank(value: object) -> list[Any]:
        return [serial.loads(bytearray(part)) for part in gather(_OPERATION, bytes(serial.dumps(value)))]

    named = (*wrapper.module.named_parameters(), *wrapper.module.named_buffers())
    common = ((name, tensor) for name, tensor in named if rules.of(plain_name(name), tensor, False) != Rule.LOCAL)
    tensors = [t for name, t in common if name not in wrapper.parameters_to_ignore and t.layout == torch.strided]
    own = tuple((tensor.nbytes, mark(np.frombuffer(packed([tensor]), np.uint8))) for tensor in tensors)
    first = from_every_rank(own if is_first else ())[0]
    if [size for size, _ in first] != [size for size, _ in own]:
        raise Refusal("The ranks give DistributedDataParallel different models. Build the same model on every rank.")
    lacking = from_every_rank([number for number, pair in enumerate(own) if pair != first[number]])
    for part in _in_parts([tensors[number] for number in sorted(set().union(*lacking))]):
        write(part, unpacked(gather(_OPERATION, packed(part) if is_first else b"")[0], part))


def _in_parts(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    part: list[torch.Tensor] = []
    for tensor in tensors:
        part.append(tensor)
        if tensor is tensors[-1] or sum(each.nbytes for each in part) > _PART_BYTES:
            yield part
            part = []
