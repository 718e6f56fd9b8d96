"""What one rank keeps in a checkpoint: its replica, and objects such as the optimiser."""

import functools
import pickle
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
import torch

from mpifgm.errors import Refusal
from mpifgm.learning.base import Saveable
from mpifgm.records.checkpoints import Checkpoints
from mpifgm.tensors import stored_shards
from mpifgm.tensors.module import Tensors

# A scheduler that computes with numpy leaves its numbers in the optimiser. Rebuilding those runs no stored code.
_NUMPY = [
    *(value.__reduce__()[0] for value in (np.float64(0), np.zeros(0))),
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in np.typecodes["AllInteger"] + "?efd"},
]


class RankState:
    """A rank whose weights mirror another's has no `replica` to keep."""

    def __init__(
        self, files: Checkpoints, objects: Mapping[str, Saveable], replica: Saveable | None, tensors: Tensors
    ) -> None:
        self.files, self._objects, self._replica, self._tensors = files, objects, replica, tensors

    def save(self, number: int, state: dict[str, Any]) -> None:
        objects = {name: stored_shards.stored(part.state_dict()) for name, part in self._objects.items()}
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
            part.load_state_dict(stored_shards.revived(state["objects"][name], self._tensors))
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
