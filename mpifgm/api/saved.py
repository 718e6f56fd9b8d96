"""What a checkpoint holds of a user's loop, beside the model."""

import io
import pickle
from typing import Any

import torch

from mpifgm.errors import Refusal
from mpifgm.records.checkpoints import Saveable
from mpifgm.runtime.site.checkpointing import read_tensors
from mpifgm.tensors import stored_shards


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
        torch.save((stored_shards.stored(part.state_dict()), part.load_state_dict.__name__), buffer)
        read_tensors(io.BytesIO(buffer.getvalue()))
    except (AttributeError, TypeError, pickle.PickleError) as error:
        raise Refusal(
            f"state[{name!r}] cannot be checkpointed. It needs state_dict() and load_state_dict(), with only "
            "tensors, numbers, text, lists and dicts inside."
        ) from error
