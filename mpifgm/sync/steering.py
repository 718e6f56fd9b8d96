"""Planning each round from what the rounds before it have shown.

`plan` and `observe` are pure. Like sites train on their own for eight batches, and send a sparse message whose bit
rate starts high and falls. Unlike sites keep *close*: they wait for each other every two batches, and send each matrix
at a low rank. That bit rate or rank is the *need*. A saving, a density, a budget and the link are each a cap on the
same rate, and the lowest holds.

Only numbers from the sites' messages are used, and the link if the runtime gives one. So a deterministic run stays so.
"""

import math
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mpifgm.compression.segments import ddp_bytes
from mpifgm.compression.sparse import DENSEST, bits_for
from mpifgm.protocols.base import Note, Rate, Stateful
from mpifgm.sync import heterogeneity
from mpifgm.sync.config import SPARSE_ROUND, Sync
from mpifgm.sync.heterogeneity import Sample
from mpifgm.sync.rate import ROUND_OVERHEAD, START_OVERHEAD, Size, messages_a_site

CLOSE_ROUND = 2  # On disjoint classes, rounds of one batch were no better, and rounds of four lost over a point.
_EARLY_BIT_RATE = 0.32  # Over the root of the batches, it gave DDP's loss to the small language models.
_LATE_BIT_RATE = 0.012  # With this floor, the `gpt` preset saves 400 times.
_SMALL_MODEL = 100_000  # A smaller model may send as much as one of this size, because its headers cost as much.
_WIDE_MODEL = 2e6  # Beyond this size, the need falls with the cube root of the parameters,
_WIDEST_MODEL = 30e6  # and this is about the largest size on which that was tried.
_CLOSE_RANK = 32  # At this rank, the tuning tasks with disjoint classes ended within two points of DDP.
_LEAST_SAVING = 33  # Unless the user asks for more, a run stays under a thirtieth of DDP's bytes.
_FLUSH_SHARE = 0.1  # The last message empties the residuals with this share of all the bits that were sent before,
_SHORT_RUN = 25  # and with at least a bit a parameter in a run this short, whose training is mostly still in them.
_LEAST_MESSAGE = 4 * ROUND_OVERHEAD  # Where very little may be sent, rounds grow so that it is not mostly headers,
_LONGEST_ROUND = 128  # but a site is still heard this often.
LINK_SHARE = 0.55  # An exchange that takes this share of a round is still hidden behind the training.
_WHITENING_AGREEMENT = 0.3  # Fine-tunes that whitening harmed never agreed above 0.24, and the others passed 0.34.


class State(NamedTuple):
    batches: int = 0  # These were trained at the fastest site of each round.
    bits_sent: float = 0.0  # Each site has sent this many for each parameter.
    saving: float = 0.0
    credit: float = 0.0  # These are bytes that the saving allowed, and that were not sent.
    agreement: float = 0.0  # This is the highest that any round has shown.
    persistence: float = 0.0
    are_unlike: bool = False
    samples: tuple[Sample, ...] = ()


class Limits(NamedTuple):
    sync: Sync
    size: Size
    sites: int
    link_bits: float | None = None  # A site's link carries this many while a batch is trained.
    allowance: float = math.inf  # A budget leaves these bytes for each batch of the fastest site.


class Plan(NamedTuple):
    rate: Rate = Rate()
    limited_by: str = ""


class RoundStats(NamedTuple):
    sites: int
    batches: int  # This many were trained at the fastest site,
    all_batches: int  # and this many at all of them.
    payload_bytes: int
    agreement: float | None = None
    signs: dict[int, np.ndarray] = {}  # See `heterogeneity.py`.


def plan(state: State, limits: Limits) -> Plan:
    sync, size, sites = limits[:3]
    caps = _caps(state, limits)
    limited_by = min(caps, key=caps.__getitem__)
    bit_rate = caps[limited_by]
    is_close = _keeps_close(state, sync)
    least_bits = 8 * _LEAST_MESSAGE / size.parameters
    if is_close:
        least_bits = max(least_bits, 4 * _bits_a_rank(limits))
    longest = SPARSE_ROUND if limited_by in ("need", "setting") else _LONGEST_ROUND
    length = min(longest, max(CLOSE_ROUND if is_close else SPARSE_ROUND, math.ceil(least_bits / bit_rate)))
    rate = Rate(
        bit_rate=bit_rate if sync.densest else min(bit_rate, bits_for(DENSEST) / length),
        length=length,
        flush=flush(state, limited_by),
        own_weight=1 / math.sqrt(sites),
        whitens=not is_close and (sites == 1 or state.agreement > _WHITENING_AGREEMENT),
        waits=is_close and sync.may_wait,
        shares_moments=is_close and state.batches % SPARSE_ROUND < length,
        rank=max(1, round(bit_rate * length / _bits_a_rank(limits))) if is_close else 0,
        sites=sites if is_close else 0,
    )
    return Plan(rate, limited_by)


def observe(state: State, stats: RoundStats, limits: Limits, bit_rate: float) -> State:
    batches, saving = state.batches + stats.batches, limits.sync.saving or _LEAST_SAVING
    overhead = stats.sites * (ROUND_OVERHEAD + (0 if state.batches else START_OVERHEAD))
    allowed = ddp_bytes(_charged(limits), stats.sites, stats.all_batches) / saving
    credit = _credit(state, saving) + allowed - stats.payload_bytes - overhead
    samples, persistence = heterogeneity.followed(state.samples, Sample(batches, stats.signs), state.persistence)
    agreement = max(state.agreement, stats.agreement or 0.0)
    return State(
        batches=batches,
        bits_sent=state.bits_sent + bit_rate * stats.batches,
        saving=saving,
        credit=credit,
        agreement=agreement,
        persistence=persistence,
        are_unlike=heterogeneity.are_unlike(persistence, batches, agreement, state.are_unlike),
        samples=samples,
    )


def need(state: State, limits: Limits) -> float:
    parameters = limits.size.parameters
    if _keeps_close(state, limits.sync):
        return _CLOSE_RANK * _bits_a_rank(limits) / CLOSE_ROUND
    floor = _LATE_BIT_RATE * max(1.0, _SMALL_MODEL / parameters)
    falling = max(floor, _EARLY_BIT_RATE / math.sqrt(_SHORT_RUN + state.batches))
    for_its_size = np.clip(parameters / _WIDE_MODEL, 1, _WIDEST_MODEL / _WIDE_MODEL) ** (-1 / 3)
    # A step that is not relayed is compressed a second time, and half as much again makes up for that.
    twice = 1.0 if limits.sync.relays(limits.sites) else 1.5
    return min(bits_for(DENSEST) / SPARSE_ROUND, float(falling * for_its_size * twice))


def flush(state: State, limited_by: str) -> float:
    """The further bits of the run's last message, for each parameter. A cap of the user's leaves no room for any."""
    usual = min(1.0, _FLUSH_SHARE * state.bits_sent)
    return {"need": max(usual, (_SHORT_RUN / max(1, state.batches)) ** 2), "link": usual}.get(limited_by, 0.0)


def _keeps_close(state: State, sync: Sync) -> bool:
    """A budget's bound on a message, and a density, speak of sparse messages alone."""
    return state.are_unlike and not sync.densest


def _credit(state: State, saving: float) -> float:
    """What another saving left unspent is not this one's to spend."""
    return state.credit if state.saving == saving else 0.0


def _caps(state: State, limits: Limits) -> dict[str, float]:
    """The need is a cap only where the user has set none."""
    sync, caps = limits.sync, dict[str, float]()
    if sync.saving:
        caps["saving"] = _at_saving(state, limits, sync.saving)
    if sync.density:
        caps["setting"] = bits_for(sync.density) / SPARSE_ROUND
    if sync.has_budget and limits.allowance == math.inf:  # The run has yet to begin.
        caps["budget"] = bits_for(sync.densest or 1.0) / SPARSE_ROUND
    elif sync.has_budget:
        for_payloads = max(limits.allowance / 2, limits.allowance - limits.sites * ROUND_OVERHEAD / SPARSE_ROUND)
        caps["budget"] = _bit_rate_of(for_payloads, limits)
    link = math.inf if limits.link_bits is None else _bit_rate_of(limits.sites * limits.link_bits / 8, limits)
    if not caps:
        caps["need"] = min(need(state, limits), _at_saving(state, limits, _LEAST_SAVING))
        if sync.spends_link and caps["need"] < LINK_SHARE / 2 * link < math.inf:
            caps = {"link": LINK_SHARE / 2 * link}
    return {"link": LINK_SHARE * link} | caps


def _at_saving(state: State, limits: Limits, saving: float) -> float:
    """Whatever was sent beyond the saving, or short of one that was asked for, is made up for over a few rounds."""
    a_batch = ddp_bytes(_charged(limits), max(2, limits.sites), limits.sites) / saving
    a_round = max(SPARSE_ROUND * a_batch, _LEAST_MESSAGE * limits.sites * messages_a_site(limits.sync, limits.sites))
    correction = np.clip(1 + _credit(state, saving) / (3 * a_round), 0.2, 3 if limits.sync.saving else 1)
    return _bit_rate_of(float(a_batch * correction), limits)


def _charged(limits: Limits) -> int:
    return limits.size.parameters if limits.sync.saving else max(_SMALL_MODEL, limits.size.parameters)


def _bit_rate_of(size: float, limits: Limits) -> float:
    """`size` is the bytes on all links together, while each site trains one batch."""
    return 8 * size / (limits.sites * messages_a_site(limits.sync, limits.sites) * limits.size.parameters)


def _bits_a_rank(limits: Limits) -> float:
    """The bits of a sparse message, for each parameter, that cost a link as much as one rank each way."""
    return 2 * limits.size.bits_a_rank / messages_a_site(limits.sync, limits.sites)


class Steering(Stateful):
    """It holds the state between rounds, and the plan of the round that is under way."""

    saved: ClassVar[tuple[str, ...]] = ("state", "plan")
    state: State
    plan: Plan

    def __init__(self, sync: Sync, size: Size) -> None:
        self.limits, self.state, self.plan = Limits(sync, size, sites=1), State(), Plan()
        self.notes: list[Note] = []

    def set_limits(self, **changes: Any) -> None:
        self.limits = self.limits._replace(**changes)

    def rate(self, sites: int, allowance: float = math.inf) -> Rate:
        self.set_limits(sites=sites, allowance=allowance)
        before, self.plan = self.plan, plan(self.state, self.limits)
        if self.plan.limited_by != before.limited_by:
            self.notes.append(Note(f"by {self.plan.limited_by}"))
        return self.plan.rate

    def observe(self, stats: RoundStats) -> None:
        before, self.state = self.state, observe(self.state, stats, self.limits, self.plan.rate.bit_rate)
        if stats.sites > 1:
            allowed = ddp_bytes(self.limits.size.parameters, stats.sites, stats.all_batches)
            self.notes.append(Note("saving", allowed / (stats.payload_bytes + ROUND_OVERHEAD * stats.sites)))
        if self.state.are_unlike != before.are_unlike:
            self.notes.append(Note("unlike" if self.state.are_unlike else "alike", self.state.persistence))
