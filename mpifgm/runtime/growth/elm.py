"""An ELM gains features and classes as the sites meet them, and hidden nodes by `model.grow_at`."""

import math
from collections.abc import Iterator

from mpifgm.data.base import Batch
from mpifgm.learning.base import SharedState
from mpifgm.learning.elm.learner import ElmLearner
from mpifgm.learning.elm.model import ELM, check_widths
from mpifgm.messages import Message
from mpifgm.protocols.base import Note
from mpifgm.protocols.growth import Growth, Wider
from mpifgm.runtime.shared_model import SharedModel


class SiteElm:
    def __init__(self, learner: ElmLearner) -> None:
        self._learner, self._elm = learner, learner.module
        self.wanted: tuple[int, ...] | None = None  # features and classes

    def request(self, batch: Batch) -> Message | None:
        """What to ask rank 0 for, if the model cannot take this batch."""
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
