"""Letting one site in, while the others train on: what it has, what it lacks, and its share of the batches."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from mpifgm.compression.segments import Segment, State, digest_of, first_difference
from mpifgm.data.config import deal
from mpifgm.errors import FINISHED, ProtocolError, Refusal
from mpifgm.messages import Message, Send
from mpifgm.protocols.base import Note
from mpifgm.protocols.rounds import RoundCoordinator
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.delivery import Delivery
from mpifgm.runtime.coordinator.membership import Status
from mpifgm.runtime.coordinator.opening import Opened, weigh_sites
from mpifgm.runtime.coordinator.recording import Recorder
from mpifgm.runtime.coordinator.serving.hub import OpenHub
from mpifgm.runtime.node import Steps, fingerprint, say
from mpifgm.runtime.phases import RunPhase

M = TypeVar("M", bound=Message)

_FEW_STEPS = 2  # that a site may still lack when the others begin to wait for it
_MOST_TRIES = 3  # to get that near


class Door:
    """Until the run has begun, sites wait here at each stage for what `serving.opening` makes of them."""

    def __init__(self, hub: OpenHub, brief: Callable[[], str], for_scripts: bool) -> None:
        self._hub, self._brief, self._for_scripts = hub, brief, for_scripts
        self.offers: dict[int, m.Offer] = {}
        self.readies: dict[int, m.Ready] = {}
        self.caught_up: set[int] = set()
        self.opened: Opened | None = None
        self._begun: tuple[Delivery, Recorder] | None = None
        self._digest: tuple[int, bytes] = -1, b""
        self._donor: int | None = None
        hub.admission = self._admit

    def let_in_the_first(self) -> None:
        hub, opened = self._hub, self.opened
        assert opened
        for site in self.caught_up:
            hub.members.mark(site, Status.TRAINING)
        opened.machine.live = set(hub.live)
        quotas = self._quotas()
        for site in sorted(hub.live):
            hub.send(site, m.Go(0, quotas.get(site)))

    def on_begun(self, delivery: Delivery, recorder: Recorder) -> None:
        self._begun, hub, lose = (delivery, recorder), self._hub, self._hub.on_loss
        for site in sorted(hub.live):
            recorder.note(Note("joined", hub.members.site_batches[site], site=site))

        def on_loss(site: int) -> None:
            assert lose
            with delivery.acting():
                lose(site)
            self._deal_anew()

        hub.on_loss = on_loss

    def _admit(self, site: int) -> Steps[None]:
        hub = self._hub
        try:
            arrival = yield from self._hear(site, m.Arrival)
            hub.send(
                site,
                m.Place(
                    0,
                    len(arrival.cores),
                    hub.config.data.drift_at,
                    "runs/site",
                    hub.config.format,
                    hub.sites,
                    self._brief(),
                ),
            )
            if not self._for_scripts:
                self.offers[site] = yield from self._hear(site, m.Offer)
                yield from _until(lambda: "schema" in hub.about)
                hub.send(site, m.Agreement(hub.about["schema"]))
            self.readies[site] = ready = yield from self._hear(site, m.Ready)
            yield from _until(lambda: self.opened)
            yield from self._enter(site, ready)
        finally:
            self.offers.pop(site, None)
            self.readies.pop(site, None)
            self.caught_up.discard(site)
            self._donor = None if self._donor == site else self._donor

    def _enter(self, site: int, ready: m.Ready) -> Steps[None]:
        hub, opened = self._hub, self.opened
        assert opened and hub.claim
        self._check(ready, site)
        sync, batches = tuple(opened.machine.setting.sync), hub.members.site_batches.get(site, 0)
        hub.send(site, m.Start(opened.attempt, hub.claim.token, hub.config.format, sync, None, False, batches))
        report = yield from self._hear(site, m.Digest)
        attempt, round, claimed = report.standing or (-1, 0, 0)
        if not opened.resume and 0 <= attempt != opened.attempt and round and claimed > batches:
            raise Refusal(
                "The coordinator has lost its checkpoints, and with them what this site has trained. "
                "Start the site again, with another --out."
            )
        yield from self._get_an_anchor(site)
        yield from self._catch_up(site, report)
        hub.members.count_batches(site, max(0, claimed))
        if not self._begun and not hub.live:
            self.caught_up.add(site)
            yield from _until(lambda: hub.live)
        elif not self._begun or hub.mail.conducted:
            raise Refusal(f'Under timing = "{hub.config.timing}" no site can join a run that has begun.')
        elif hub.phase.now not in (RunPhase.TRAINING, RunPhase.STOPPING) or hub.members.all_done:
            hub.turn_away(site, FINISHED, "the run has finished training")
        else:
            self._join_in(site, *self._begun)

    def _check(self, ready: m.Ready, site: int) -> None:
        config, opened = self._hub.config, self.opened
        assert opened
        if difference := first_difference(opened.merger.layout, [Segment(*values) for values in ready.layout]):
            raise Refusal(f"The run's model has {difference[0]} where this site's has {difference[1]}. Build the same.")
        if self._for_scripts and ready.fingerprint != fingerprint(config):
            raise Refusal("This site gives join other settings than the run has. Give every site the same.")
        if not 0 < ready.ranks <= 1 << 16:
            raise ProtocolError("it has no such number of ranks")
        weigh_sites(config, opened.merger, {site: ready.ranks})

    def _get_an_anchor(self, site: int) -> Steps[None]:
        """Rank 0 builds no script's model, but must have one for those who come later."""
        assert self.opened
        merger = self.opened.merger
        yield from _until(lambda: merger.anchor is not None or self._donor is None)
        if merger.anchor is None:
            self._donor = site
            self._hub.send(site, m.Donate())
            state = (yield from self._hear(site, m.Weights)).state
            if not _fits(state, self._hub.segments):
                raise ProtocolError("its weights do not fit its own model, or are not finite")
            merger.anchor = state

    def _catch_up(self, site: int, report: m.Digest) -> Steps[None]:
        hub, opened = self._hub, self.opened
        assert opened and opened.merger.anchor is not None
        machine, (attempt, round, _) = opened.machine, report.standing or (-2, 0, 0)
        in_our_count = attempt == opened.attempt or (attempt == -1 and not opened.resume)
        has: int | None = round if in_our_count else None
        sure = report.value == self._anchors_digest()
        has = machine.round if sure else has
        for tries in range(_MOST_TRIES + 1):
            missed = None if has is None else machine.journal.since(has)
            if sure and (has == machine.round or not isinstance(machine, RoundCoordinator)):
                return
            last = tries == _MOST_TRIES or (sure and missed is not None and len(missed) <= _FEW_STEPS)
            by_steps = bool(missed) and (sure or not tries)
            hub.send(site, m.Missed(missed or ()) if by_steps else m.Weights(opened.merger.anchor))
            if last:
                return
            has, expected = machine.round, self._anchors_digest()
            sure = (yield from self._hear(site, m.Digest)).value == expected or not by_steps

    def _join_in(self, site: int, delivery: Delivery, recorder: Recorder) -> None:
        hub = self._hub
        assert self.opened
        hub.members.mark(site, Status.TRAINING)
        stopped = hub.phase.now is RunPhase.STOPPING
        quota = hub.members.site_batches[site] if stopped else self._quotas().get(site)
        hub.send(site, m.Go(self.opened.machine.round, quota))
        say(f"site {site} ({hub.status.names.get(site)}) has joined")
        recorder.note(Note("joined", hub.members.site_batches[site], site=site))
        self._deal_anew()
        with delivery.acting():
            hub.mail.post(self.opened.machine.admit(site))

    def _deal_anew(self) -> None:
        hub = self._hub
        if hub.phase.now is RunPhase.TRAINING and not hub.mail.conducted:
            hub.mail.post([Send(site, m.Quota(quota)) for site, quota in self._quotas().items()])

    def _quotas(self) -> dict[int, int]:
        """The batches that remain, dealt among the sites that can still train them."""
        hub, total = self._hub, self._hub.config.stop.batches
        sites = sorted(hub.live - hub.members.those(Status.DONE))
        if not (total and sites):
            return {}
        rates = hub.config.data.shares(
            len(hub.config.data.rates) if isinstance(hub.config.data.rates, list) else hub.sites
        )
        present = sum(rates[site - 1] for site in sites)
        shares = [rates[site - 1] / present for site in sites]
        more = deal(max(0, total - hub.members.batches), shares)
        return {site: hub.members.site_batches[site] + batches for site, batches in zip(sites, more, strict=True)}

    def _anchors_digest(self) -> bytes:
        assert self.opened and self.opened.merger.anchor is not None
        if self._digest[0] != self.opened.machine.round:
            self._digest = self.opened.machine.round, digest_of(self.opened.merger.anchor)
        return self._digest[1]

    def _hear(self, site: int, kind: type[M]) -> Steps[M]:
        message = yield from self._hub.hear(site)
        if not isinstance(message, kind):
            raise ProtocolError(f"{kind.__name__} was due, not {type(message).__name__}")
        return message


def _until(condition: Callable[[], object]) -> Steps[None]:
    while not condition():
        yield False


def _fits(state: State, segments: dict[int, Segment]) -> bool:
    return state.keys() == segments.keys() and all(
        (state[index].shape, state[index].dtype) == (segment.shape, segment.anchor_dtype)
        and (segment.frozen or np.isfinite(state[index]).all())
        for index, segment in segments.items()
    )
