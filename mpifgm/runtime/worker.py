"""A site that the command line runs: it loads its own data, builds its own model, and trains."""

from pathlib import Path

import torch

from mpifgm.config import RunConfig
from mpifgm.data.base import Schema
from mpifgm.data.embedded import fetch_mnist
from mpifgm.data.source import Source
from mpifgm.data.stream import Stream, held_out_batches
from mpifgm.errors import FINISHED, INTERRUPTED
from mpifgm.learning.learners import Learner, build_learner
from mpifgm.learning.scoring import evaluate
from mpifgm.messages import COORDINATOR
from mpifgm.runtime import messages as m
from mpifgm.runtime import placement
from mpifgm.runtime.node import Steps
from mpifgm.runtime.shared_model import initial_module
from mpifgm.runtime.site import SiteNode


def work(node: SiteNode, config: RunConfig, out: Path) -> Steps[int]:
    learner, stream = yield from _set_up(node, config, out)
    while (yield from node.until_turn()):
        with node.timed("compute"):
            batch = stream.batch(node.batches)
            if batch is None:
                break
            if widths := learner.widths_needed(*batch):
                node.ask_for_growth(*widths)
                continue
            shared = learner.score_shared(*batch) if config.evaluation.shared_prequential else None
            own = learner.train(*batch, node.batches, node.quota, (config.seed, node.rank))
        node.after_batch(own, shared)
        yield True
    finish = yield from node.until_end()
    return FINISHED if finish.status == "finished" else INTERRUPTED


def _set_up(node: SiteNode, config: RunConfig, out: Path) -> Steps[tuple[Learner, Stream]]:
    node.configure(config)
    place = yield from node.arrive()
    node.configure(config := config.with_drift_at(place.drift_at))
    device = placement.choose_device(config.device, place.local_rank)
    threads = placement.use_threads(config.threads, place.threads)
    node.about |= {"host": placement.arrival().host, "device": str(device), "threads": threads}
    if device.type == "cuda" and config.timing != "free":
        torch.backends.cudnn.deterministic = True

    if config.data.name == "mnist":
        fetch_mnist(config.data)
    source = Source(config.data, config.seed, node.rank, node.sites)
    node.send(COORDINATOR, m.Offer(source.summary()))
    schema = Schema.model_validate_json((yield from node.expect(m.Agreement)).schema)
    stream, held_out = source.stream(schema), source.held_out(schema)
    learner = build_learner(initial_module(config, schema).to(device), config.model, config.optimizer)
    learner.may_lag = node.may_lag
    if held_out:
        last_batch = (config.stop.batches or 1) - 1
        node.score_held_out = lambda: evaluate(learner.module, learner.loss, held_out_batches(held_out, last_batch))
    del source
    yield from node.open(out, learner.replica, learner.stateful, stream.examples, leads=False)
    return learner, stream
