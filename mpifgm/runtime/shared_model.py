"""Rank 0's own module: it is warmed up, grown, evaluated and saved there. A user's loop has none."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mpifgm.compression.segments import State
from mpifgm.config import RunConfig
from mpifgm.data.base import Schema
from mpifgm.data.concepts import concept_at
from mpifgm.data.source import Source
from mpifgm.data.stream import held_out_batches
from mpifgm.learning.elm import check_widths
from mpifgm.learning.learners import build_learner, build_module
from mpifgm.learning.scoring import Score, evaluate, loss_for
from mpifgm.learning.storage import MODEL_FILE, write_model
from mpifgm.learning.tensors import Tensors
from mpifgm.protocols.growth import Growth
from mpifgm.records.files import replacing


def initial_module(config: RunConfig, schema: Schema) -> nn.Module:
    """An ELM starts with the classes of the first concept, and finds the others in its data."""
    first = concept_at(0, config.data, len(schema.classes), config.seed).classes
    outputs = len(first) if first and config.model.name == "elm" else schema.outputs
    return build_module(config.model, schema.shape, outputs, bool(schema.classes), config.seed)


class SharedModel:
    def __init__(self, config: RunConfig, schema: Schema, source: Source) -> None:
        self.config, self.schema = config, schema
        self.module: Any = initial_module(config, schema)
        self.tensors = Tensors(self.module)
        self.held_out = source.held_out(schema)
        self._warm_up_stream = source.stream(schema) if config.data.warmup else None
        self._loss = loss_for(config.model)
        self._thread = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),))
        self._running: Future[Score] | None = None

    def state(self) -> State:
        """The module's weights, which from here on it shares with the caller."""
        state = dict(enumerate(self.tensors.arrays()))
        self.tensors.share(state)
        return state

    def warm_up(self, merger: Any) -> None:
        """Train on `data.warmup` examples, and make the result the merger's anchor."""
        stream, self._warm_up_stream = self._warm_up_stream, None
        if stream is None:
            return
        config = self.config
        learner = build_learner(self.module, config.model, config.optimizer)
        number, left = 0, config.data.warmup
        while left > 0 and (batch := stream.batch(number)):
            x, y = (part[:left] for part in batch)
            learner.train(x, y, number, None, (config.seed, 0))
            number, left = number + 1, left - len(y)
        if config.model.sums_exactly:
            merger.fold(learner.replica.capture().packed)
            merger.step(1, final=True)
        else:
            self.module.zero_grad()
            merger.anchor = self.state()

    def grow(self, merger: Any, features: int, classes: int, nodes: int) -> Growth | None:
        """Widen the module and the merger; None if they are wide enough."""
        check_widths(features, classes)
        self.show(merger.anchor)
        if features <= len(self.module.A) and classes <= self.module.beta.shape[1] and not nodes:
            return None
        growth = Growth(max(classes, self.module.beta.shape[1]), *self.module.draw(features, nodes))
        self.module.grow(*growth.fields())
        state = self.state()
        merger.reshape(self.tensors.layout, state)
        return growth

    def show(self, state: State) -> None:
        if self._running:
            self._running.exception()  # wait: the evaluation is using the module
        self.tensors.share(state)

    def evaluate(self, state: State, position: int, in_background: bool) -> Future[Score]:
        """Scores a snapshot of `state` on the held-out data of the concept at `position`."""
        assert self.held_out
        self.show({index: values.copy() for index, values in state.items()} if in_background else state)
        batches = held_out_batches(self.held_out, position)
        self._running = self._thread.submit(evaluate, self.module, self._loss, batches)
        if not in_background:
            self._running.exception()
        return self._running

    def save(self, state: State, out: Path) -> None:
        self.show(state)
        with replacing(out / MODEL_FILE) as draft:
            write_model(self.module, draft, schema=self.schema.model_dump_json())
