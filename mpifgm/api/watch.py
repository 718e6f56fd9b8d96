"""A safety net: noticing weights that change when no batch is counted, or between two batches."""

import time
from collections.abc import Collection

import torch

from mpifgm.runtime.node import say
from mpifgm.tensors.module import Tensors, local

_SAMPLE, _SMALL_SAMPLE = 256, 16  # of the largest parameter, and of each other one
_PATIENCE_SECONDS = 2.0
_FIRST_BATCHES = 4  # in which a loop shows whether it edits its weights after every step, as by clipping them
_BEYOND_HABIT = 3  # times such an edit's size

_UNCOUNTED = (
    "the weights change, but no batch is counted, so the sites do not synchronise. Give join every optimiser that "
    "steps, or give it none and call site.step() after each batch"
)
_REPLACED = (
    "the script changed the weights between two batches. That counts as training, of which a compressed round passes "
    "on only a part; load weights before join, or as the block's last act"
)


class Watch:
    """It keeps a sample of the trained parameters. Only `from_afar` may be called from another thread."""

    def __init__(self, tensors: Tensors, lossy: bool) -> None:
        self._tensors, self._lossy = tensors, lossy
        self._said: set[str] = set()
        self._crossings = self._edits = 0
        self._habit = 0.0
        self._choose()
        self.remember()

    def remember(self) -> None:
        if not self._weights.requires_grad or self._views[:1] and self._views[0].device != self._weights.device:
            self._choose()
        self._sample, self._version = self._values(), self._weights._version
        self._looked_at, self._moves = time.monotonic(), 0
        self._versions_seen: set[int] = set()

    def after_our_work(self) -> None:
        if self._weights._version != self._version:
            self.remember()
        self._looked_at = time.monotonic()

    def was_replaced(self, edited: Collection[int] = ()) -> bool:
        """Since the last step, and not by habit. It waits for the device.

        An edit that follows a round may be far larger than usual, so tensors that are not `edited` decide if they can.
        """
        if edited and set(self._indices) - set(edited):
            sizes = [len(self._sample) - sum(map(len, self._views)), *map(len, self._views)]
            pairs = zip(self._indices, self._values().split(sizes), self._sample.split(sizes), strict=True)
            return any(
                not torch.equal(now, before.to(now.device)) for index, now, before in pairs if index not in edited
            )
        return self._differs() if self._edits < 2 else self._distance() > _BEYOND_HABIT * self._habit

    def between_batches(self) -> None:
        self._crossings += 1
        if self._crossings <= _FIRST_BATCHES:
            edited = self._differs()
            self._edits += edited
            self._habit = self._distance() if edited else self._habit
            if edited and self._crossings == 1 and self._lossy:
                self._say(_REPLACED)
        elif self._lossy and self._edits < 2 and self._weights._version != self._version and self._differs():
            self._say(_REPLACED)

    def within_a_batch(self) -> None:
        """One move is no fault: SAM makes one in every batch."""
        if time.monotonic() - self._looked_at > _PATIENCE_SECONDS and _UNCOUNTED not in self._said:
            self._looked_at = time.monotonic()
            self._moves += self._differs()
            self._sample = self._values()
            if self._moves > 1:
                self._say(_UNCOUNTED)

    def from_afar(self) -> None:
        """Reads only torch's count of the writes to the parameter."""
        if time.monotonic() - self._looked_at > _PATIENCE_SECONDS and _UNCOUNTED not in self._said:
            self._versions_seen.add(self._weights._version)
            if len(self._versions_seen) > 8:
                self._say(_UNCOUNTED)

    def at_the_end(self, steps: int) -> None:
        if not steps and (self._moves or self._differs()):
            self._say(_UNCOUNTED)

    def _choose(self) -> None:
        """The largest that is trained; an embedding only if there is nothing else, as most of its rows lie still."""
        layout, held = self._tensors.layout, self._tensors.held
        merits = {
            index: (held(index).requires_grad, not segment.embedding, held(index).is_contiguous(), segment.size)
            for index, segment in enumerate(layout)
            if segment.is_trained
        }
        self._weights = held(largest := max(merits, key=merits.__getitem__))
        others = [i for i, merit in merits.items() if merit[0] and merit[2] and held(i).device == self._weights.device]
        self._indices, self._views = [largest, *others], [spread(self._tensors[i], _SMALL_SAMPLE) for i in others]

    def _values(self) -> torch.Tensor:
        return torch.cat([spread(local(self._weights), _SAMPLE), *self._views])

    def _distance(self) -> float:
        return float((self._values() - self._sample.to(self._weights.device)).norm())

    def _differs(self) -> bool:
        return not torch.equal(self._values(), self._sample.to(self._weights.device))

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            say(f"warning: {text}")


def spread(values: torch.Tensor, count: int) -> torch.Tensor:
    return values.reshape(-1)[:: max(1, values.numel() // count) | 1]
