"""The handshake by which every site enters a run, whether it is there from the start or dials in later.

    site                                  rank 0
    Arrival: its host and cores           Placement: its GPU, its threads, and keys that it cannot know
    Offer: a summary of its data          Agreement: the schema    (A user's script has neither.)
    Ready: its model's layout             Start: the codec, and where to resume from
    Digest: of the weights that it has    Missed steps or Weights, until the digests agree; then Go

Each site's handshake is a generator of its own, so the others train on meanwhile. Before the run has begun, the
generators wait at each stage for what `opening.py` makes of the first sites' messages.
"""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from mpifgm.compression.segments import Layout, State, checksum, common_segments, first_difference
from mpifgm.errors import INTERRUPTED, ProtocolError, Refusal
from mpifgm.messages import M, Message
from mpifgm.records.live import say
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.hub import Status
from mpifgm.runtime.coordinator.job import Job
from mpifgm.runtime.coordinator.roster import Roster
from mpifgm.runtime.coordinator.setup import Setup
from mpifgm.runtime.node import T, Work
from mpifgm.runtime.phases import RunPhase

_HANDSHAKE = (m.Arrival, m.Offer, m.Ready, m.Digest, m.Weights, m.Farewell)
_FEW_STEPS = 2  # A site may still lack this many when the others begin to wait for it.
_MOST_TRIES = 3
_MOST_RANKS = 1 << 16
_UNFIT = "its weights do not fit its own model, or are not finite"


class _TooLate(Refusal):
    exit_status = INTERRUPTED  # It is no fault of the site's, which is to come again.


class Admission:
    def __init__(self, roster: Roster, job: Job, for_scripts: bool) -> None:
        self._roster, self._hub, self._job, self._for_scripts = roster, roster.hub, job, for_scripts
        # These hold what the sites that are now entering have said so far.
        self.arrivals: dict[int, m.Arrival] = {}
        self.offers: dict[int, m.Offer] = {}
        self.readies: dict[int, m.Ready] = {}
        self.digests: dict[int, m.Digest] = {}
        self.caught_up: set[int] = set()
        # The opening sets these, in this order.
        self.setup: Setup | None = None
        self.may_catch_up = False
        self.is_under_way = False
        self.final_model_for: Callable[[int], m.FinalModel] | None = None  # It is set if the run has finished.
        self.served: set[int] = set()
        self._handshakes: dict[int, tuple[Work[None], deque[Message]]] = {}
        self._has_moved = False
        self._late: list[int] = []
        self._source: tuple[int, m.Digest] | None = None
        self._checksums_at: tuple[int, dict[int, bytes]] | None = None
        self._lent: State | None = None  # Rank 0 does not keep these, but passes them on to the first sites.
        self._owed_weights: dict[tuple[int, ...], list[int]] = {}
        for site in self._hub.members.those(Status.JOINING):
            self.begin(site)

    def begin(self, site: int) -> None:
        self._handshakes[site] = self._admit(site), deque()

    def take(self, site: int, message: Message) -> None:
        if isinstance(message, _HANDSHAKE):
            if len(waiting := self._handshakes[site][1]) > len(_HANDSHAKE):
                raise ProtocolError("it does not wait for answers")
            waiting.append(message)

    def take_frozen(self, state: State) -> None:
        """A site has thawed these, or was asked for them on a newcomer's behalf."""
        merger = self.setup.merger if self.setup else None
        if not merger or merger.anchor is None or not state.keys() <= set(common_segments(merger.layout)):
            raise ProtocolError("it sent weights that nobody asked for")
        if not _fits(state, merger.layout):
            raise ProtocolError(_UNFIT)
        merger.anchor, self._checksums_at = state | merger.anchor, None

    def abandon(self, site: int) -> None:
        for said in (self._handshakes, self.arrivals, self.offers, self.readies, self.digests):
            said.pop(site, None)
        self.caught_up.discard(site)
        if self._source and self._source[0] == site:
            self._source = None

    def advance(self) -> Iterator[int]:
        """Yields each site that has caught up with a run that is under way, which must take it in at once.

        One site's step may be what another waits for, so this goes round until none has moved.
        """
        self._has_moved = bool(self._handshakes)
        while self._has_moved:
            self._has_moved = False
            for site, (work, _) in sorted(self._handshakes.items()):
                with self._roster.blame(site, Exception):
                    if site in self._handshakes and next(work, None) is None:
                        self.abandon(site)
                while self._late:
                    yield self._late.pop()
            self._send_owed_weights()

    def check(self, site: int, ready: m.Ready, layout: Layout, owner: str) -> None:
        """`owner` is whose `layout` it is."""
        if difference := first_difference(layout, ready.layout, rules_too=True):
            raise Refusal(
                f"The models differ: {owner} has {difference[0]} where rank {site} has {difference[1]}. "
                "Build the same model on every rank."
            )
        if not self._roster.has_our_config(ready):
            raise Refusal(f"Rank {site} has another config than {owner}. Give every rank the same one.")
        if not 0 < ready.ranks <= _MOST_RANKS or min(ready.examples, ready.total_steps) < 0:
            raise ProtocolError("it has no such number of ranks, examples or steps")

    def _admit(self, site: int) -> Work[None]:
        hub = self._hub
        self.arrivals[site] = yield from self._hear(site, m.Arrival)
        hub.send(site, (yield from self._until(lambda: self._roster.place(site, self.arrivals))))
        if not self._for_scripts:
            self.offers[site] = yield from self._hear(site, m.Offer)
            hub.send(site, m.Agreement((yield from self._until(lambda: hub.about.get("schema")))))
        self.readies[site] = ready = yield from self._hear(site, m.Ready)
        if self._job.sites and site not in self._job.sites:
            raise Refusal("The other sites of this run were started by mpifgm launch. Start all in the same way.")
        yield from self._until(lambda: self.final_model_for or self.setup)
        if self.final_model_for:
            hub.send(site, self.final_model_for(site))
            yield from self._hear(site, m.Farewell)
            self.served.add(site)
            return
        setup = self.setup
        assert setup
        self.check(site, ready, setup.layout, "the run")
        setup.enrol(site, ready)
        hub.send(site, setup.start_for(site))
        self.digests[site] = report = yield from self._hear(site, m.Digest)
        is_from_another_start = not setup.resume and 0 <= report.attempt != setup.attempt and report.round
        if is_from_another_start and report.batches > hub.members.site_batches.get(site, 0):
            raise Refusal(
                "The coordinator has lost its checkpoints, and with them what this site has trained. "
                "Start the site again, with another --out."
            )
        yield from self._until(lambda: self.may_catch_up)
        if not hub.registry.is_whole:
            yield from self._find_the_model(site, setup)
            yield from self._catch_up(site, report, setup)
        hub.members.count_batches(site, max(0, report.batches))
        if not hub.live and not self.is_under_way:
            self.caught_up.add(site)
            yield from self._until(lambda: site in hub.live)
        elif not self.is_under_way or hub.config.timing != "free":
            raise Refusal(f'Under timing = "{hub.config.timing}" no site can join a run that has begun.')
        elif hub.phase.now not in (RunPhase.TRAINING, RunPhase.STOPPING):
            raise _TooLate("the run has finished training; start both sides again for the final model")
        else:
            self._late.append(site)

    def _find_the_model(self, site: int, setup: Setup) -> Work[None]:
        """Where rank 0 builds no model, the run starts from the first site's. That is sent only if it is needed."""
        while not setup.knows_model:
            if not self._source:
                saved_by = setup.resume.source if setup.resume else 0
                first = saved_by if saved_by in self.digests else min(self.digests)
                self._source = first, self.digests[first]
            source, theirs = self._source
            if site != source:
                yield from self._until(lambda: setup.knows_model or not self._source)
            else:
                yield from self._learn_from(site, theirs, setup)

    def _learn_from(self, site: int, theirs: m.Digest, setup: Setup) -> Work[None]:
        """Asks for the tensors that another site lacks, and for those that rank 0 must keep."""
        merger, keeps = setup.merger, setup.keeps_model
        layout, common = merger.layout, common_segments(merger.layout)
        if len(theirs.checksums) != len(common):
            raise ProtocolError("its digests do not fit its own model")
        checksums = dict(zip(common, theirs.checksums, strict=True))
        lacking = [segments for report in self.digests.values() if (segments := report.differing(checksums, layout))]
        wanted = set().union(*lacking)
        if self._hub.config.needs_the_model or (wanted and merger.anchor):
            wanted, keeps = set(common), True
        elif keeps:
            wanted |= {index for index in common if not layout[index].frozen}
        state: State = {}
        if wanted:
            self._hub.send(site, m.SendWeights(tuple(sorted(wanted))))
            state = (yield from self._hear(site, m.Weights)).state
        if state.keys() != wanted or not _fits(state, layout):
            raise ProtocolError(_UNFIT)
        if keeps:
            merger.anchor = (merger.anchor or {}) | state
        self._lent = None if keeps else state
        merger.checksums, setup.knows_model = checksums, True
        if lacking:
            say(f"site {site}'s weights replace those of {len(lacking)} others; seed all alike to send none")

    def _catch_up(self, site: int, report: m.Digest, setup: Setup) -> Work[None]:
        """Sends the steps that the site has missed if the journal has them, and otherwise the tensors that differ."""
        machine, layout = setup.machine, setup.merger.layout
        yield from self._fetch_frozen(report, setup)
        counts_as_we_do = report.attempt == setup.attempt or (report.attempt < 0 and not setup.resume)
        is_sure = not report.differing(self._checksums(setup), layout)
        has_round = machine.round if is_sure else report.round if counts_as_we_do else None
        for tries in range(_MOST_TRIES + 1):
            if is_sure and (has_round == machine.round or not self._hub.config.definition.has_rounds):
                return
            missed = None if has_round is None else machine.journal.since(has_round)
            is_near = tries == _MOST_TRIES or (is_sure and missed is not None and len(missed) <= _FEW_STEPS)
            by_steps = bool(missed) and (is_sure or not tries)
            if by_steps:
                self._hub.send(site, m.Missed(missed or ()))
            else:
                self._owed_weights.setdefault(tuple(report.differing(self._checksums(setup), layout)), []).append(site)
            if self._hub.live or self.is_under_way:  # The model may move at any moment.
                self._send_owed_weights()
            if is_near:
                return
            has_round, expected = machine.round, self._checksums(setup)
            report = yield from self._hear(site, m.Digest)
            is_sure = not (by_steps and report.differing(expected, layout))

    def _fetch_frozen(self, report: m.Digest, setup: Setup) -> Work[None]:
        """A newcomer may have built otherwise what rank 0 was never sent. A site that has trained keeps its own."""
        hub, merger = self._hub, setup.merger

        def lacking() -> tuple[int, ...]:
            known = self._at_hand(setup)
            return tuple(index for index in report.differing(merger.checksums, merger.layout) if index not in known)

        while not report.keeps_state and (segments := lacking()):
            if setup.resume and not hub.live:
                raise Refusal(
                    f"This site's frozen {merger.layout[segments[0]].name} is not the run's, and the coordinator has "
                    "no copy. Build it as at the other sites, or start one of those first."
                )
            holder = min((yield from self._until(lambda: hub.live)))
            hub.send(holder, m.SendWeights(segments))
            yield from self._until(lambda: not lacking() or holder not in hub.live)  # noqa: B023

    def _send_owed_weights(self) -> None:
        """All at once, so that the wire holds one copy of them."""
        owed, self._owed_weights = self._owed_weights, {}
        for segments, sites in owed.items():
            assert self.setup
            known = self._at_hand(self.setup)
            self._hub.broadcast(m.Weights({index: known[index] for index in segments}), sites)

    def _at_hand(self, setup: Setup) -> State:
        return (setup.merger.anchor or {}) if self._lent is None else self._lent

    def _checksums(self, setup: Setup) -> dict[int, bytes]:
        """They are of the tensors that rank 0 can send."""
        merger = setup.merger
        if not self._checksums_at or self._checksums_at[0] != setup.machine.round:
            known = self._at_hand(setup)
            checksums = {index: checksum(known[index]) for index in common_segments(merger.layout) if index in known}
            self._checksums_at = setup.machine.round, checksums
        return self._checksums_at[1]

    def _hear(self, site: int, kind: type[M]) -> Work[M]:
        message = (yield from self._until(lambda: self._handshakes[site][1])).popleft()
        if not isinstance(message, kind):
            raise ProtocolError(
                f"it sent {type(message).__name__} where {kind.__name__} was due. Start the same program on every rank"
            )
        return message

    def _until(self, condition: Callable[[], T | None]) -> Work[T]:
        while not (result := condition()):
            yield False
        self._has_moved = True
        return result

    def let_in_the_first(self) -> None:
        hub, setup = self._hub, self.setup
        assert setup
        hub.members.set_all(self.caught_up, Status.TRAINING)
        self._lent = None
        setup.machine.live = set(hub.live)
        for site, quota in setup.quotas.dealt().items():
            hub.send(site, m.Go(0, quota))


def _fits(state: State, layout: Layout) -> bool:
    for index, values in state.items():
        segment = layout[index]
        if values.dtype != segment.anchor_dtype or (segment.is_exchanged and values.shape != segment.shape):
            return False
        if segment.is_exchanged and not segment.frozen and not np.isfinite(values).all():
            return False
    return True
