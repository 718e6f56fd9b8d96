"""A user's loop gives its optimiser more parameters. They start from the values of the first site to ask."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch

from mpifgm.compression.segments import Segment
from mpifgm.errors import RunError
from mpifgm.learning.base import SharedState
from mpifgm.messages import Message
from mpifgm.protocols.base import Note
from mpifgm.protocols.growth import Added
from mpifgm.tensors.devices import to_host


class Extensible(Protocol):
    def take_up_additions(self) -> list[tuple[Segment, torch.Tensor]]: ...
    def extend(self, segment: Segment, values: np.ndarray) -> None: ...


class SiteAdditions:
    def __init__(self, replica: Extensible) -> None:
        self._replica = replica
        self.wanted: tuple[int, ...] | None = None
        self._names: set[str] = set()

    def request(self) -> Message | None:
        """Takes up the new parameters that another site has announced, and asks for the rest."""
        if not (unknown := self._replica.take_up_additions()):
            return None
        self.wanted, self._names = (len(unknown),), {segment.name for segment, _ in unknown}
        return Added(tuple(segment for segment, _ in unknown), tuple(to_host(values) for _, values in unknown))

    def take(self, answer: Message) -> None:
        assert isinstance(answer, Added)
        for segment, values in zip(answer.segments, answer.values, strict=True):
            self._replica.extend(segment, values)
            self._names.discard(segment.name)
        self.wanted = (len(self._names),) if self._names else None


class SharedAdditions:
    planned_steps = 0

    def __init__(self, merger: SharedState) -> None:
        self._merger = merger

    def grant(self, request: Message) -> Iterator[tuple[Message, Note]]:
        assert isinstance(request, Added)
        merger, known = self._merger, {segment.name: segment for segment in self._merger.layout}
        new = []
        for segment, values in zip(request.segments, request.values, strict=True):
            if segment.name not in known:
                new.append((segment, values))
            elif segment.shape != known[segment.name].shape:
                raise RunError(f"the sites added the parameter {segment.name} in different shapes. Add the same ones.")
        if new:
            segments, arrays = zip(*new, strict=True)
            if merger.anchor is not None:
                merger.anchor |= {index: array.copy() for index, array in enumerate(arrays, len(merger.layout))}
            merger.layout = [*merger.layout, *segments]
            yield Added(segments, arrays), Note("growth", sum(segment.size for segment in segments))

    def after_round(self, batches: int) -> Iterator[tuple[Message, Note]]:
        return iter(())
