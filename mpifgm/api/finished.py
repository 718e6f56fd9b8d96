"""A script that is run again after its run has finished. It gets the final model, and goes on after its block."""

from collections.abc import Callable

import numpy as np
import torch
from safetensors.torch import load

from mpifgm.api.loop import Alone
from mpifgm.config import StopConfig
from mpifgm.errors import Refusal
from mpifgm.tensors.copies import Copies
from mpifgm.tensors.module import plain_name


class Finished(Alone):
    """The block ends at its first batch."""

    def __init__(self, copies: Copies, file: np.ndarray, steps: int) -> None:
        super().__init__(StopConfig())
        self._copies, self._saved, self.steps = copies, load(file.tobytes()), steps
        self.stop()
        self._load()

    def close(self, error: BaseException | None, last_hooks: Callable[[], None] | None = None) -> None:
        """A framework trains one batch before it obeys, and a script may load other weights as its last act."""
        self._load()

    @torch.no_grad()
    def _load(self) -> None:
        tensors, shard = self._copies.tensors, self._copies.shard
        tensors.reshard()
        for index, segment in enumerate(shard.whole_layout):
            if (values := self._saved.get(plain_name(segment.name))) is None:
                continue
            values = torch.view_as_real(values) if values.is_complex() else values
            if segment.is_trained and values.shape != segment.shape:
                raise Refusal(f"The run has finished, with another shape of {segment.name}. Choose another out.")
            tensors.write(index, shard.own_part(index, values))
