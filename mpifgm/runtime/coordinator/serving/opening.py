"""Starting, or starting again, a run whose sites dial in."""

import dataclasses
import time
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from mpifgm import config as configs
from mpifgm.config import PATH_KEYS, RunConfig
from mpifgm.data.config import SITE_MARK
from mpifgm.data.embedded import fetch_mnist, forget_files
from mpifgm.data.source import Source
from mpifgm.errors import INTERRUPTED, Refusal
from mpifgm.runtime import messages as m
from mpifgm.runtime import placement, signals
from mpifgm.runtime.coordinator import opening
from mpifgm.runtime.coordinator.history import History, Resume
from mpifgm.runtime.coordinator.run import oversee
from mpifgm.runtime.coordinator.serving.door import Door
from mpifgm.runtime.coordinator.serving.hub import OpenHub
from mpifgm.runtime.node import Ended, Steps, fingerprint, portable
from mpifgm.runtime.shared_model import SharedModel
from mpifgm.settings import EXTERNAL, flatten

_RETURNING_SECONDS = 10.0  # for which a restart waits for the rest of its sites, once one is back
_FRAME_COPIES, _FRAME_SLACK = 3, 1 << 20  # the model's file holds a tied tensor under each of its names


def check_servable(config: RunConfig) -> None:
    if config.protocol.name == "consensus":
        raise Refusal("Sites that dial in cannot reach each other, as consensus needs. Choose another protocol.name.")
    if config.sync.budget is not None:
        raise Refusal("sync.budget cannot foresee the sites that will have to catch up. Remove it.")
    if config.model.grows and (config.model.grow_at or config.data.drift not in ("none", "relabel")):
        raise Refusal("A model cannot grow while sites come and go. Remove model.grow_at and data.drift.")
    if config.ranks_per_site != 1:
        raise Refusal("A site that dials in has as many ranks as it is started with. Remove ranks_per_site.")


def serve(hub: OpenHub, config: RunConfig | None, overrides: Mapping[str, Any], out: Path, wanted: int) -> Steps[int]:
    """With no `config` the sites run scripts, whose settings `overrides` change."""
    door = Door(hub, lambda: _brief(dict(flatten(hub.config.table())) if config else overrides), not config)
    hub.about |= {"host": placement.arrival().host, "device": "cpu"}
    out.mkdir(parents=True, exist_ok=True)
    hub.status.folder, model, history = out, None, None
    if config:
        history = opening.read_history(hub, config, out)
    else:
        yield from _Gathering(hub, 1, ()).until(door.readies)
        history = opening.read_history(hub, _scripts_config(door.readies[min(door.readies)], overrides), out)
    hub.about["threads"] = placement.use_threads(hub.config.threads, 1)
    resume = history.resume_alone()
    gathering = _Gathering(hub, wanted, resume.state["members"] or [0] if resume else ())
    if config:
        model = yield from _agree_on_data(hub, door, history, gathering)
    yield from gathering.until(door.readies)
    forget_files()
    first = min(door.readies)
    ready = dataclasses.replace(door.readies[first], fingerprint=fingerprint(hub.config))
    layout = model.tensors.layout if model else opening.agree_on_model(hub.config, {first: ready}, None)
    opened = opening.set_up(hub, history, model, layout, door.readies, resume)[0]
    _prepare(hub, opened, resume)
    door.opened = opened
    yield from gathering.until(door.caught_up)
    door.let_in_the_first()
    return (yield from oversee(hub, opened, door.on_begun))


class _Gathering:
    """At the first start it waits for `wanted` sites. After a restart, briefly for those that were there."""

    def __init__(self, hub: OpenHub, wanted: int, earlier: Collection[int]) -> None:
        self._hub, self._wanted, self._earlier = hub, wanted, set(earlier)
        self._first_at: float | None = None

    def until(self, present: Collection[int]) -> Steps[None]:
        wanted = len(self._earlier) or self._wanted
        self._hub.status.doing = lambda: f"the start waits for sites: {len(present)} of {wanted} are ready"
        yield from self._hub.wait(lambda: signals.received or self._are_enough(present))
        if signals.received:
            raise Ended(INTERRUPTED, f"stopped by {signals.received} while waiting for sites")

    def _are_enough(self, present: Collection[int]) -> bool:
        if not (self._earlier and present):
            return len(present) >= self._wanted
        self._first_at = self._first_at or time.monotonic()
        return self._earlier - {0} <= set(present) or time.monotonic() - self._first_at > _RETURNING_SECONDS


def _agree_on_data(hub: OpenHub, door: Door, history: History, gathering: _Gathering) -> Steps[SharedModel]:
    config = hub.config
    if config.data.name == "mnist":
        fetch_mnist(config.data)
    source = Source(config.data, config.seed, 0, hub.sites)
    if not history.schema:
        yield from gathering.until(door.offers)
    schema = opening.agree_on_schema(hub, {} if history.schema else door.offers, history.schema)
    return SharedModel(config, schema, source)


def _prepare(hub: OpenHub, opened: opening.Opened, resume: Resume | None) -> None:
    hub.segments = opened.merger.sent_segments
    sizes = [
        sum(segment.size * np.dtype(segment.anchor_dtype).itemsize for segment in segments)
        for segments in (opened.merger.layout, hub.segments.values())
    ]
    opened.machine.journal.model_bytes = sizes[0]
    hub.switchboard.limit_frames(_FRAME_COPIES * max(sizes) + _FRAME_SLACK + len(hub.about.get("schema", "")) * 10)
    for site, batches in resume.state["site_batches"].items() if resume else ():
        hub.members.count_batches(site, batches)


def _scripts_config(ready: m.Ready, overrides: Mapping[str, Any]) -> RunConfig:
    """The first site's. It may name no code that the coordinator's own command line does not."""
    table = configs.overridden(tomllib.loads(str(ready.config)), overrides)
    rates = {key: value for key, value in table.get("data", {}).items() if key == "rates"}
    config = configs.validate(table | {"model": {"name": EXTERNAL}, "data": {"name": EXTERNAL, **rates}})
    if ":" in (function := getattr(config.protocol, "safe_function", "")) and "protocol.safe_function" not in overrides:
        raise Refusal(f"A site names the code {function!r}. To run it here, give serve that protocol.safe_function.")
    check_servable(config)
    return config


def _brief(settings: Mapping[str, Any]) -> str:
    """Sites are not told where the coordinator keeps its files."""
    told = {key: portable(key, value) if key in PATH_KEYS else value for key, value in settings.items()}
    for key in told.keys() & {"data.path", "data.test_path"}:
        told[key] = SITE_MARK if SITE_MARK in settings[key] else "the coordinator's"
    return tomli_w.dumps(configs.overridden({}, told))
