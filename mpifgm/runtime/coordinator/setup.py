"""What rank 0 has put together by the time that the sites are told to start."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from mpifgm.compression.segments import Layout, State
from mpifgm.errors import Refusal
from mpifgm.learning.elm import Solver
from mpifgm.learning.storage import write_state
from mpifgm.protocols.base import Budget, Setting
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.coordinator.quotas import Quotas
from mpifgm.runtime.growth import SharedAdditions, SharedElm
from mpifgm.runtime.shared_model import SharedModel, SharedState
from mpifgm.sync.averager import Averager
from mpifgm.sync.config import Sync
from mpifgm.sync.steering import shortfall


@dataclass
class Resume:
    number: int
    state: dict[str, Any]
    whole: bool  # Every rank goes on exactly where it was. Otherwise the round and the unsent drifts are lost.
    source: int = 1  # Where rank 0 has no model, this site's counts.


@dataclass
class Setup:
    hub: Hub
    out: Path
    attempt: int
    carried: dict[str, Any]  # This is an earlier attempt's progress, if the script resumes from its own checkpoint.
    layout: Layout  # This is the model as the sites build it, before any growth.
    sync: Sync
    quotas: Quotas
    model: SharedModel | None
    resume: Resume | None

    def __post_init__(self) -> None:
        config, model = self.hub.config, self.model
        anchor, layout = model.state() if model else None, list(self.layout)
        self.merger: SharedState = Averager(layout, self.sync, anchor)
        if config.model.sums_exactly and anchor:
            self.merger = Solver(config.model, self.hub.sites, layout, anchor)
        self.growth = SharedElm(model, self.merger) if model and config.model.grows else SharedAdditions(self.merger)
        self.validates = False  # Some site has rows set aside for that.
        self.keeps_model = config.needs_the_model  # Rank 0 must hold all that is trained.

    def start_the_protocol(self, budget: Budget | None, sites: int) -> None:
        """Call this once the merger has been restored."""
        config = self.hub.config
        setting = Setting(
            self.quotas.shares(),
            config.seed,
            self.sync.max_lag,
            self.quotas.total(),
            config.model.sums_exactly,
            budget=budget,
            rate=self.merger.rate(sites),
            monitors=self.hub.loops.need_monitoring or not config.may_go_by_length,
            quorum=config.sync.quorum,
        )
        self.machine = config.definition.coordinator(config.protocol, setting, self.merger)
        # The merger's anchor is then the model that the sites are to start from.
        self.knows_model = self.merger.anchor is not None and (config.definition.keeps_anchor or not self.resume)

    def enrol(self, site: int, ready: m.Ready) -> None:
        self.quotas.enrol(site, ready)
        config = self.hub.config
        if config.definition.needs_equal_sites and set(self.merger.ranks.values()) - {ready.ranks}:
            raise Refusal(f"{config.protocol.name} cannot weigh sites of different sizes. Use fgm, or equal sites.")
        self.merger.ranks[site] = ready.ranks

    def planned_batches(self) -> float | None:
        """At the fastest site."""
        return total * max(self.quotas.shares()) if (total := self.quotas.total()) else None

    def shortfall(self) -> float | None:
        return shortfall(self.merger.steering, self.planned_batches()) if self.merger.steering else None

    def write_model(self, state: State, path: Path) -> None:
        if self.model:
            self.model.save(state, path)
        else:
            write_state(self.merger.layout, {index: torch.tensor(values) for index, values in state.items()}, path)

    def start_for(self, site: int) -> m.Start:
        hub, resume = self.hub, self.resume
        assert hub.claim
        return m.Start(
            attempt=self.attempt,
            token=hub.claim.token,
            site_timeout=hub.config.site_timeout,
            sync=self.sync,
            rate=self.machine.setting.rate,
            share=self.quotas.shares()[site - 1],
            checkpoint=resume.number if resume else None,
            whole=hub.registry.is_whole,
            batches=hub.members.site_batches.get(site, 0),
        )
