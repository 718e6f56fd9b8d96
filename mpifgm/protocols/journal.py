"""The latest steps, from which a site that was away catches up."""

from collections import deque

from mpifgm.compression.packed import Packed, size_of


class Journal:
    """It keeps no more bytes than the model has, which is the other way to catch up."""

    def __init__(self, model_bytes: int = 0) -> None:
        self.model_bytes = model_bytes
        self._steps: deque[tuple[Packed, int]] = deque()
        self._size = self._next_round = 0

    def add(self, round: int, step: Packed) -> None:
        self._next_round = round + 1
        if self.model_bytes:
            self._steps.append((step, size := size_of(step) + 1))
            self._size += size
        while self._size > self.model_bytes:
            self._size -= self._steps.popleft()[1]

    def since(self, round: int) -> tuple[Packed, ...] | None:
        """None if it does not reach that far back."""
        skipped = len(self._steps) - (self._next_round - round)
        return tuple(step for step, _ in self._steps)[skipped:] if 0 <= skipped <= len(self._steps) else None
