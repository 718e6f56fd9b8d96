"""Showing a launched script the shared model, except while it trains.

DDP promises that all ranks hold the same weights between two steps, however those are read. So each trained parameter
has two memories, and is pointed at one or the other. The *own* weights are the site's, from a forward pass until the
optimiser has stepped. The *shown* weights are a copy of the anchor.

Whatever the script changes in the shown weights is an *edit*, such as a mask or a loaded checkpoint. DDP needs every
rank to make the same edits, so nothing is sent for one: it is added to all of the site's copies when training goes on.
"""

import contextlib
import copy
from collections.abc import Collection, Iterator, Sequence

import torch

from mpifgm.compression.segments import State
from mpifgm.tensors.copies import Bucket, Copies
from mpifgm.tensors.devices import is_accelerator, to_host
from mpifgm.tensors.module import real


class Weights:
    def __init__(self, copies: Copies) -> None:
        self._copies, self._tensors = copies, copies.tensors
        self._shown: dict[int, torch.Tensor] = {}
        self._is_showing = True
        self._sizes: dict[Bucket, torch.Tensor] = {}  # These sum the edits of each part since the anchor last moved.
        self._last_sizes: dict[Bucket, torch.Tensor] = {}  # These were the sums when it last moved.
        self._earlier_sizes: dict[Bucket, torch.Tensor] = {}
        # A flush would undo the script's edits, so an edited tensor is not shown it. This is its anchor from before.
        self._held: dict[int, torch.Tensor] = {}
        self._before_the_flush: dict[int, list[float]] = {}
        self._is_loading = False
        self._own_lengths: Sequence[torch.Tensor] = ()

    def take_own(self) -> None:
        with self._copies.workplace():
            self._copies.notice_changes()
            was_showing = self._is_showing
            if self._is_showing:
                self._take_edits()
                self._point_at(self._tensors.own, self._in_place())
                self._is_showing = False
            if self._split_newcomers() or was_showing:
                self._own_lengths = self._measure_own()

    def show(self) -> None:
        if not self._is_showing:
            self._tensors.own |= {index: self._tensors.held(index).data for index in self._in_place()}
            self._point_at(self._shown, self._in_place())
            self._is_showing = True

    def before_loading(self) -> None:
        """What is loaded stands even if the model has held it before, and it will not be loaded at every batch."""
        self._before_the_flush, self._is_loading = {}, True

    def follow_the_anchor(self, but_for: Collection[int] = ()) -> None:
        indices = [index for index in self._shown if index not in but_for]
        with self._copies.workplace():
            if indices:
                torch._foreach_copy_([self._seen(i) for i in indices], [self._copies.anchor[i] for i in indices])
            self._forget_recent_edits()

    @contextlib.contextmanager
    def flushing(self) -> Iterator[None]:
        """The anchor moves in the midst of the script's own code, which has made its edits and will not again."""
        with self._copies.workplace():
            for index in {*self.edited(), *_edited_in(self._sizes)} - self._held.keys():
                self._held[index] = self._copies.anchor[index].clone()
            if self._is_showing:
                self._before_the_flush = self._summaries(self._shown.keys() - self._held) | self._before_the_flush
        yield
        self.follow_the_anchor(but_for=self._held)
        self._own_lengths = () if self._is_showing else self._measure_own()

    def edited(self) -> list[int]:
        """The tensors that differ from what they were shown. It waits for the device."""
        with self._copies.workplace():
            bases, shown = self._copies.anchor | self._held, {index: self._seen(index) for index in self._in_place()}
            return [i for i, values in shown.items() if not _are_equal(values, bases[i].to(values.dtype))]

    def are_replaced(self) -> bool:
        """Whether the script has put another model there, such as a moving average. A mask comes after every round."""
        return self._are_most(set(self.edited()) - _edited_in(self._last_sizes))

    def own_are_replaced(self) -> bool:
        """The same, if it did so in the midst of a batch, as when an epoch ends with gradients left over."""
        if self._is_showing:
            return False
        pairs = zip(self._shown, self._own_lengths, self._measure_own(), strict=True)
        return self._are_most([index for index, before, now in pairs if before != now.to(before.device)])

    def lengths(self) -> dict[int, float]:
        """Of each shared tensor. It waits for the device."""
        with self._copies.workplace():
            return {index: self._copies.anchor[index].norm().item() for index in self._shown}

    def kept_by_the_script(self) -> State:
        """Call this when the script has ended. The final model keeps these values, which its last edits have given."""
        with self._copies.workplace():
            if self.own_are_replaced():
                torch._foreach_copy_([self._seen(i) for i in self._shown], [self._live(i) for i in self._shown])
            self.show()
            self._undo_restoring()
            kept = {*self.edited(), *self._held, *_edited_in(self._sizes)} & set(self._in_place())
            return {index: to_host(self._tensors.widened(index, self._seen(index), copy=True)) for index in kept}

    def ever_edited(self) -> list[int]:
        return sorted(_edited_in(self._earlier_sizes))

    def _are_most(self, indices: Collection[int]) -> bool:
        layout = self._copies.layout
        return 2 * sum(layout[i].size for i in indices) > sum(layout[i].size for i in self._shown)

    def _live(self, index: int) -> torch.Tensor:
        return real(self._tensors.held(index))

    def _measure_own(self) -> Sequence[torch.Tensor]:
        return torch._foreach_norm([self._live(index) for index in self._shown]) if self._shown else ()

    def _forget_recent_edits(self) -> None:
        self._last_sizes = {} if self._is_loading else dict(self._sizes)
        for bucket in list(self._sizes):
            self._earlier_sizes[bucket] = self._sizes.pop(bucket) + self._earlier_sizes.get(bucket, 0)

    def _seen(self, index: int) -> torch.Tensor:
        """The script may have given the parameter other memory meanwhile."""
        if self._is_showing:
            self._shown[index] = self._tensors.held(index).data
        return real(self._shown[index])

    def _in_place(self) -> list[int]:
        """A parameter that the script has moved to another device, or given another type, is left as it is."""
        held, own = self._tensors.held, self._tensors.own
        return [index for index in self._shown if _kind_of(held(index)) == _kind_of(own[index])]

    def _point_at(self, memory: dict[int, torch.Tensor], indices: list[int]) -> None:
        for index in indices:
            self._tensors.held(index).data = memory[index]
        torch.clear_autocast_cache()

    def _split_newcomers(self) -> bool:
        if are_new := len(self._shown) < len(trained := self._copies.trained()):
            shown = {index: self._tensors.held(index).data for index in trained if index not in self._shown}
            # A deep copy keeps tensors in one block if they were, as cuDNN needs of a recurrent layer's.
            self._tensors.own |= copy.deepcopy(shown)
            self._shown |= shown
            self._point_at(self._tensors.own, list(shown))
        return are_new

    def _take_edits(self) -> None:
        copies = self._copies
        self._undo_restoring()
        indices = self._in_place() if is_accelerator(copies.device) else self.edited()
        bases, seen = copies.anchor | self._held, {index: self._seen(index) for index in indices}
        for bucket in copies.buckets(indices):
            base = bucket.gathered(bases)
            if bucket.is_narrow:
                base.copy_(base.to(self._tensors[bucket.parts[0].segment].dtype))
            # The edit is subtracted in reverse, as taking zero away changes no bit.
            torch._foreach_sub_(reverse := bucket.views(base), bucket.of(seen))
            for target in (copies.anchor, copies.reference, self._tensors):
                torch._foreach_sub_(bucket.of(target), reverse)
            self._sizes[bucket] = torch.stack(torch._foreach_norm(reverse)) + self._sizes.get(bucket, 0)
        if self._is_loading:
            self._forget_recent_edits()
        held, self._held, self._is_loading = list(self._held), {}, False
        if held:
            torch._foreach_copy_([self._seen(i) for i in held], [copies.anchor[i] for i in held])

    def _undo_restoring(self) -> None:
        """A script that puts back what it had copied before a flush means no edit by that."""
        before, self._before_the_flush = self._before_the_flush, {}
        for index, summary in self._summaries(before).items():
            if summary == before[index]:
                self._seen(index).copy_(self._copies.anchor[index])

    def _summaries(self, indices: Collection[int]) -> dict[int, list[float]]:
        rows = {index: self._seen(index).flatten() for index in indices}
        return {i: [part.sum(dtype=torch.float64).item() for part in (row, row[::3])] for i, row in rows.items()}


def _kind_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.dtype, tensor.shape


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    """On a CPU, numpy compares several times sooner."""
    if one.device.type == "cpu" and one.dtype == torch.float32:
        return bool((one.numpy() == other.numpy()).all())
    return torch.equal(one, other)


def _edited_in(sizes: dict[Bucket, torch.Tensor]) -> set[int]:
    pairs = (pair for bucket, own in sizes.items() for pair in zip(bucket.parts, own.tolist(), strict=True))
    return {part.segment for part, size in pairs if size}
