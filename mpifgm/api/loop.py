"""What a user's loop needs of a run, and the loops of a script that has no run to take part in."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from safetensors.torch import load

from mpifgm.config import StopConfig
from mpifgm.errors import Refusal
from mpifgm.tensors.copies import Copies
from mpifgm.tensors.module import plain_name

Number = float | torch.Tensor


class Batches:
    def begin_batch(self) -> bool:
        """False once the loop is to end. Within a batch it does nothing."""
        raise NotImplementedError

    def end_batch(self, steps: int = 1) -> None:
        raise NotImplementedError

    def part_of_a_batch(self) -> None:
        """One of several optimisers has stepped."""

    def busy_elsewhere(self) -> None:
        """The script does something other than train."""


class Loop(Batches):
    """As it stands, it has no other sites to meet, and no log."""

    steps: int

    @property
    def interrupted(self) -> bool:
        return False

    def shared(self, keep_edits: bool = False) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Waits for every site that still trains. Inside, all hold the shared model of the same round."""
        self.mean([], 1.0)
        yield

    def log(self, values: Mapping[str, Number]) -> None:
        pass

    def mean(self, values: Sequence[float], weight: float) -> Sequence[float]:
        return values

    def stop(self) -> None:
        raise NotImplementedError

    def close(self, error: BaseException | None, last_hooks: Callable[[], None] | None = None) -> None:
        """Ends the process, if the run did not finish and `error` is not the script's own.

        A run calls `last_hooks` on the final model, and all sites then get the mean of what those leave there.
        """


class Alone(Loop):
    """It obeys the `stop` keys."""

    def __init__(self, limits: StopConfig) -> None:
        self.steps, self._last_step = 0, limits.batches or math.inf
        self._deadline = time.monotonic() + (limits.seconds or math.inf)

    def begin_batch(self) -> bool:
        return self.steps < self._last_step

    def end_batch(self, steps: int = 1) -> None:
        self.steps += steps
        if time.monotonic() >= self._deadline:
            self.stop()

    def stop(self) -> None:
        self._last_step = 0


class Finished(Alone):
    """A script that is run again after its run has finished. It gets the final model, and goes on after its block.

    The block ends at its first batch.
    """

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
