"""The latest steps, from which a site that was away catches up."""

from collections import deque

import numpy as np

from mpifgm.compression.segments import Layout
from mpifgm.compression.update import Update


class Journal:
    """It keeps no more bytes than the model has, which is the other way to catch up."""

    def __init__(self) -> None:
        self.model_bytes = 0
        self._steps: deque[tuple[Update, int]] = deque()
        self._size = self._next_round = 0

    def keep_up_to(self, layout: Layout) -> None:
        self.model_bytes = sum(segment.size * np.dtype(segment.anchor_dtype).itemsize for segment in layout)

    def add(self, round: int, step: Update) -> None:
        self._next_round = round + 1
        if self.model_bytes:
            self._steps.append((step, size := step.nbytes + 1))
            self._size += size
        while self._size > self.model_bytes:
            self._size -= self._steps.popleft()[1]

    def since(self, round: int) -> tuple[Update, ...] | None:
        """None if it does not reach that far back."""
        skipped = len(self._steps) - (self._next_round - round)
        return tuple(step for step, _ in self._steps)[skipped:] if 0 <= skipped <= len(self._steps) else None
