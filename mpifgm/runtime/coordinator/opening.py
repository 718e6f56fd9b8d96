"""Rank 0's start-up: agree on the data and the model with the first sites, claim the folder, and resume."""

import functools
import importlib.util
from pathlib import Path

from mpifgm.compression.segments import Layout, anchor_bytes, trained_size
from mpifgm.config import RunConfig
from mpifgm.data import base
from mpifgm.data.base import Schema, Summary
from mpifgm.data.config import FILES
from mpifgm.data.embedded import fetch_mnist, forget_files
from mpifgm.data.source import Source, reader_class
from mpifgm.errors import Refusal
from mpifgm.learning.storage import extended, saved_schema
from mpifgm.records.checkpoints import Registry
from mpifgm.records.files import CONFIG_FILE, write_whole
from mpifgm.records.live import EXPORTED_FILE, Claim, say
from mpifgm.runtime import messages as m
from mpifgm.runtime import placement
from mpifgm.runtime.coordinator.admission import Admission
from mpifgm.runtime.coordinator.hub import Hub, sites_named
from mpifgm.runtime.coordinator.job import Job
from mpifgm.runtime.coordinator.limits import Allowance, limits_at_first
from mpifgm.runtime.coordinator.quotas import Quotas
from mpifgm.runtime.coordinator.recording import opening_line
from mpifgm.runtime.coordinator.recovery import History, Recovery, recovery_of, register_counts, register_model
from mpifgm.runtime.coordinator.roster import Roster
from mpifgm.runtime.coordinator.setup import Setup
from mpifgm.runtime.node import Work, attentively
from mpifgm.runtime.shared_model import SharedModel
from mpifgm.sync.averager import largest_message
from mpifgm.sync.config import Sync, Task, within_budget
from mpifgm.tensors import module

_EARLIER = "earlier"
Readies = dict[int, m.Ready]


def open_run(
    roster: Roster, admission: Admission, job: Job, config: RunConfig | None, out: Path | None
) -> Work[tuple[Setup, Recovery]]:
    """With no `config`, the sites run a user's loop, and the first of them supplies it."""
    hub, model = roster.hub, None
    hub.about["device"] = "cpu"
    if config and out:
        recovery = recovery_of(roster, job)
        history = _read_history(roster, config, out, m.Restoring.CHECKPOINT)
    else:
        yield from roster.gather(admission.readies, "call mpifgm.join", one_will_do=True)
        recovery, first = recovery_of(roster, job), admission.readies[min(admission.readies)]
        how = first.restoring if recovery.restoring is None else recovery.restoring
        history = _read_history(roster, roster.scripts_config(first), out or Path(str(first.out)), how)
    resume = recovery.resume_at_once(history)
    if config:
        model = yield from _agree_on_data(roster, admission, history)
    yield from roster.gather(admission.readies, "build the model")
    forget_files()
    readies = dict(sorted(admission.readies.items()))
    owner = 0 if model else min(readies)
    layout = model.tensors.layout if model else list(readies[owner].layout)
    for site, ready in readies.items():  # A refusal must come before the folder is touched.
        with roster.blame(site, Exception):
            admission.check(site, ready, layout, f"rank {owner}")
    resume = resume or recovery.resume_with(history, {site: ready.checkpoints for site, ready in readies.items()})
    quotas = Quotas(hub, recovery.awaits_returns)
    for site, ready in readies.items():
        quotas.enrol(site, ready)
    if hub.config.stop.accuracy and not (model and (model.held_out or hub.config.sites_score) and model.schema.classes):
        raise Refusal("stop.accuracy needs classes and held-out data. Set data.test_path, or remove it.")
    sync = _choose_sync(hub, layout, quotas.total(), history)
    setup = Setup(hub, history.out, history.attempt, history.carried, list(layout), sync, quotas, model, resume)
    allowance = _restore(setup, roster, recovery, history, readies)
    _claim(hub, history, recovery.set_aside)
    _say_how_it_begins(setup, readies)
    admission.setup = setup
    yield from roster.gather(admission.digests, "load its checkpoint")
    allowance.sends_model_file &= not admission.digests[min(admission.digests)].shares_folder
    admission.may_catch_up = True
    yield from roster.gather(admission.caught_up, "take the shared weights")
    if not hub.registry.is_whole:
        allowance.check()
    admission.let_in_the_first()
    return setup, recovery


def _read_history(roster: Roster, config: RunConfig, out: Path, how: m.Restoring) -> History:
    hub = roster.hub
    hub.configure(config)
    config.check(hub.sites)
    if config.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise Refusal("tensorboard = true needs TensorBoard on rank 0. Run: pip install tensorboard")
    history = History(out, config, how)
    hub.configure(history.config)
    return history


def _agree_on_data(roster: Roster, admission: Admission, history: History) -> Work[SharedModel]:
    hub = roster.hub
    config = hub.config
    if config.data.name == "mnist":
        fetch_mnist(config.data)
    yield from roster.gather(admission.arrivals, "start", one_will_do=True)  # The sites then read while rank 0 does.
    with attentively(lambda: None, speaks=False):
        source = Source(config.data, config.seed, 0, hub.sites)
    if (roster.is_served or config.privacy.epsilon) and config.data.name in FILES and not config.data.per_site:
        source.allow_unknown_classes()  # The sites leave out rare classes, though rank 0 has the same file.
    schema = Schema.stored(history.schema) if history.schema else None
    # A site that waited through a restart was checked when it first came.
    if not (schema and roster.is_served):
        yield from roster.gather(admission.offers, "read its data")
        summaries = {site: offer.summary for site, offer in sorted(admission.offers.items())}
        found = _schema_from(summaries, source, is_new=schema is None)
        # The weights were trained on inputs that are coded as the earlier schema says.
        schema = schema.continued_by(found) if schema else _with_init(found, config, summaries)
    assert schema
    hub.about["schema"] = schema.as_text()
    yield True  # The sites are told the schema before rank 0 reads its own rows.
    with attentively(lambda: None, speaks=False):
        return SharedModel(config, schema, source)


def _schema_from(summaries: dict[int, Summary], source: Source, is_new: bool) -> Schema:
    """A private site's summary is empty. If any is, a public sample at rank 0 stands in for it."""
    config = source.config
    if not all(summaries.values()):
        if not (public := source.public_summary()):
            raise Refusal(
                "A site keeps its data private, so its columns and classes must come from a public sample. Give the "
                "coordinator data.public_path."
            )
        summaries = {0: public} | {site: summary for site, summary in summaries.items() if summary}
    schema = reader_class(config).agree(summaries, config, is_new)
    base.check_spellings(schema.classes)
    return schema


def _with_init(found: Schema, config: RunConfig, summaries: dict[int, Summary]) -> Schema:
    """No row that an earlier run has trained on may become a held-out one."""
    data = config.data
    goes_by_lots = data.split_by == "content" and data.name in ("table", "images", "hdf5")
    share = 0.0 if data.test_path or not goes_by_lots else 0.2 if data.holdout is None else data.holdout
    share = min(share, *(summary.get("held_out_share", share) for summary in summaries.values()))  # A site may differ.
    if not (old := saved_schema(config.model.init) if config.model.init else None):
        return found.model_copy(update={"held_out_share": share})
    unseen = old.held_out_share if goes_by_lots else 1.0
    if share > unseen:
        say(
            f"warning: the model in model.init may have trained on all but {unseen:.0%} of the rows, so only those are "
            "held out. For other scores, give data.test_path"
        )
    schema = extended(old, found)
    inputs, outputs = schema.shape[0] - old.shape[0], len(schema.classes) - len(old.classes)
    say(f"starting from {config.model.init}; new categories: {inputs}, new classes: {outputs}")
    return schema.model_copy(update={"held_out_share": min(share, unseen), "unseen_share": unseen})


def _restore(setup: Setup, roster: Roster, recovery: Recovery, history: History, readies: Readies) -> Allowance:
    """Builds rank 0's side of the protocol, with whatever a checkpoint has of it."""
    hub, merger, quotas, layout, sync = setup.hub, setup.merger, setup.quotas, setup.layout, setup.sync
    if merger.steering:
        merger.steering.set_limits(**limits_at_first(hub))
    largest = largest_message(list(merger.sent_segments.values()), sync, hub.sites)
    allowance = Allowance(hub, merger.layout, largest, quotas.total(), sends_model_file=setup.model is None)
    hub.registry = Registry(setup.resume.state, setup.resume.whole) if setup.resume else Registry()
    register_model(hub.registry, merger, setup.model, history)
    if setup.model and not setup.resume:
        setup.model.warm_up(merger)
    setup.start_the_protocol(allowance.budget, len(readies))
    setup.validates = any(ready.validates for ready in readies.values())
    for site, ready in readies.items():
        with roster.blame(site, Refusal):
            setup.enrol(site, ready)
    register_counts(hub, history, functools.partial(recovery.site_batches, quotas.shares()))
    allowance.pacer = setup.machine.pacer
    if history.finished or not hub.registry.is_whole:  # Otherwise the last round's bytes are set aside already.
        allowance.check()
    roster.learn_model(merger.layout, merger.sent_segments)
    if recovery.awaits_returns:
        setup.keeps_model, setup.machine.journal.model_bytes = True, anchor_bytes(merger.layout)
    hub.about |= {
        "parameters": sum(segment.size for segment in layout if segment.is_trained),
        "trained_parameters": trained_size(layout),
        "sync": sync._asdict() | {"codec": sync.codec},
        "speakers": None if roster.is_served else [ready.number for ready in readies.values()],
        "served": roster.is_served,
    }
    return allowance


def _say_how_it_begins(setup: Setup, readies: Readies) -> None:
    config, sync, model = setup.hub.config, setup.sync, setup.model
    needs_more = config.sync.saving != "auto" or (config.sync.link and not sync.round_length)
    if needs_more and not sync.sparse:
        say("sync.saving and sync.link steer only the sparse codec, which this run cannot use, so they are left out")
    if config.definition.cheap_sync and config.model.is_network:
        say(opening_line(sync, config.sync))
    for sharing in placement.sharers({site: ready.gpu for site, ready in readies.items()}):
        say(f"warning: {sites_named(sharing)} share one GPU. If that is not meant, run mpifgm check in the same way")
    for remark in () if setup.resume else (*(model.remarks() if model else ()), *module.remarks(setup.layout)):
        say(remark)


def _choose_sync(hub: Hub, layout: Layout, batches: int | None, history: History) -> Sync:
    config = hub.config
    if not config.definition.cheap_sync:
        if config.sync.asks_for_lossy or config.sync.max_lag not in ("auto", 0):
            say(f"{config.protocol.name} exchanges whole models and waits for them, so [sync] is left out")
        return Sync()
    task = Task(
        parameters=trained_size(layout),
        frozen=sum(s.size for s in layout if s.is_trained and s.frozen) if config.is_for_a_script else 0,
        network=config.model.is_network,
        sums=config.model.sums_exactly,
        embeds=any(segment.embedding for segment in layout),
        rebalances=config.rebalances,
        may_relay=config.protocol.name != "fda",  # Its sites need one direction.
        was_sparse=history.codec == "sparse",
        may_guard=not config.rebalances,  # Rebalancing looks at the drifts' sum while the round goes on.
    )
    return within_budget(config.sync.resolve(task), config.sync.budget_bytes, batches or 1, hub.sites, task.parameters)


def _claim(hub: Hub, history: History, set_aside: tuple[str, ...]) -> None:
    hub.claim = Claim(history.out, history.attempt)
    if history.restoring is m.Restoring.CHECKPOINT:  # Otherwise it may be the only copy of that start's training.
        (history.out / EXPORTED_FILE).unlink(missing_ok=True)
    for name in set_aside:
        if (history.out / name).exists():
            (history.out / _EARLIER).mkdir(exist_ok=True)
            (history.out / name).rename(history.out / _EARLIER / f"before-start-{history.attempt + 1}.{name}")
    write_whole(history.out / CONFIG_FILE, hub.config.toml())
    hub.open_log(history.out, history.attempt)
