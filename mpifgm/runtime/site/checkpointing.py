"""A site's part of a checkpoint."""

import functools
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from mpifgm.errors import Refusal
from mpifgm.protocols.base import Site
from mpifgm.records.checkpoints import Checkpoints
from mpifgm.runtime.site.node import SiteNode
from mpifgm.runtime.site.trainee import Trainee

# A scheduler that computes with numpy leaves its numbers in the optimiser. Rebuilding those runs no stored code.
_NUMPY = [
    *(value.__reduce__()[0] for value in (np.float64(0), np.zeros(0))),
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in np.typecodes["AllInteger"] + "?efd"},
]


class Checkpointer:
    def __init__(self, node: SiteNode, trainee: Trainee) -> None:
        self._node, self._trainee = node, trainee
        self.files = Checkpoints(trainee.out, node.rank)

    def save(self, number: int, machine: Site) -> None:
        node, trainee = self._node, self._trainee
        objects = {name: part.state_dict() for name, part in trainee.objects.items()}
        tensors = {"replica": trainee.replica.state_dict(), "objects": objects}
        state = {
            "machine": machine.state_dict(),
            "mail": node.mail.state_dict(),
            "needed": trainee.growth and trainee.growth.wanted,
            "names": [segment.name for segment in trainee.replica.layout],
            "batches": node.batches,
            "done": node.done,
            "seconds": node.seconds,
        }
        self.files.save(number, state, functools.partial(_write_tensors, tensors))

    def restore(self, number: int, machine: Site | None) -> bool:
        """With no `machine`, only the shared model and the objects count. Returns whether the site was done."""
        node, trainee, replica = self._node, self._trainee, self._trainee.replica
        try:
            state = self.files.load(number, read_tensors)
        except pickle.UnpicklingError as error:
            raise Refusal(
                f"{self.files.path(number)} holds an object that cannot be loaded safely. Keep only tensors, numbers "
                "and text in the optimiser and the state, or resume from a checkpoint of your own with restore=False."
            ) from error
        if missing := trainee.objects.keys() - state["objects"].keys():
            raise Refusal(f"The checkpoint has no state named {min(missing)!r}. Pass the same state as before.")
        for name, part in trainee.objects.items():
            part.load_state_dict(state["objects"][name])
        replica.load_state_dict(state["replica"])
        node.born -= state["seconds"]
        if not machine:
            replica.adopt({index: array.copy() for index, array in enumerate(replica.anchor_arrays())})
            return False
        machine.load_state_dict(state["machine"])
        node.mail.load_state_dict(state["mail"])
        node.batches = state["batches"]
        if trainee.growth:
            trainee.growth.wanted = state["needed"]
        return state["done"]


def saved_names(out: Path, site: int) -> Sequence[str] | None:
    """The segments of the newest checkpoint, if there is one. Format 1 names none."""
    files = Checkpoints(out, site)
    return next((files.load(number).get("names", ()) for number in files.intact()), None)


def read_tensors(file: BinaryIO) -> Any:
    with torch.serialization.safe_globals(_NUMPY):  # type: ignore[arg-type]
        return torch.load(file, map_location="cpu", weights_only=True)


def _write_tensors(tensors: dict[str, Any], file: BinaryIO) -> None:
    try:
        torch.save(tensors, file)
    except RuntimeError as error:  # torch buries a full disk under an error of its own
        raise error.__context__ or error from None
