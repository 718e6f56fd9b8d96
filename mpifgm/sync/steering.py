"""The one controller, which plans each round from what the rounds before it have shown, and from the limits.

`plan` and `observe` are pure. A round is as short, its step as prompt and its message as full as they can be without
slowing the sites. The time that rounds may take is generous at first, when a model changes fastest, and falls to a
tenth. A saving, a density, a budget and the link are each a cap on the bit rate, and the lowest holds.

Unlike sites keep *close*: they have the shortest rounds whatever those cost, and send each matrix at a low rank. So are
the first messages of a run that has fewer bits than it needs.

A deterministic run is told nothing that goes by the clock, so it stays deterministic.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from mpifgm.compression.segments import ddp_bytes
from mpifgm.compression.sparse import DENSEST, bits_for, most_bits
from mpifgm.compression.update import Rate
from mpifgm.protocols.base import Note, Stateful
from mpifgm.protocols.pacing import SHORTEST_ROUND
from mpifgm.sync import heterogeneity
from mpifgm.sync.config import ROUND_OVERHEAD, SPARSE_ROUND, START_OVERHEAD, Size, Sync, messages_a_site
from mpifgm.sync.heterogeneity import Sample

_LEAST_SAVING = 33  # Unless the user asks for more, a run stays under a thirtieth of DDP's bytes.
LINK_SHARE = 0.55  # An exchange may take this share of a round. More would risk waiting for the link.
_OVERHEAD, _EARLY_OVERHEAD = 0.1, 2.0  # Rounds may add these shares to the sites' time, late and early in a run.
_EARLY_BATCHES = 150  # Around this batch, the one gives way to the other. A later turn favours the model over time.
_MOST_WAIT = 0.25  # A wait gets half of that share, and this at most. More gives a better model, but later.
_CODED_A_SECOND = 1e8  # A core packs or unpacks about this many bits. A higher figure gives fuller, dearer messages.
_LEAST_BIT_RATE = 0.012  # However dear its rounds, a run sends this much,
_FIRST_NEED = 25  # and more until the square of this many batches.
_SMALL_MODEL = 100_000  # A smaller model may send as much as one of this size, because its headers cost as much.
_CLOSE_RANK = 32  # A higher rank carries more of unlike sites' pulls, for more bytes.
_FLUSH_SHARE = 0.15  # Under a cap, this share of the bits is kept for the last message, which empties the residuals.
_LEAST_MESSAGE = 4 * ROUND_OVERHEAD  # Where very little may be sent, rounds grow so that it is not mostly headers,
_LONGEST_ROUND = 128  # but a site is still heard this often.
_FADING = 0.95  # A residual keeps this share over a batch. Less suits high learning rates, and loses training at low.
_EARLY_WHITENING = 0.5  # More would weaken the strongest directions, in which a run makes its first progress.
_MOST_INERTIA = 0.8  # A site then looks four drifts ahead at most. More overshoots at a high learning rate.
_LASTING = 0.2  # Nothing fades once the sites' common direction lasts this well, as it does at a low learning rate.
_STARVED = 3.5  # A run that needs this many times its bits is warned. A lower figure warns runs that end well.
_SETTLING_BATCHES = 24  # Until then, a model moves mostly one way, and the rounds have yet to measure the link.
_USUAL_RUN = 600


class State(NamedTuple):
    batches: int = 0  # These were trained at the fastest site of each round.
    bits_sent: float = 0.0  # Each site has sent this many for each parameter.
    saving: float = 0.0
    credit: float = 0.0  # These are bytes that the saving allowed, and that were not sent.
    agreement: float = 0.0  # This is the highest that any round has shown.
    persistence: float = 0.0
    are_unlike: bool = False
    samples: tuple[Sample, ...] = ()
    lasting: float = 0.0
    news: heterogeneity.News = heterogeneity.News()
    speed: float = 1.0  # See `whitening.py`. It is the mean over the model's values, in the last round.


class Limits(NamedTuple):
    sync: Sync
    size: Size
    sites: int
    link_bits: float | None = None  # A site's link carries this many while a batch is trained.
    allowance: float = math.inf  # A budget leaves these bytes for each batch of the fastest site.
    round_cost: float = 0.0  # A site's own work on a round takes as long as this many batches,
    exchange: float = 0.0  # and its step comes this many after its drift has gone.
    batch_seconds: float = math.inf


class Plan(NamedTuple):
    rate: Rate = Rate()
    limited_by: str = ""


class RoundStats(NamedTuple):
    sites: int
    batches: int  # This many were trained at the fastest site,
    all_batches: int  # and this many at all of them.
    payload_bytes: int
    signs: dict[int, np.ndarray] = {}  # See `heterogeneity.py`.
    slow: float = 0.0  # This is the mean of the sites' `Gauges.slow`.


def plan(state: State, limits: Limits) -> Plan:
    sync, size, sites = limits[:3]
    caps = _caps(state, limits)
    limited_by = min(caps, key=caps.__getitem__)
    bit_rate = caps[limited_by]
    is_close, is_capped = _keeps_close(state, sync), limited_by in ("saving", "link")
    length, lag = (SHORTEST_ROUND, 0) if is_close else _length_and_lag(state, limits)
    least_bits = max(8 * _LEAST_MESSAGE / size.parameters, 4 * _bits_a_rank(limits) * is_close)
    longest = SPARSE_ROUND if limited_by in ("need", "setting") else _LONGEST_ROUND
    fullness = bit_rate / _LEAST_BIT_RATE  # Small messages say more if they come less often, and less fades meanwhile.
    length = min(longest, max(length, math.ceil(least_bits / bit_rate), math.ceil(SPARSE_ROUND / max(1.0, fullness))))
    rank = _rank(state, limits, limited_by, bit_rate, length)
    lag = 0 if rank else lag  # Factors take most of a drift out of the weights, so a site would learn it twice.
    rate = Rate(
        bit_rate=bit_rate if sync.densest else min(bit_rate, bits_for(DENSEST) / length),
        length=length,
        flush=flush(state, limited_by),
        own_weight=1 / math.sqrt(sites),
        whitens=not is_close,
        waits=sync.may_wait and not lag,
        shares_moments=is_close and state.batches % SPARSE_ROUND < length,
        rank=rank,
        sites=sites if is_close else 0,
        lag=lag if sync.may_wait else 0,
        fading=_FADING ** (state.speed * min(1.0, fullness) * (1 - min(1.0, max(0.0, state.lasting / _LASTING)))),
        whitened_share=_EARLY_WHITENING if state.batches < _SETTLING_BATCHES else 1.0,
        inertia=min(_MOST_INERTIA, max(0.0, state.news.inertia)),
        keeps_statistics=size.has_statistics and is_capped and not _needs_statistics(state, length),
    )
    return Plan(rate, limited_by)


def observe(state: State, stats: RoundStats, limits: Limits, rate: Rate) -> State:
    batches, saving = state.batches + stats.batches, limits.sync.saving or _LEAST_SAVING
    overhead = stats.sites * (ROUND_OVERHEAD + (0 if state.batches else START_OVERHEAD))
    allowed = ddp_bytes(_charged(limits), stats.sites, stats.all_batches) / saving
    sample = Sample(batches, {} if rate.keeps_statistics else stats.signs)
    samples, persistence, lasting = heterogeneity.followed(state.samples, sample, state.persistence, state.lasting)
    agreement = max(state.agreement, heterogeneity.agreement([own[0] for own in stats.signs.values()]) or 0.0)
    are_unlike = heterogeneity.are_unlike(persistence, batches, agreement, state.are_unlike)
    if are_unlike and not state.are_unlike:
        samples = ()  # Keeping close turns the departures, so beside earlier ones the sites would seem alike.
    return State(
        batches=batches,
        bits_sent=state.bits_sent + rate.bit_rate * stats.batches,
        saving=saving,
        credit=_credit(state, saving) + allowed - stats.payload_bytes - overhead,
        agreement=agreement,
        persistence=persistence,
        are_unlike=are_unlike,
        samples=samples,
        lasting=lasting,
        news=state.news.after(stats.signs),
        speed=max(0.0, 1 - stats.slow / limits.size.parameters) if stats.batches else state.speed,
    )


def need(state: State, limits: Limits) -> float:
    """The least bit rate that trains well. Only a cap gives less."""
    if _keeps_close(state, limits.sync):
        return _CLOSE_RANK * _bits_a_rank(limits) / SHORTEST_ROUND
    early = _FIRST_NEED / math.sqrt(_FIRST_NEED + state.batches)
    small = _SMALL_MODEL / limits.size.parameters
    return min(bits_for(DENSEST) / SPARSE_ROUND, _LEAST_BIT_RATE * max(1.0, early, small))


def flush(state: State, limited_by: str) -> float:
    """The further bits of a flush's message, for each parameter. A density or a budget leaves no room for any."""
    if limited_by in ("saving", "link"):
        return min(most_bits(), _FLUSH_SHARE * state.bits_sent)
    return most_bits() if limited_by == "need" else 0.0


def _rank(state: State, limits: Limits, limited_by: str, bit_rate: float, length: int) -> int:
    """It is zero for a sparse message."""
    sync, size, ranks = limits.sync, limits.size, bit_rate * length / _bits_a_rank(limits)
    if _keeps_close(state, sync):
        return max(1, round(ranks))
    is_short_of_bits = limited_by in ("saving", "link") and bit_rate < need(state, limits)
    can_factor = sync.may_wait and not sync.densest and size.bits_of_vectors < bit_rate * length
    if is_short_of_bits and can_factor and state.batches < _SETTLING_BATCHES:
        return round(ranks * size.bits_a_rank / size.bits_a_rank_with_tables)
    return 0


def _needs_statistics(state: State, length: int) -> bool:
    """They travel exactly, which could take most of a small message. So they go only when a sample is due."""
    if state.are_unlike or not state.samples:
        return True
    return state.batches + length - state.samples[-1].batches >= heterogeneity.LAG


def _overhead(state: State) -> float:
    """The share of a site's time that the rounds may add now."""
    return min(_EARLY_OVERHEAD, max(_OVERHEAD, (_EARLY_BATCHES / max(1, state.batches)) ** 2))


def _length_and_lag(state: State, limits: Limits) -> tuple[int, int]:
    """The shortest round that the sites can afford, and the fewest batches by which its step must then be late."""
    overhead = _overhead(state)
    shortest = SPARSE_ROUND if limits.sync.densest else SHORTEST_ROUND  # A density speaks of the longest rounds.
    for length in range(shortest, SPARSE_ROUND + 1):
        lag = max(0, math.ceil(limits.exchange - min(overhead / 2, _MOST_WAIT) * length))
        if limits.round_cost <= overhead * length and lag < length:
            break
    return length, min(lag, length - 1)


def _keeps_close(state: State, sync: Sync) -> bool:
    """A budget's bound on a message, and a density, speak of sparse messages alone."""
    return state.are_unlike and not sync.densest


def _credit(state: State, saving: float) -> float:
    """What another saving left unspent is not this one's to spend."""
    return state.credit if state.saving == saving else 0.0


def _caps(state: State, limits: Limits) -> dict[str, float]:
    """Where the user has set none, the least saving and the processor are the cap, which is called the need."""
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
        coded = _bit_rate_of(limits.sites * _overhead(state) * limits.batch_seconds * _CODED_A_SECOND / 8, limits)
        fullest = _bit_rate_of(_under_ddp(limits.size.parameters, limits) / _LEAST_SAVING, limits)
        wanted = max(need(state, limits), 0.0 if _keeps_close(state, sync) else min(coded, fullest))
        caps["need"] = min(wanted, _at_saving(state, limits, _LEAST_SAVING))
        if sync.spends_link and caps["need"] < LINK_SHARE / 2 * link < math.inf:
            caps = {"link": LINK_SHARE / 2 * link}
    return {"link": LINK_SHARE * link} | caps


def _at_saving(state: State, limits: Limits, saving: float) -> float:
    """Whatever was sent beyond the saving, or short of one that was asked for, is made up for over a few rounds."""
    a_batch = _under_ddp(_charged(limits), limits) / saving
    a_round = max(SPARSE_ROUND * a_batch, _LEAST_MESSAGE * limits.sites * messages_a_site(limits.sync, limits.sites))
    spare = _credit(state, saving) - flush(state, "saving") / _bit_rate_of(1.0, limits)
    correction = np.clip(1 + spare / (3 * a_round), 0.2, 3 if limits.sync.saving else 1)
    return _bit_rate_of(float(a_batch * correction), limits)


def _under_ddp(parameters: int, limits: Limits) -> float:
    """The bytes on all links, for a batch at each site."""
    return ddp_bytes(parameters, max(2, limits.sites), limits.sites)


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

    saved = ("state", "plan")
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
        before, self.state = self.state, observe(self.state, stats, self.limits, self.plan.rate)
        if stats.sites > 1 and stats.batches:
            allowed = ddp_bytes(self.limits.size.parameters, stats.sites, stats.all_batches)
            self.notes.append(Note("saving", allowed / (stats.payload_bytes + ROUND_OVERHEAD * stats.sites)))
        if self.state.are_unlike != before.are_unlike:
            self.notes.append(Note("unlike" if self.state.are_unlike else "alike", self.state.persistence))


def shortfall(steering: Steering, planned_batches: float | None) -> float | None:
    """How many times its bits a starved run needs. It is only told to the user, and steers nothing.

    A long run makes up for a lean start, so all of it counts.
    """
    state, (rate, limited_by) = steering.state, steering.plan
    if limited_by in ("", "need") or state.batches < _SETTLING_BATCHES:
        return None
    horizon = max(state.batches, planned_batches or _USUAL_RUN)
    points, like = np.linspace(0, horizon, 16, dtype=int).tolist(), state._replace(are_unlike=False)
    needed = horizon * float(np.mean([need(like._replace(batches=point), steering.limits) for point in points]))
    times = needed / (state.bits_sent + rate.bit_rate * (horizon - state.batches))
    return times if times > _STARVED else None
