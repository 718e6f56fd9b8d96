"""A site that the command line runs: it loads its own data, builds its own model, and trains."""

import tomllib
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

from mpifgm import config as configs
from mpifgm.config import RunConfig
from mpifgm.data.base import Schema
from mpifgm.data.embedded import fetch_mnist
from mpifgm.data.source import Source
from mpifgm.data.stream import Concepts, held_out_batches
from mpifgm.errors import FINISHED, INTERRUPTED
from mpifgm.learning.build import build_learner
from mpifgm.learning.elm.learner import ElmLearner
from mpifgm.learning.learners import Learner
from mpifgm.learning.scoring import Score, evaluate, weighted_loss
from mpifgm.learning.tally import Tally
from mpifgm.runtime import messages as m
from mpifgm.runtime import placement
from mpifgm.runtime.growth.elm import SiteElm
from mpifgm.runtime.initial import initial_module
from mpifgm.runtime.loading import attentively
from mpifgm.runtime.node import Steps
from mpifgm.runtime.site.crew.group import Crew
from mpifgm.runtime.site.crew.member import Exit, Member
from mpifgm.runtime.site.crew.replicas import Mirrored
from mpifgm.runtime.site.node import SiteNode
from mpifgm.runtime.site.trainee import Trainee
from mpifgm.runtime.site.visiting.visit import open_any


def work(node: SiteNode, config: RunConfig, out: Path) -> Steps[int]:
    config, source, schema = yield from _agree(node, config)
    with attentively(node, speaks=node.rank == 1 or node.dials_in):
        stream, held_out = source.stream(schema, 0, node.ranks), source.held_out(schema)
    learner = _learner(config, schema, torch.device(node.about["device"]), node.crew)
    if node.crew and node.ranks > 1:
        learner.replica = Mirrored(learner.replica.tensors, node.crew)
    learner.may_lag = node.may_lag
    elm = SiteElm(learner) if isinstance(learner, ElmLearner) else None
    trainee = Trainee(out, learner.replica, learner.stateful, stream.examples, elm)
    if held_out:
        trainee.score_held_out = lambda: _scored(learner, held_out, (config.stop.batches or 1) - 1)
    if validation := source.validation(schema):
        trainee.validate = lambda: learner.score_shared(held_out_batches(validation, 0), learner.trained_loss)
    del source
    turns = yield from open_any(node, trainee)
    while (yield from turns.until_turn()):
        with node.timed("compute"):
            batch = stream.batch(node.batches)
            if batch is None:
                break
            if request := elm and elm.request(batch):
                turns.ask(request)
                continue
            shared = learner.score_shared([batch], learner.loss) if config.evaluation.shared_prequential else None
            own = learner.train(*batch, node.batches, turns.quota, (config.seed, node.rank))
        turns.after_batch(own, shared)
        yield True
    finish = yield from turns.until_end()
    return FINISHED if finish.status == "finished" else INTERRUPTED


def assist(crew: Crew, out: Path, exit: Exit) -> int:
    """The same at a rank that does not speak for its site."""
    table, agreed, sites = crew.hear()
    config, schema, post = configs.validate(tomllib.loads(table)), Schema.model_validate_json(agreed), crew.post
    placement.use_threads(config.threads, post.threads)
    stream = _source(config, post.site, sites).stream(schema, crew.rank, crew.size)
    learner = _learner(config, schema, placement.choose_device(config.device, post.local_rank), crew)
    learner.may_lag = config.timing == "free"
    member = Member(crew, Trainee(out, learner.replica, learner.stateful), exit)
    while member.cross() and (batch := stream.batch(member.batches)):
        member.after_batch(learner.train(*batch, member.batches, member.quota, (config.seed, post.site, crew.rank)))
    return member.until_end()


def _agree(node: SiteNode, config: RunConfig) -> Steps[tuple[RunConfig, Source, Schema]]:
    node.configure(config)
    place = yield from node.arrive()
    node.configure(config := config.with_drift_at(place.drift_at).in_format(place.format))
    device = placement.choose_device(config.device, place.local_rank)
    threads = placement.use_threads(config.threads, place.threads)
    node.about |= {"host": placement.arrival().host, "device": str(device), "threads": threads}

    if config.data.name == "mnist":
        fetch_mnist(config.data)
    with attentively(node, speaks=node.rank == 1 or node.dials_in):
        source = _source(config, node.rank, node.sites)
        node.introduce(m.Offer(source.summary()))
    agreed = (yield from node.expect(m.Agreement)).schema
    node.tell_crew(config.toml(), agreed, node.sites)
    return config, source, Schema.model_validate_json(agreed)


def _source(config: RunConfig, site: int, sites: int) -> Source:
    validates = config.can_validate and config.data.drift == "none"
    return Source(config.data, config.seed, site, sites, validates)


def _scored(learner: Learner, held_out: Concepts, position: int) -> tuple[Score, Tally]:
    tally = Tally(held_out.schema, stays_here=False)
    return evaluate(learner.module, learner.loss, held_out_batches(held_out, position), tally), tally


def _learner(config: RunConfig, schema: Schema, device: torch.device, crew: Crew | None) -> Learner:
    if device.type == "cuda" and config.timing != "free":
        torch.backends.cudnn.deterministic = True
    learner = build_learner(initial_module(config, schema).to(device), config.model, config.optimizer)
    learner.trained_loss = weighted_loss(config.data, schema, device) or learner.loss
    if crew and crew.size > 1:
        learner.trained = DistributedDataParallel(learner.module, find_unused_parameters=":" in config.model.name)
    return learner
