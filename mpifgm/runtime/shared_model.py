"""The module that every rank builds alike, so that nobody has to send it, and rank 0's own. A user's loop has none."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn

from mpifgm.compression.segments import State, local_segments
from mpifgm.config import RunConfig
from mpifgm.data import base
from mpifgm.data.base import Schema
from mpifgm.data.source import Source
from mpifgm.data.stream import concept_at, held_out_batches
from mpifgm.learning.elm import Solver, SumReplica
from mpifgm.learning.learners import build_learner, build_module
from mpifgm.learning.score import Score
from mpifgm.learning.scoring import Tally, evaluate, loss_for
from mpifgm.learning.storage import LEFT_OUT, digest_of_tensors, left_out, load_into, write_model
from mpifgm.sync.averager import Averager
from mpifgm.tensors.module import Tensors

SharedState = Averager | Solver  # Its `anchor` is None where rank 0 was never given the weights.


def initial_module(config: RunConfig, schema: Schema) -> nn.Module:
    """A model that grows starts with the classes of the first concept, and finds the others in its data."""
    first = concept_at(0, config.data, len(schema.classes), config.seed).classes
    outputs = len(first) if first and config.model.grows else schema.outputs
    return build_module(config.model, schema.shape, outputs, bool(schema.classes), config.seed)


def starting_module(config: RunConfig, schema: Schema, site: int = 0) -> nn.Module:
    """The same, with the weights of `model.init` if there are any."""
    module = initial_module(config, schema)
    if config.model.init:
        load_into(module, config.model.init, config.rules, site, schema)
    return module


class SharedModel:
    def __init__(self, config: RunConfig, schema: Schema, source: Source) -> None:
        self.config, self.schema = config, schema
        self.module = initial_module(config, schema)
        self.tensors = Tensors(self.module, config.rules)
        self._as_built = self.tensors.frozen_digests() if config.save == "trained" and not config.model.grows else {}
        if config.model.init:  # Its frozen parameters are not as built, so the file will hold them.
            load_into(self.module, config.model.init, config.rules, 0, schema)
        self.held_out = None if config.sites_score else source.held_out(schema)
        self._warm_up_stream = source.stream(schema) if config.data.warmup else None
        self._loss = loss_for(config.model)
        self._thread = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),))
        self._running: Future[Score] | None = None

    def remarks(self) -> list[str]:
        """What was made of the data, where a user might not expect it."""
        schema, remarks = self.schema, self.schema.remarks()
        remarks += base.doubts_of_classes(dict(zip(schema.classes, schema.class_counts, strict=False)))
        if schema.label and not self.config.data.label:
            task = f"{len(schema.classes)} classes" if schema.classes else "regression"
            return [f"learning the last column, {schema.label!r} ({task}); data.label names another", *remarks]
        return remarks

    def state(self) -> State:
        """The module's weights, which from here on it shares with the caller."""
        state = dict(enumerate(self.tensors.arrays()))
        self.tensors.share(state)
        return state

    def warm_up(self, merger: SharedState) -> None:
        """Train on `data.warmup` examples, and make the result the merger's anchor."""
        stream, self._warm_up_stream = self._warm_up_stream, None
        if stream is None:
            return
        config = self.config
        learner = build_learner(self.module, config.model, config.optimizer, config.rules)
        number, left = 0, config.data.warmup
        while left > 0 and (batch := stream.batch(number)):
            x, y = (part[:left] for part in batch)
            learner.train(x, y, number, None, (config.seed, 0))
            number, left = number + 1, left - len(y)
        if isinstance(learner.replica, SumReplica):
            merger.add(learner.replica.take_sums())
            merger.step(1, final=True)
        else:
            self.module.zero_grad()
            merger.anchor = self.state()

    def show(self, state: State) -> None:
        if self._running:
            self._running.exception()  # wait: the evaluation is using the module
        self.tensors.share(state)

    def evaluate(self, state: State, position: int, in_background: bool, tally: Tally | None = None) -> Future[Score]:
        """Scores a snapshot of `state` on the held-out data of the concept at `position`."""
        assert self.held_out
        self.show({index: values.copy() for index, values in state.items()} if in_background else state)
        batches = held_out_batches(self.held_out, position)
        self._running = self._thread.submit(evaluate, self.module, self._loss, batches, tally)
        if not in_background:
            self._running.exception()
        return self._running

    def save(self, state: State, path: Path) -> None:
        self.show(state)
        untrained = self.tensors.still_as(self._as_built) | local_segments(self.tensors.layout)
        tensors = self.tensors.for_the_file(untrained)
        notes = {LEFT_OUT: digest_of_tensors(left_out(self.module, tensors))} if untrained else {}
        write_model(tensors, path, schema=self.schema.as_text(), **notes)
