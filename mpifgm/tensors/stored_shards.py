"""Storing sharded tensors, such as an optimiser's under FSDP2, as plain ones."""

from typing import Any

import torch
from torch.utils._pytree import tree_map

from mpifgm.tensors.module import Tensors, is_sharded, local

_STORED = "a shard of"


def stored(state: Any) -> Any:
    """`state` with plain tensors and numbers for each sharded tensor."""

    def plain(value: Any) -> Any:
        if not is_sharded(value):
            return value
        side = getattr(value.placements[0], "dim", None)
        return {_STORED: list(value.shape), "side": side, "values": local(value)}

    found = any(map(is_sharded, torch.utils._pytree.tree_leaves(state)))
    return tree_map(plain, state) if found else state


def revived(state: Any, tensors: Tensors) -> Any:
    like: Any = next(filter(is_sharded, map(tensors.held, range(len(tensors.layout)))), None)
    if like is None:
        return state
    from torch.distributed.tensor import DTensor, Replicate, Shard

    def is_stored(value: Any) -> bool:
        return isinstance(value, dict) and _STORED in value

    def sharded(value: Any) -> Any:
        if not is_stored(value):
            return value
        whole = torch.empty(value[_STORED], device="meta")
        placement = Replicate() if value["side"] is None else Shard(value["side"])
        values = value["values"].to(like.device)
        return DTensor.from_local(values, like.device_mesh, [placement], shape=whole.shape, stride=whole.stride())

    return tree_map(sharded, state, is_leaf=is_stored)
