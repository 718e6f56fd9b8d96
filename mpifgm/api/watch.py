"""Noticing weights that the script loads between two batches, or that change when no batch is counted."""

import time
from collections.abc import Collection

import torch

from mpifgm.errors import RunError
from mpifgm.tensors.devices import is_accelerator, spread
from mpifgm.tensors.module import Tensors, local

_SAMPLE, _SMALL_SAMPLE = 256, 16  # of the largest parameter, and of each other one
_CHECK_SECONDS, _MOST_MOVES = 2.0, 3  # SAM moves the weights twice in one batch.
_PATIENCE_SECONDS, _MOST_WRITES = 20.0, 8
_FIRST_BATCHES = 4  # in which a loop shows whether it edits its weights after every step, as by clipping them
_BEYOND_THE_USUAL = 3  # An edit that is this many times the recurring one is a load.
# An edit of up to a round's steps is sent as training is. One that keeps a constraint may also have a round to undo.
_BEYOND_TRAINING, _BEYOND_A_CONSTRAINT = 8, 32

_UNCOUNTED = (
    "its weights change, but no batch is counted, so the sites cannot synchronise. Give join every optimiser that "
    "steps, or give it none and call site.step() after each batch."
)


class Watch:
    """It keeps a sample of the trained parameters. Only `from_afar` may be called from another thread."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._crossings = self._edits = self._forwards = 0
        self._before_the_step: torch.Tensor | None = None
        self._usual_edit, self._was_large = 0.0, False
        self._choose()
        self.remember()

    def remember(self) -> None:
        if not self._weights.requires_grad or self._views[:1] and self._views[0].device != self._weights.device:
            self._choose()
        self._sample, self._version = self._values(), self._writes()
        self._checked_at, self._moves = time.monotonic(), 0
        self._versions_seen: set[int] = set()

    def after_step(self) -> None:
        self._before_the_step = self._sample
        self.remember()

    def after_our_work(self) -> None:
        if self._writes() != self._version:
            self.remember()
        self._checked_at = time.monotonic()

    def was_replaced(self, edited: Collection[int] = ()) -> bool:
        """Since the last step, and not by a recurring edit. It waits for the device.

        An edit that follows a round may be far larger than usual, so tensors that are not `edited` decide if they can.
        """
        if edited and set(self._indices) - set(edited):
            return bool(self.edited(edited))
        return self._differs() if self._edits < 2 else self._distance() > _BEYOND_THE_USUAL * self._usual_edit

    def edited(self, recurring: Collection[int]) -> list[int]:
        """The other tensors that have changed since the last step. It waits for the device."""
        sizes = [len(self._sample) - sum(map(len, self._views)), *map(len, self._views)]
        changes = (self._values().cpu() != self._sample.cpu()).split(sizes)
        return sorted({i for i, change in zip(self._indices, changes, strict=True) if change.any()} - set(recurring))

    def has_loaded(self) -> bool:
        """Call this between two batches. It waits for an accelerator only if torch has counted a write."""
        self._crossings += 1
        is_early, recurs = self._crossings <= _FIRST_BATCHES, self._edits >= 2
        was_large, self._was_large = self._was_large, False
        if not is_early and is_accelerator(self._weights.device) and (recurs or self._writes() == self._version):
            return was_large
        if not self._differs():
            return was_large
        edit, before = self._distance(), self._before_the_step
        if is_early:
            self._edits, self._usual_edit = self._edits + 1, edit
        is_comparable = before is not None and before.shape == self._sample.shape
        step = float((self._sample - before.to(self._sample)).norm()) if before is not None and is_comparable else 0.0
        if recurs or (is_early and self._edits > 1):
            return edit > max(_BEYOND_A_CONSTRAINT * step, _BEYOND_THE_USUAL * self._usual_edit)
        if is_early and self._crossings > 1:  # The next batch shows whether this edit recurs.
            self._was_large = edit > _BEYOND_TRAINING * step
            return False
        return edit > _BEYOND_TRAINING * step

    # The next three are for a site that has yet to count its first batch.

    def within_a_batch(self) -> None:
        self._forwards += 1
        if time.monotonic() - self._checked_at > _CHECK_SECONDS:
            self._checked_at = time.monotonic()
            self._moves += self._differs()
            self._sample = self._values()
            if self._moves > _MOST_MOVES:
                raise RunError(_UNCOUNTED)

    def from_afar(self) -> None:
        """Reads only torch's count of the writes to the parameter."""
        if time.monotonic() - self._checked_at > _PATIENCE_SECONDS:
            self._versions_seen.add(self._weights._version)
            if len(self._versions_seen) > _MOST_WRITES:
                raise RunError(_UNCOUNTED)

    def at_the_end(self) -> None:
        has_trained = self._forwards or self._writes() - self._version > _MOST_WRITES * len(self._watched)
        if has_trained and (self._moves or self._differs()):
            raise RunError(_UNCOUNTED)

    def _writes(self) -> int:
        return sum(tensor._version for tensor in self._watched)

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
        self._watched = [self._weights, *map(held, others)]
        self._indices, self._views = [largest, *others], [spread(self._tensors[i], _SMALL_SAMPLE) for i in others]

    def _values(self) -> torch.Tensor:
        return torch.cat([spread(local(self._weights), _SAMPLE), *self._views])

    def _distance(self) -> float:
        return float((self._values() - self._sample.to(self._weights.device)).norm())

    def _differs(self) -> bool:
        return not torch.equal(self._values(), self._sample.to(self._weights.device))
