"""A site's part of a checkpoint: each rank's replica and objects, such as the optimiser, and the leader's protocol.

Sharded tensors, such as an optimiser's under FSDP2, are stored as plain ones.
"""

import functools
import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
import torch
from torch.utils._pytree import tree_map

from mpifgm.errors import Refusal
from mpifgm.protocols.base import SiteMachine
from mpifgm.records.checkpoints import Checkpoints, Saveable
from mpifgm.runtime.site.node import SiteNode
from mpifgm.runtime.site.workload import Workload
from mpifgm.tensors.module import Tensors, is_sharded, local

# A scheduler that computes with numpy leaves its numbers in the optimiser. Rebuilding those runs no stored code.
_NUMPY = [
    *(value.__reduce__()[0] for value in (np.float64(0), np.zeros(0))),
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in np.typecodes["AllInteger"] + "?efd"},
]
_STORED = "a shard of"


class RankState:
    """A rank whose weights mirror another's has no `replica` to keep."""

    def __init__(
        self, files: Checkpoints, objects: Mapping[str, Saveable], replica: Saveable | None, tensors: Tensors
    ) -> None:
        self.files, self._objects, self._replica, self._tensors = files, objects, replica, tensors

    def save(self, number: int, state: dict[str, Any]) -> None:
        objects = {name: _with_plain_shards(part.state_dict()) for name, part in self._objects.items()}
        tensors = {"replica": self._replica and self._replica.state_dict(), "objects": objects}
        self.files.save(number, state, functools.partial(_write_tensors, tensors))

    def restore(self, number: int) -> dict[str, Any]:
        try:
            state = self.files.load(number, read_tensors)
        except pickle.UnpicklingError as error:
            raise Refusal(
                f"{self.files.path(number)} holds an object that cannot be loaded safely. Keep only tensors, numbers "
                "and text in the optimiser and the state, or resume from a checkpoint of your own with restore=False."
            ) from error
        if missing := self._objects.keys() - state["objects"].keys():
            raise Refusal(f"The checkpoint has no state named {min(missing)!r}. Pass the same state as before.")
        for name, part in self._objects.items():
            part.load_state_dict(_with_shards(state["objects"][name], self._tensors))
        if self._replica:
            self._replica.load_state_dict(state["replica"])
        return state


def read_tensors(file: BinaryIO) -> Any:
    with torch.serialization.safe_globals(_NUMPY):  # type: ignore[arg-type]
        return torch.load(file, map_location="cpu", weights_only=True)


def _write_tensors(tensors: dict[str, Any], file: BinaryIO) -> None:
    try:
        torch.save(tensors, file)
    except RuntimeError as error:  # torch buries a full disk under an error of its own
        raise error.__context__ or error from None


class Checkpointer:
    def __init__(self, node: SiteNode, workload: Workload) -> None:
        self._node, self._workload = node, workload
        self._files = workload.checkpoints or Checkpoints(workload.out, node.rank)
        self._rank_state = RankState(self._files, workload.objects, workload.replica, workload.replica.tensors)

    def intact(self) -> tuple[int, ...]:
        """At all of the site's ranks, newest first."""
        node, numbers = self._node, self._files.intact
        if numbers and (ranks := self._files.newest["ranks"]) != node.ranks:
            raise Refusal(
                f"Site {node.rank} was saved in {self._workload.out} with {ranks} ranks, and now has {node.ranks}. "
                "Start it as before, or choose another --out."
            )
        elsewhere = node.site_group.ask("checkpoints") if node.site_group else []
        return tuple(number for number in numbers if all(number in theirs for theirs in elsewhere))

    def save(self, number: int, machine: SiteMachine) -> dict[int, dict[str, int]]:
        """Returns how many rows each rank's log has."""
        node, workload = self._node, self._workload
        assert node.log
        state = {
            "machine": machine.state_dict(),
            "mail": node.mail.state_dict(),
            "needed": workload.growth and workload.growth.wanted,
            "names": [segment.name for segment in workload.replica.layout],
            "layout": workload.replica.layout,
            "ranks": node.ranks,
            "attempt": node.attempt,
            "batches": node.batches,
            "done": node.done,
            "seconds": node.seconds,
        }
        node.tell_followers("save", number)
        self._rank_state.save(number, state)
        elsewhere = node.site_group.answers() if node.site_group else []
        return {node.number: node.log.flush()} | {rank: rows for own in elsewhere for rank, rows in own.items()}

    def keep_only(self, numbers: Sequence[int]) -> None:
        self._node.tell_followers("prune", numbers)
        self._files.keep_only(numbers)

    def restore(self, number: int, machine: SiteMachine | None) -> dict[str, Any]:
        """With no `machine`, only the shared model and the objects count."""
        node, workload = self._node, self._workload
        node.tell_followers("restore", number)
        state = self._rank_state.restore(number)
        node.born -= state["seconds"]
        if not machine:
            workload.replica.forget_drift()
            return state
        machine.load_state_dict(state["machine"])
        node.mail.load_state_dict(state["mail"])
        node.batches = state["batches"]
        if workload.growth:
            workload.growth.wanted = state["needed"]
        return state


def _with_plain_shards(state: Any) -> Any:
    """`state` with plain tensors and numbers for each sharded tensor."""

    def plain(value: Any) -> Any:
        if not is_sharded(value):
            return value
        side = getattr(value.placements[0], "dim", None)
        return {_STORED: list(value.shape), "side": side, "values": local(value)}

    found = any(map(is_sharded, torch.utils._pytree.tree_leaves(state)))
    return tree_map(plain, state) if found else state


def _with_shards(state: Any, tensors: Tensors) -> Any:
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


class RandomState:
    """Restored at the first batch, after the user's loop has drawn whatever it needs to find its place."""

    def __init__(self) -> None:
        self._pending: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return self._pending or {"cpu": torch.get_rng_state(), "cuda": cuda}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pending = state

    def apply(self) -> None:
        if state := self._pending:
            torch.set_rng_state(state["cpu"])
            torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
            self._pending = {}


def check_storable(name: str, part: Saveable) -> None:
    """Now, and not when the checkpoint is needed."""
    buffer = io.BytesIO()
    try:
        torch.save((_with_plain_shards(part.state_dict()), part.load_state_dict.__name__), buffer)
        read_tensors(io.BytesIO(buffer.getvalue()))
    except (AttributeError, TypeError, pickle.PickleError) as error:
        raise Refusal(
            f"state[{name!r}] cannot be checkpointed. It needs state_dict() and load_state_dict(), with only "
            "tensors, numbers, text, lists and dicts inside."
        ) from error
