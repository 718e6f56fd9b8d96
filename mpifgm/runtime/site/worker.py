"""A site that the command line runs: it loads its own data, builds its own model, and trains."""

from pathlib import Path

import torch

from mpifgm.config import RunConfig
from mpifgm.data.base import Schema
from mpifgm.data.embedded import fetch_mnist
from mpifgm.data.source import Source
from mpifgm.data.stream import Concepts, Stream, held_out_batches
from mpifgm.errors import FINISHED, INTERRUPTED
from mpifgm.learning.build import build_learner
from mpifgm.learning.elm.learner import ElmLearner
from mpifgm.learning.learners import Learner
from mpifgm.learning.scoring import evaluate
from mpifgm.messages import COORDINATOR
from mpifgm.runtime import messages as m
from mpifgm.runtime import placement
from mpifgm.runtime.growth.elm import SiteElm
from mpifgm.runtime.initial import initial_module
from mpifgm.runtime.node import Steps
from mpifgm.runtime.site.node import SiteNode
from mpifgm.runtime.site.opening import open_site
from mpifgm.runtime.site.trainee import Trainee


def work(node: SiteNode, config: RunConfig, out: Path) -> Steps[int]:
    learner, stream, held_out = yield from _set_up(node, config)
    elm = SiteElm(learner) if isinstance(learner, ElmLearner) else None
    trainee = Trainee(out, learner.replica, learner.stateful, stream.examples, elm)
    if held_out:
        last_batch = (config.stop.batches or 1) - 1
        trainee.score_held_out = lambda: evaluate(learner.module, learner.loss, held_out_batches(held_out, last_batch))
    turns = yield from open_site(node, trainee)
    while (yield from turns.until_turn()):
        with node.timed("compute"):
            batch = stream.batch(node.batches)
            if batch is None:
                break
            if request := elm and elm.request(batch):
                turns.ask(request)
                continue
            shared = learner.score_shared(*batch) if config.evaluation.shared_prequential else None
            own = learner.train(*batch, node.batches, turns.quota, (config.seed, node.rank))
        turns.after_batch(own, shared)
        yield True
    finish = yield from turns.until_end()
    return FINISHED if finish.status == "finished" else INTERRUPTED


def _set_up(node: SiteNode, config: RunConfig) -> Steps[tuple[Learner, Stream, Concepts | None]]:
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
    return learner, stream, held_out
