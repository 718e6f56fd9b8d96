"""A site that the command line runs: it loads its own data, builds its own model, and trains."""

import tomllib
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

from mpifgm import config as configs
from mpifgm.compression.segments import Rules
from mpifgm.config import RunConfig
from mpifgm.data.base import Schema
from mpifgm.data.embedded import fetch_mnist
from mpifgm.data.source import Source, Stream
from mpifgm.data.stream import ShardStream
from mpifgm.errors import FINISHED, INTERRUPTED, Refusal
from mpifgm.learning.learners import ElmLearner, Learner, NetworkLearner, build_learner
from mpifgm.learning.score import Score
from mpifgm.learning.scoring import weighted_loss
from mpifgm.privacy.ledger import Ledger
from mpifgm.records.files import last_about
from mpifgm.records.live import say
from mpifgm.runtime import messages as m
from mpifgm.runtime import placement
from mpifgm.runtime.growth import SiteElm
from mpifgm.runtime.node import Work, attentively
from mpifgm.runtime.shared_model import starting_module
from mpifgm.runtime.site.assessing import Assessor
from mpifgm.runtime.site.dialling import open_session
from mpifgm.runtime.site.group.meetings import Follower, FollowerLink
from mpifgm.runtime.site.group.replicas import Mirrored
from mpifgm.runtime.site.node import SiteNode
from mpifgm.runtime.site.runner import SiteRunner
from mpifgm.runtime.site.workload import Workload

# It trains one batch, and gives the site's and the shared model's scores. None means that the site has no more.
Step = Callable[[SiteRunner], tuple[Score, Score | None] | None]


def work(node: SiteNode, config: RunConfig, out: Path) -> Work[int]:
    ledger = ledger_of(node, config, out)
    if ledger.limits.epsilon:  # An earlier start may have been stricter.
        config, node.gate.epsilon = config.with_keys({"privacy": ledger.limits.model_dump()}), ledger.limits.epsilon
        if (earlier := last_about(out, node.number)) and not earlier["config"].get("privacy", {}).get("epsilon"):
            raise Refusal(
                f"Site {node.rank} has trained in {out} without privacy, so no epsilon would be true of this run. "
                "Start a new run, with privacy.epsilon from its first batch."
            )
    config, source, schema = yield from _agree(node, config, out)
    with attentively(node.take_in, speaks=node.tells_the_user):
        stream = source.stream(schema, 0, node.ranks)
        held_out = source.held_out(schema) if config.sites_score else None
    if source.rows_left_out:
        say(
            f"warning: site {node.rank} leaves out {source.rows_left_out:,} rows, whose classes are not in the model; "
            "merge a rare class into another, or lower data.common at the site"
        )
    device = torch.device(node.about["device"])
    learner = _learner(config, schema, node.rank, device, node.ranks, config.rules)
    if node.site_group and node.ranks > 1:
        learner.replica = Mirrored(learner.replica.tensors, node.site_group)
    learner.may_lag = node.may_lag
    assessor = Assessor(node, learner, held_out, source.validation(schema))
    if config.calibrates and schema.classes and not node.gate.is_private:  # It would put rows into the model's file.
        assessor.calibrates_on = source.trained_or_validated(schema)
    remarks = source.remarks() if node.tells_the_user or config.data.per_site else []
    del source
    if config.trains_alone and not node.gate.is_private and isinstance(stream, ShardStream):
        assessor.alone = lambda: _learner(config, schema, node.rank, device, 1, Rules()), stream.concepts
    next_batch = node.timed("compute")(lambda: stream.batch(node.batches))
    elm = SiteElm(learner, next_batch) if isinstance(learner, ElmLearner) else None
    objects = learner.stateful | ({"assessor": assessor} if config.local else {})
    workload = Workload(out, learner.replica, objects, stream.examples, elm, assessor, schema.as_text())
    if ledger.limits.epsilon:
        step, assessor.epsilon = _private_step(node, learner, stream, ledger), ledger.epsilon
    else:
        step = _plain_step(node, learner, stream)
    runner = yield from open_session(node, workload)
    if ledger.limits.epsilon:
        ledger.check_covers(node.batches_on_record())
    for remark in remarks:
        say(remark)

    while (yield from runner.begin_batch()):
        with node.timed("compute"):
            if not (scores := step(runner)):
                break
        runner.after_batch(*scores)
        yield True
    finish = yield from runner.until_end()
    return FINISHED if finish.status == "finished" else INTERRUPTED


def assist(link: FollowerLink, out: Path) -> int:
    """The same at a rank that does not speak for its site."""
    site_group = link.site_group
    table, agreed, sites, is_guarded = site_group.hear()
    config, schema, info = configs.validate(tomllib.loads(table)), Schema.stored(agreed), site_group.info
    placement.use_threads(config.threads, info.threads)
    source = open_source(config, info.site, sites, is_guarded)
    source.summary()  # It finds the classes that are too rare to have been named.
    stream = source.stream(schema, site_group.rank, site_group.size)
    device = placement.choose_device(config.device, info.gpu)
    learner = _learner(config, schema, info.site, device, site_group.size, config.rules)
    learner.may_lag = config.timing == "free"
    follower = Follower(link, Workload(out, learner.replica, learner.stateful))
    seed = config.seed, info.site, site_group.rank
    while follower.cross() and (batch := stream.batch(follower.batches)):
        follower.after_batch(learner.train(*batch, follower.batches, follower.schedule, seed))
    return follower.until_end()


def ledger_of(node: SiteNode, config: RunConfig, out: Path) -> Ledger:
    return Ledger(node.own_file(out, "privacy"), config.privacy, node.privacy_marker())


def open_source(config: RunConfig, site: int, sites: int, is_guarded: bool = False) -> Source:
    if config.data.name == "mnist":
        fetch_mnist(config.data)
    validates = config.can_validate and config.data.drift == "none" and not config.privacy.epsilon
    return Source(config.data, config.seed, site, sites, validates, is_guarded)


def offer_of(source: Source, is_private: bool) -> m.Offer:
    if is_private and source.config.name != "text":
        source.keep_private()
        return m.Offer({})
    return m.Offer(source.summary())


def _agree(node: SiteNode, config: RunConfig, out: Path) -> Work[tuple[RunConfig, Source, Schema]]:
    node.configure(config)
    place = yield from node.arrive()
    node.configure(config := config.with_keys({"data.drift_at": place.drift_at}))
    device = placement.choose_device(config.device, place.local_rank)
    threads = placement.use_threads(config.threads, place.threads)
    node.about |= {"device": str(device), "threads": threads}
    with attentively(node.take_in, speaks=node.tells_the_user):
        source = open_source(config, node.rank, node.sites, node.guards_its_files())
        _refuse_changed_data(node, source, out)
        node.keep_record_in(out)
        node.introduce(offer_of(source, node.gate.is_private))
    agreed = (yield from node.expect(m.Agreement)).schema
    node.tell_followers(config.toml(), agreed, node.sites, node.guards_its_files())
    return config, source, Schema.stored(agreed)


def _refuse_changed_data(node: SiteNode, source: Source, out: Path) -> None:
    """The digest is kept in the site's own log, and is never sent."""
    node.about["data"] = source.digest
    if last_about(out, node.number).get("data", source.digest) != source.digest:
        raise Refusal(
            f"Site {node.rank}'s data has changed since the run in {out} began, so its held-out scores could be false. "
            "Restore the data, or start a new --out from this run's model, with model.init."
        )


def _plain_step(node: SiteNode, learner: Learner, stream: Stream) -> Step:
    def step(runner: SiteRunner) -> tuple[Score, Score | None] | None:
        if (batch := stream.batch(node.batches)) is None:
            return None
        shared = learner.score_shared([batch], learner.loss) if node.config.evaluation.shared_prequential else None
        return learner.train(*batch, node.batches, runner.schedule, (node.config.seed, node.rank)), shared

    return step


def _private_step(node: SiteNode, learner: Learner, stream: Stream, ledger: Ledger) -> Step:
    from mpifgm.privacy.training import PrivateTraining, check_model

    if node.ranks > 1 or not isinstance(stream, ShardStream):
        raise Refusal("privacy.epsilon needs a site of one rank, with files or a Dataset to draw its batches from.")
    assert isinstance(learner, NetworkLearner)
    check_model(learner)
    training, is_planned = PrivateTraining(learner, stream.concepts), False

    def step(runner: SiteRunner) -> tuple[Score, Score | None] | None:
        nonlocal is_planned
        if not is_planned:
            ledger.plan(training.sample_rate, (runner.quota or 0) - node.batches)
            training.set_noise(ledger.noise_multiplier, ledger.limits.clip)
            is_planned = True
        if not ledger.spend():
            say(f"site {node.rank} has spent its privacy budget; it trains no more, and stays for the final model")
            return None
        return training.train(node.batches, runner.schedule, (node.config.seed, node.rank)), None

    return step


def _learner(config: RunConfig, schema: Schema, site: int, device: torch.device, ranks: int, rules: Rules) -> Learner:
    if device.type == "cuda" and config.timing != "free":
        torch.backends.cudnn.deterministic = True
    learner = build_learner(starting_module(config, schema, site).to(device), config.model, config.optimizer, rules)
    learner.trained_loss = weighted_loss(config.data, schema, device) or learner.loss
    if ranks > 1:
        learner.trained = DistributedDataParallel(learner.module, find_unused_parameters=":" in config.model.name)
    return learner
