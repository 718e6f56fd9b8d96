"""Comparing the final model with what the loop last had, to catch whatever the rounds have changed without cause."""

import numpy as np
import torch

from mpifgm.api import constraints
from mpifgm.compression.segments import State
from mpifgm.learning.base import SiteModel
from mpifgm.runtime.node import say
from mpifgm.tensors.devices import to_host
from mpifgm.tensors.rules import some_of

_SAMPLE = 1024
_FAR = 2.0  # A difference this many times the tensor's own size is more than the sites' training explains.
_FEW = 16  # A tensor with fewer values than this may be near zero by chance, so its own size is no measure.


class LastLook:
    """It is made as the loop ends. `edited` are the tensors that the loop changes after each step."""

    def __init__(self, replica: SiteModel, edited: list[int], speaks: bool) -> None:
        self._replica, self._speaks = replica, speaks
        tensors = replica.tensors
        self._constraints = {
            index: [] if tensors.are_sharded else constraints.inferred(tensors[index]) for index in edited
        }
        self._own = {
            index: _sample(tensors[index]) for index, segment in enumerate(tensors.layout) if segment.is_exchanged
        }

    def constrained(self) -> State:
        """The shared model's values of the tensors that have constraints, with those put on them again."""
        kept = [index for index, projections in self._constraints.items() if projections]
        state = {}
        for index, anchor in zip(kept, self._replica.anchor_arrays(kept), strict=True):
            values = anchor
            for project in self._constraints[index]:
                values = project(values)
            state[index] = values.astype(anchor.dtype)
        if kept and self._speaks:
            say(f"the loop keeps a constraint on {self._names(kept)}, so the final model has been given it too")
        if (unknown := sorted(self._constraints.keys() - kept)) and self._speaks:
            say(
                f"warning: the loop changes {self._names(unknown)} after each step. If that keeps a constraint, the "
                "final model may break it: apply it once more after the block, and save the model yourself"
            )
        return state

    def compare(self) -> None:
        """Call this once the weights are the final ones."""
        tensors, far = self._replica.tensors, []
        levels = [np.linalg.norm(own) / np.sqrt(own.size) for own in self._own.values() if own.any()]
        usual_level = np.median(levels or [0.0])
        for index, own in self._own.items():
            final = _sample(tensors[index])
            if final.shape == own.shape and own.any() and np.isfinite(own).all() and final.size > 1:
                size = min(np.linalg.norm(own), np.linalg.norm(final))
                if own.size < _FEW:
                    size = max(size, usual_level * np.sqrt(own.size))
                far += [index] if np.linalg.norm(final - own) > _FAR * size else []
        if far:
            say(
                f"warning: the final model's {self._names(far)} are far from this site's own last values. Check the "
                "final model on this site's data; if those tensors are meant to differ by site, list them in local"
            )

    def _names(self, indices: list[int]) -> str:
        return some_of([self._replica.layout[index].name for index in indices])


def _sample(tensor: torch.Tensor) -> np.ndarray:
    return to_host(tensor.flatten()[:: max(1, tensor.numel() // _SAMPLE) | 1].double()).copy()
