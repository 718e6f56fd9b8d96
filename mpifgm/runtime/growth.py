"""Models that gain values during a run, at a site and at rank 0. Their messages travel as mail.

A site trains nothing until it has what it `wanted`. Rank 0's methods yield what to tell all sites, and what to log.
"""

import math
from collections.abc import Callable, Iterator

from mpifgm.data.base import Batch
from mpifgm.errors import Refusal, RunError
from mpifgm.learning.elm import ELM, check_widths
from mpifgm.learning.learners import ElmLearner
from mpifgm.messages import Message
from mpifgm.protocols.base import Note
from mpifgm.runtime.messages import Added, Growth, Wider
from mpifgm.runtime.shared_model import SharedModel, SharedState
from mpifgm.tensors.copies import Copies
from mpifgm.tensors.devices import to_host


class SiteAdditions:
    """A user's loop gives its optimiser more parameters. They start from the values of the first site to ask."""

    is_saved_meanwhile = False  # The optimiser has parameters that a resumed script would not have yet.

    def __init__(self, copies: Copies, has_several_ranks: bool) -> None:
        self._copies, self._has_several_ranks = copies, has_several_ranks
        self.wanted: tuple[int, ...] | None = None
        self._names: set[str] = set()

    def request(self) -> Message | None:
        """Takes up the new parameters that another site has announced, and asks for the rest."""
        if self._has_several_ranks:
            for slot in self._copies.tensors.additions():
                raise Refusal(f"The parameter {slot.name} was added in a site of several ranks. Add it before join.")
            return None
        if not (unknown := self._copies.take_up_additions()):
            return None
        self.wanted, self._names = (len(unknown),), {segment.name for segment, _ in unknown}
        return Added(tuple(segment for segment, _ in unknown), tuple(to_host(values) for _, values in unknown))

    def take(self, answer: Message) -> None:
        assert isinstance(answer, Added)
        for segment, values in zip(answer.segments, answer.values, strict=True):
            if self._has_several_ranks:
                raise Refusal(
                    f"Another site added {segment.name}, which a site of several ranks cannot. Add it before join."
                )
            self._copies.extend(segment, values)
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


class SiteElm:
    """An ELM gains features and classes as the sites meet them, and hidden nodes by `model.grow_at`."""

    is_saved_meanwhile = True

    def __init__(self, learner: ElmLearner, next_batch: Callable[[], Batch | None]) -> None:
        self._learner, self._elm, self._next_batch = learner, learner.module, next_batch
        self.wanted: tuple[int, ...] | None = None  # features and classes

    def request(self) -> Message | None:
        """What to ask rank 0 for, if the model cannot take its next batch."""
        if not (batch := self._next_batch()):
            return None
        widths = math.prod(batch[0].shape[1:]), max(batch[1].tolist()) + 1
        if self._elm.can_take(*widths):
            return None
        check_widths(*widths)
        self.wanted = widths
        return Wider(*widths)

    def take(self, answer: Message) -> None:
        self._elm.grow(*answer.fields())
        self._learner.replica.reshape()
        if self.wanted and self._elm.can_take(*self.wanted):
            self.wanted = None


class SharedElm:
    def __init__(self, model: SharedModel, merger: SharedState) -> None:
        assert isinstance(model.module, ELM)
        self._model, self._elm, self._merger = model, model.module, merger
        self._plan, self.planned_steps = sorted(model.config.model.grow_at), 0

    def grant(self, request: Message) -> Iterator[tuple[Message, Note]]:
        features, classes = request.fields()
        check_widths(features, classes)
        if not self._elm.can_take(features, classes):
            yield self._grow(features, classes, 0)

    def after_round(self, batches: int) -> Iterator[tuple[Message, Note]]:
        while self.planned_steps < len(self._plan) and self._plan[self.planned_steps][0] <= batches:
            self.planned_steps += 1
            yield self._grow(0, 0, self._plan[self.planned_steps - 1][1])

    def _grow(self, features: int, classes: int, nodes: int) -> tuple[Message, Note]:
        assert self._merger.anchor
        self._model.show(self._merger.anchor)
        growth = Growth(max(classes, self._elm.beta.shape[1]), *self._elm.draw(features, nodes))
        self._elm.grow(*growth.fields())
        state = self._model.state()
        self._merger.reshape(self._model.tensors.layout, state)
        return growth, Note("growth", nodes)
