"""Rank 0's start-up: place the sites, agree on the data and the model, claim the folder, and resume."""

import importlib.util
import time
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpifgm import config as configs
from mpifgm.compression.config import Sync, Task
from mpifgm.compression.feedback import largest_message
from mpifgm.compression.segments import Layout, Segment, digest_of, first_difference, trained_size
from mpifgm.config import RunConfig
from mpifgm.data.base import Schema
from mpifgm.data.config import deal
from mpifgm.data.embedded import fetch_mnist, forget_files
from mpifgm.data.source import Source, reader_class
from mpifgm.errors import Refusal
from mpifgm.learning.base import SharedState
from mpifgm.learning.elm.exact import Solver
from mpifgm.messages import Send
from mpifgm.protocols.base import Coordinator, Setting
from mpifgm.protocols.outer import Averager
from mpifgm.protocols.rounds import RoundCoordinator
from mpifgm.records.claim import Claim
from mpifgm.records.files import replacing
from mpifgm.records.schema import BYTE_COLUMNS
from mpifgm.runtime import messages as m
from mpifgm.runtime import placement
from mpifgm.runtime.coordinator.budget import Allowance
from mpifgm.runtime.coordinator.history import CONFIG_FILE, History, Resume
from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.coordinator.membership import Status
from mpifgm.runtime.coordinator.validation import Validator
from mpifgm.runtime.growth.additions import SharedAdditions
from mpifgm.runtime.growth.base import SharedGrowth
from mpifgm.runtime.growth.elm import SharedElm
from mpifgm.runtime.loading import attentively
from mpifgm.runtime.node import Steps, fingerprint, say
from mpifgm.runtime.shared_model import SharedModel


@dataclass
class Opened:
    out: Path
    attempt: int
    machine: Coordinator
    merger: SharedState
    growth: SharedGrowth
    validator: Validator
    model: SharedModel | None
    resume: Resume | None
    carried: dict[str, Any]  # the progress of an earlier attempt, if the script resumes it from a checkpoint of its own


def open_run(hub: Hub, config: RunConfig | None, out: Path | None) -> Steps[Opened]:
    """With no `config`, the sites run a user's loop, and site 1 supplies it."""
    history = model = None
    if config and out:
        history = read_history(hub, config, out)
        if hub.config.data.name == "mnist":
            fetch_mnist(hub.config.data)
    yield from _place_sites(hub)
    if history:
        model = yield from _agree_on_data(hub, history.schema)
    readies = yield from hub.gather(m.Ready)
    forget_files()
    if not history:
        first = readies[1]
        config = configs.validate(tomllib.loads(str(first.config)))
        history = read_history(hub, config, Path(str(first.out)), m.Restoring(first.restoring))
    layout = agree_on_model(hub.config, readies, model)
    resume = history.resume({site: ready.checkpoints for site, ready in readies.items()})
    opened, allowance = set_up(hub, history, model, layout, readies, resume)
    digests = yield from _start_sites(hub, history, opened.machine.setting.sync, resume)
    allowance.sends_model_file &= not digests[1].shares_folder
    if not (resume and resume.whole):
        yield from _equalise(hub, opened.merger, digests, resume)
        allowance.check()
    hub.broadcast(m.Go())
    for site in list(hub.live):
        hub.members.mark(site, Status.TRAINING)
    return opened


def set_up(
    hub: Hub,
    history: History,
    model: SharedModel | None,
    layout: Layout,
    readies: dict[int, m.Ready],
    resume: Resume | None,
) -> tuple[Opened, Allowance]:
    """Builds rank 0's side of the protocol, and claims the folder."""
    config = hub.config
    if config.stop.accuracy and not (model and model.held_out and model.schema.classes):
        raise Refusal("stop.accuracy needs classes, and held-out data on rank 0. Set data.test_path, or remove it.")
    pretrained = readies[min(readies)].pretrained if history.pretrained is None else history.pretrained
    hub.about["pretrained"] = pretrained
    sync, anchor = _choose_sync(config, layout, hub.sites, pretrained), model.state() if model else None
    merger: Averager | Solver = Averager(layout, sync, anchor)
    weigh_sites(config, merger, {} if hub.is_open else {site: ready.ranks for site, ready in readies.items()})
    if config.model.sums_exactly and anchor:
        merger = Solver(config.model, hub.sites, layout, anchor)
    largest = largest_message(list(merger.sent_segments.values()), sync, hub.sites)
    allowance = Allowance(hub, layout, largest, sends_model_file=model is None)
    shares, sums = config.data.shares(hub.sites), config.model.sums_exactly
    setting = Setting(shares, config.seed, sync, config.stop.batches, sums, 1, allowance.budget, config.sync.quorum)
    machine = config.definition.coordinator(config.protocol, setting, merger)
    if resume:
        _restore_model(resume, merger, model, history.out)
    elif model:
        model.warm_up(merger)
    hub.unseen_bytes.update(_earlier_bytes(history, resume))
    allowance.pacer = machine.pacer if isinstance(machine, RoundCoordinator) else None
    if history.finished or not (resume and resume.whole):  # otherwise the final synchronisation is reserved already
        allowance.check()

    parameters = sum(s.size for s in layout if s.monitored)
    speakers = None if hub.is_open else [ready.number for ready in readies.values()]
    _claim(hub, history, resume, parameters=parameters, sync=sync._asdict(), speakers=speakers, served=hub.is_open)
    if model and model.schema.label and not config.data.label:
        task = f"{len(model.schema.classes)} classes" if model.schema.classes else "regression"
        say(f"learning the last column, {model.schema.label!r} ({task}); data.label names another")
    for remark in model.schema.remarks() if model and not resume else ():
        say(remark)
    growth = SharedElm(model, merger) if model and config.model.grows else SharedAdditions(merger)
    validator = Validator(hub, merger, active=any(ready.validates for ready in readies.values()))
    parts = machine, merger, growth, validator, model
    return Opened(history.out, history.attempt, *parts, resume, history.carried), allowance


def read_history(hub: Hub, config: RunConfig, out: Path, restoring: m.Restoring = m.Restoring.CHECKPOINT) -> History:
    hub.configure(config)
    config.check(hub.sites)
    if config.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise Refusal("tensorboard = true needs TensorBoard on rank 0. Run: pip install tensorboard")
    history = History(out, config, restoring)
    hub.configure(history.config)
    return history


def _place_sites(hub: Hub) -> Steps[None]:
    here = placement.arrival()
    places = placement.share_hosts({0: here} | (yield from hub.gather(m.Arrival)))
    threads = placement.use_threads(hub.config.threads, places[0][1])
    hub.about |= {"host": here.host, "device": "cpu", "threads": threads}
    default_out = time.strftime("runs/%Y%m%d-%H%M%S")
    for site in sorted(hub.live):
        hub.send(site, m.Place(*places[site], hub.config.data.drift_at, default_out, hub.config.format, hub.sites, ""))


def _agree_on_data(hub: Hub, earlier: str | None) -> Steps[SharedModel]:
    config = hub.config
    with attentively(hub, speaks=False):
        source = Source(config.data, config.seed, 0, hub.sites)
    schema = agree_on_schema(hub, (yield from hub.gather(m.Offer)), earlier)
    hub.broadcast(m.Agreement(hub.about["schema"]))
    with attentively(hub, speaks=False):
        return SharedModel(config, schema, source)


def agree_on_schema(hub: Hub, offers: dict[int, m.Offer], earlier: str | None) -> Schema:
    data = hub.config.data
    schema = Schema.model_validate_json(earlier) if earlier else None
    if offers:
        found = reader_class(data).agree({site: offer.summary for site, offer in sorted(offers.items())}, data)
        schema = schema.continued_by(found) if schema else found  # the weights were trained on inputs coded that way
    assert schema
    hub.about["schema"] = schema.model_dump_json(exclude_defaults=True)
    return schema


def agree_on_model(config: RunConfig, readies: dict[int, m.Ready], model: SharedModel | None) -> Layout:
    layouts = {site: [Segment(*values) for values in ready.layout] for site, ready in readies.items()}
    first, layout = (0, model.tensors.layout) if model else min(layouts.items())
    expected = fingerprint(config)
    for site, ready in readies.items():
        if difference := first_difference(layout, layouts[site]):
            raise Refusal(
                f"The models differ: rank {first} has {difference[0]} where rank {site} has {difference[1]}. "
                "Build the same model on every rank."
            )
        if ready.fingerprint != expected:
            raise Refusal(f"Rank {site} has another config than rank {first}. Give every rank the same one.")
    return layout


def _choose_sync(config: RunConfig, layout: Layout, sites: int, pretrained: bool) -> Sync:
    if config.definition.cheap_sync:
        model, embeds = config.model, any(segment.embedding for segment in layout)
        task = Task(
            trained_size(layout), model.is_network, model.sums_exactly, sites, embeds, config.rebalances, config.format
        )
        sync = config.sync.resolve(task._replace(pretrained=pretrained))
        return sync._replace(relay=False) if config.protocol.name == "fda" else sync  # its sites need one direction
    if config.sync.asks_for_lossy or config.sync.max_lag not in ("auto", 0):
        say(f"{config.protocol.name} exchanges whole models and waits for them, so [sync] is left out")
    return Sync()


def weigh_sites(config: RunConfig, merger: SharedState, sizes: dict[int, int]) -> None:
    if isinstance(merger, Averager):
        if len({*merger.sizes.values(), *sizes.values()}) > 1 and config.protocol.name in ("dms", "async"):
            raise Refusal(f"{config.protocol.name} cannot weigh sites of different sizes. Use fgm, or equal sites.")
        merger.sizes |= sizes


def _restore_model(resume: Resume, merger: SharedState, model: SharedModel | None, out: Path) -> None:
    saved = [Segment(*values) for values in resume.state["layout"]]
    grows = model and model.config.model.grows
    if not grows and (difference := first_difference(saved, merger.layout)):
        raise Refusal(
            f"{out} was trained with {difference[0]}, not {difference[1]}. Build the model as it was then, with any "
            "parameters that it had gained, or choose another --out."
        )
    merger.load_state_dict(resume.state["merger"])
    if not resume.whole:
        merger.forget_round()  # nobody knows any more how many sites it came from
    if model and merger.anchor:
        model.show(merger.anchor)
        merger.reshape(model.tensors.layout, merger.anchor)


def _earlier_bytes(history: History, resume: Resume | None) -> dict[str, int]:
    """Work that was lost after the checkpoint is done again, but its bytes were sent all the same."""
    sizes = resume.state["bytes"] if resume else [history.carried.get(column, 0) for column in BYTE_COLUMNS]
    saved = zip(BYTE_COLUMNS, sizes, strict=True) if resume or history.carried else ()
    return {column: max(size, history.progress.get(column, 0)) for column, size in saved}


def _claim(hub: Hub, history: History, resume: Resume | None, **about: Any) -> None:
    hub.claim, hub.status.folder = Claim(history.out, history.attempt), history.out
    with replacing(history.out / CONFIG_FILE) as draft:
        draft.write_text(hub.config.toml(), "utf-8")
    if resume:
        hub.born -= resume.state["seconds"]
        about["continues"] = {"attempt": resume.state["attempt"], "rows": resume.state["rows"]}
    elif history.carried:
        hub.born -= history.carried["seconds"]
        about["continues"] = {"attempt": history.last_logged}
    hub.open_log(history.out, history.attempt, **about)


def _start_sites(hub: Hub, history: History, sync: Sync, resume: Resume | None) -> Steps[dict[int, m.Digest]]:
    assert hub.claim
    done = deal(
        resume.state["batches"] if resume else history.carried.get("batches", 0), hub.config.data.shares(hub.sites)
    )
    number, whole = (resume.number, resume.whole) if resume else (None, False)
    for site in sorted(hub.live):
        batches = resume.state["site_batches"][site] if resume and whole else done[site - 1]
        hub.members.count_batches(site, batches)
        hub.send(
            site, m.Start(history.attempt, hub.claim.token, hub.config.format, tuple(sync), number, whole, batches)
        )
    return (yield from hub.gather(m.Digest))


def _equalise(hub: Hub, merger: SharedState, digests: dict[int, m.Digest], resume: Resume | None) -> Steps[None]:
    """Send the weights only to a site whose own differ. Where rank 0 has none, one site's count."""
    config, donor = hub.config, resume.donor if resume else 1
    known = merger.anchor is not None and (config.definition.keeps_anchor or not resume)
    expected = digest_of(merger.anchor) if known and merger.anchor else digests[donor].value
    differing = [site for site in digests if digests[site].value != expected]
    uses_anchor = config.protocol.name == "async" or ":" in getattr(config.protocol, "safe_function", "")
    if not known and (differing or uses_anchor):
        hub.send(donor, m.Donate())
        merger.anchor = (yield from hub.gather(m.Weights, [donor]))[donor].state
    if differing and not known:
        say(f"site {donor}'s weights replace those of {len(differing)} of the others; seed all alike to send none")
    if differing:
        assert merger.anchor is not None
        weights = m.Weights(merger.anchor)
        hub.wire.send(Send(site, weights) for site in differing)
