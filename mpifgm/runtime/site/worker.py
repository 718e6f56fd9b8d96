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
from mpifgm.runtime.node import Work, say
from mpifgm.runtime.site.dialling.session import open_session
from mpifgm.runtime.site.group.collectives import SiteGroup
from mpifgm.runtime.site.group.follower import Exit, Follower
from mpifgm.runtime.site.group.replicas import Mirrored
from mpifgm.runtime.site.node import SiteNode
from mpifgm.runtime.site.workload import Workload
from mpifgm.tensors.rules import Rules


def work(node: SiteNode, config: RunConfig, out: Path) -> Work[int]:
    config, source, schema = yield from _agree(node, config)
    with attentively(node, speaks=node.rank == 1 or node.dials_in):
        stream, held_out = source.stream(schema, 0, node.ranks), source.held_out(schema)
    learner = _learner(config, schema, torch.device(node.about["device"]), node.site_group)
    if node.site_group and node.ranks > 1:
        learner.replica = Mirrored(learner.replica.tensors, node.site_group)
    learner.may_lag = node.may_lag
    elm = SiteElm(learner) if isinstance(learner, ElmLearner) else None
    workload = Workload(out, learner.replica, learner.stateful, stream.examples, elm)
    if held_out:
        workload.score_held_out = lambda: _scored(learner, held_out, (config.stop.batches or 1) - 1)
    if validation := source.validation(schema):
        workload.validate = lambda: learner.score_shared(held_out_batches(validation, 0), learner.trained_loss)
    del source
    runner = yield from open_session(node, workload)
    while (yield from runner.until_turn()):
        with node.timed("compute"):
            batch = stream.batch(node.batches)
            if batch is None:
                break
            if request := elm and elm.request(batch):
                runner.ask(request)
                continue
            shared = learner.score_shared([batch], learner.loss) if config.evaluation.shared_prequential else None
            own = learner.train(*batch, node.batches, runner.schedule, (config.seed, node.rank))
        runner.after_batch(own, shared)
        yield True
    finish = yield from runner.until_end()
    return FINISHED if finish.status == "finished" else INTERRUPTED


def assist(site_group: SiteGroup, out: Path, exit: Exit) -> int:
    """The same at a rank that does not speak for its site."""
    table, agreed, sites = site_group.hear()
    config, schema, info = configs.validate(tomllib.loads(table)), Schema.model_validate_json(agreed), site_group.info
    placement.use_threads(config.threads, info.threads)
    stream = _source(config, info.site, sites).stream(schema, site_group.rank, site_group.size)
    learner = _learner(config, schema, placement.choose_device(config.device, info.local_rank), site_group)
    learner.may_lag = config.timing == "free"
    follower = Follower(site_group, Workload(out, learner.replica, learner.stateful), exit)
    while follower.cross() and (batch := stream.batch(follower.batches)):
        follower.after_batch(
            learner.train(*batch, follower.batches, follower.schedule, (config.seed, info.site, site_group.rank))
        )
    return follower.until_end()


def _agree(node: SiteNode, config: RunConfig) -> Work[tuple[RunConfig, Source, Schema]]:
    node.configure(config)
    place = yield from node.arrive()
    node.configure(config := config.with_keys(place.keys))
    device = placement.choose_device(config.device, place.local_rank)
    threads = placement.use_threads(config.threads, place.threads)
    node.about |= {"host": placement.arrival().host, "device": str(device), "threads": threads}

    if config.data.name == "mnist":
        fetch_mnist(config.data)
    with attentively(node, speaks=node.rank == 1 or node.dials_in):
        source = _source(config, node.rank, node.sites)
        node.introduce(m.Offer(source.summary()))
    for remark in source.remarks() if node.rank == 1 or node.dials_in or config.data.per_site else ():
        say(remark)
    agreed = (yield from node.expect(m.Agreement)).schema
    node.tell_followers(config.toml(), agreed, node.sites)
    return config, source, Schema.model_validate_json(agreed)


def _source(config: RunConfig, site: int, sites: int) -> Source:
    validates = config.can_validate and config.data.drift == "none"
    return Source(config.data, config.seed, site, sites, validates)


def _scored(learner: Learner, held_out: Concepts, position: int) -> tuple[Score, Tally]:
    tally = Tally(held_out.schema, stays_here=False)
    return evaluate(learner.module, learner.loss, held_out_batches(held_out, position), tally), tally


def _learner(config: RunConfig, schema: Schema, device: torch.device, site_group: SiteGroup | None) -> Learner:
    if device.type == "cuda" and config.timing != "free":
        torch.backends.cudnn.deterministic = True
    learner = build_learner(
        initial_module(config, schema).to(device), config.model, config.optimizer, Rules(*config.rules)
    )
    learner.trained_loss = weighted_loss(config.data, schema, device) or learner.loss
    if site_group and site_group.size > 1:
        learner.trained = DistributedDataParallel(learner.module, find_unused_parameters=":" in config.model.name)
    return learner
