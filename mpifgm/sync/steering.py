"""Steering how much is sent, by what the sites observe.

A site holds back most of each drift in its residual. Its *backlog* is the length of that residual, counted in the
batches that it takes to drift so far. Training needs the backlog to be short beside the run so far, so the bit rate
starts high and falls, and it is raised whenever the backlog passes its bound. That rate is the *need*. A saving, a
density, a budget and the link are each a cap on the same rate, and the lowest holds. A run that is capped so low that
its backlog grows far past the bound is *starved*.

Only numbers from the sites' messages are used, and the link if the runtime gives one. So a deterministic run stays so.
"""

import math
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mpifgm.compression.segments import ddp_bytes
from mpifgm.compression.sparse import bits_for
from mpifgm.protocols.base import Note, Rate, Stateful
from mpifgm.sync.config import SPARSE_ROUND, Sync
from mpifgm.sync.rate import messages_a_site

_FIRST_BIT_RATE, _EARLY_BATCHES = 0.058, 30  # It falls with the root of the batches,
_LATE_BIT_RATE, _LOWEST_BIT_RATE = 0.012, 0.005  # down to the first of these, or to the second in a very wide model.
_WIDE_MODEL = 2e6  # A model with more parameters than this needs fewer bits for each.
_CROWDED_NEED = 1.5  # A step that is not relayed is compressed a second time, and this makes up for that.
_LEAST_BITS = 6000  # A message that is shorter than this is mostly headers.
_DENSEST_BIT_RATE = 0.125
_BOUND, _BOUND_EXPONENT = 10.0, 0.16  # The backlog may be this many batches, times the run's batches to this power.
_MOST_BOOST = 4.0
_STARVED_BACKLOG, _STARVED_ROUNDS = 2.0, 3  # A run is starved after this many rounds at this many times the bound,
_STARVED_SHORTFALL, _STARVED_BATCHES = 3.5, 24  # or if it needs this many times its bits, after this many batches.
_USUAL_RUN, _OPPOSED_HUNGER = 600, 3.0
_LEAST_SAVING, _LARGE_MODEL = 33, 100_000
# The last message has this many bits a parameter, or this share of all that were sent before.
FLUSH_BITS, _FLUSH_SHARES = 1.0, {"need": 0.1, "link": 0.03}
# A run of up to this many batches ends with most of its training in the residuals, which take this many bits.
_SHORT_RUN, _SHORT_FLUSH_BITS = 16, 2.5
LINK_TO_STAY_UNDER, _LINK_TO_SPEND = 0.55, 0.3  # An exchange may take this share of a round's time.
_LONGEST_ROUND, _HEADER_SHARE = 128, 0.25
_ROUND_OVERHEAD, _START_OVERHEAD = 110, 5000  # These are bytes for each site, beside the payloads.
# Sites are opposed if their agreement is below the first of these in a telling round, or on average below the second.
_OPPOSED_AT_FIRST, _OPPOSED_LATER, _RECONCILED, _TELLING_ROUNDS = 0.25, -0.2, 0.5, 3
_PARTED, _NOISY, _AGREED, _FIRST_ROUNDS = 0.1, 0.2, 0.4, 6
# Sites that seem opposed are tried for this many rounds, and cleared if the last few show less persistence than this.
# On the tuning tasks, like data gave 0.11 to 0.16, and disjoint classes or users 0.39 or more. A small table that
# each site learns by heart gave 0.33.
_TRIAL_ROUNDS, _JUDGED_ROUNDS, _LASTING = 8, 3, 0.25
_GAIN, _GAIN_BACKLOGS = 1.4, (14.0, 28.0)
_HEAD_MARGIN, _HEAD_ALONE, _HEAD_ALONE_GAIN = 0.35, 0.75, 2.0
_OPPOSED_ROOM = 1.5
_OPPOSED_NEED, _LEAST_GRADED, _DENSEST_GRADED = 20.0, 0.09, 0.32
_LEAN_GAIN, _LEAN_BIT_RATES = 2.0, (0.005, 0.02)
_MOMENTS_SHARE = 0.08
_MOMENTS_EVERY = (2, 8)  # Moments are shared in one of this many rounds: at first, and once the sites agree.


class Observation(NamedTuple):
    """What a round showed. Squared lengths are summed over the sites."""

    sites: int
    batches: int  # This many were trained at the fastest site,
    all_batches: int  # and this many at all of them.
    drift2: float
    held2: float
    agreement: float | None  # See `outer_step.Overlap`.
    head_agreement: float | None
    growth: float  # The step was this many times one site's message.
    payload_bytes: int = 0
    moment_bytes: int = 0
    persistence: float | None = None  # See `heterogeneity.py`.


class Steering(Stateful):
    saved: ClassVar[tuple[str, ...]] = (
        "batches", "rounds", "boost", "usual_drift2", "backlog", "credit", "bits_sent", "bit_rate", "limited_by",
        "agreement", "first_agreements", "are_opposed", "is_graded", "own_weight", "moment_bytes", "hungry_rounds",
        "is_starved", "head_alone_agrees", "saving", "trial",
    )  # fmt: skip

    def __init__(self, sync: Sync, parameters: int) -> None:
        self._sync, self.parameters = sync, max(1, parameters)
        self.link_bits: float | None = None  # A site's link carries this many while a batch is trained.
        self._crowding = 1.0
        self.planned_batches: float | None = None  # Each site means to train this many.
        self.notes: list[Note] = []
        self.moment_bytes = self.batches = self.rounds = self.hungry_rounds = 0
        self.boost, self.usual_drift2, self.backlog = 1.0, 0.0, 0.0
        self.credit = 0.0  # These are bytes that the saving allowed, and that were not sent.
        self.saving = sync.saving
        self.bit_rate = self.bits_sent = self.own_weight = 0.0
        self.agreement, self.are_opposed = (0.0, 0.0), False  # The first is a sum over rounds, and their number.
        self.first_agreements: tuple[tuple[float, float], ...] = ()  # These are of the whole model and its head.
        self.limited_by, self.is_starved, self.is_graded = "", False, False
        self.trial: tuple[float | None, ...] = ()  # This has the persistence in each round of it.
        self.head_alone_agrees = False  # It is so from the first round where a pretrained body has a new head.

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if state.get("saving") != self._sync.saving:  # What another saving left unspent is not this one's to spend.
            self.credit, self.saving = 0.0, self._sync.saving

    @property
    def flushes(self) -> bool:
        """Whether the run's last messages are long ones, so that little of the residuals is lost."""
        return self.limited_by in _FLUSH_SHARES

    @property
    def is_on_trial(self) -> bool:
        return self.are_opposed and len(self.trial) < _TRIAL_ROUNDS

    @property
    def is_noisy(self) -> bool:
        """Whether the drifts are mostly noise, which whitening would make larger."""
        if self.head_alone_agrees:
            return True
        return bool(self.first_agreements) and bool(np.mean(self.first_agreements, 0)[0] < _NOISY)

    def rate(self, sites: int, allowance: float = math.inf) -> Rate:
        """`allowance` is the bytes that a budget leaves for each batch of the fastest site."""
        # What opposed sites agree on is a small sum of large pulls, which signs alone would drown.
        self.is_graded = self.are_opposed and not self._sync.densest
        self._crowding = 1.0 if self._sync.relays(sites) else _CROWDED_NEED
        self.bit_rate, limited_by = self._choose(sites, allowance)
        if self.is_graded and self.bit_rate < _LEAST_GRADED:
            self.is_graded = False
            self.bit_rate, limited_by = self._choose(sites, allowance)
        if limited_by != self.limited_by:
            self.limited_by = limited_by
            self.notes.append(Note(f"by {limited_by}"))
        self._judge_hunger()
        return Rate(
            bit_rate=self.bit_rate,
            length=self._length(),
            flush=self.flush_after(self.bits_sent),
            own_weight=0.0 if self.are_opposed else self.own_weight or 1 / math.sqrt(sites),
            whitens=not (self.are_opposed or self.is_noisy),
            waits=self.are_opposed and self._sync.may_wait,
            is_graded=self.is_graded,
            shares_moments=sites > 1 and self.rounds % self._moments_every(sites) == 0,
        )

    def rate_after(self, batches: int, sites: int) -> float:
        """For a forecast: the bit rate at that point of a run whose backlog keeps its bound."""
        self.batches = batches
        return self.rate(sites).bit_rate

    def flush_after(self, bits_sent: float) -> float:
        usual = min(FLUSH_BITS, _FLUSH_SHARES.get(self.limited_by, 0.0) * bits_sent)
        short = _SHORT_FLUSH_BITS * (_SHORT_RUN / max(_SHORT_RUN, self.batches)) ** 2
        return max(usual, short) if self.limited_by == "need" else usual

    def gain(self, head_agreement: float | None) -> float:
        """Fading loses more of a longer backlog, and more of a signal that is under noise. This makes up for that."""
        # Opposed sites may agree at the head in the first round, so the second round's own agreement must confirm it.
        is_confirmed = self.rounds > 1 or (head_agreement or 0.0) > _RECONCILED
        if self.head_alone_agrees and is_confirmed and not self.are_opposed:
            return _HEAD_ALONE_GAIN
        gain = float(np.interp(self.backlog, _GAIN_BACKLOGS, (1.0, _GAIN)))
        if self.limited_by == "need":
            return gain
        return max(gain, float(np.interp(self.bit_rate, _LEAN_BIT_RATES, (_LEAN_GAIN, 1.0))))

    def room(self, adaptive: float) -> float:
        """Most of what opposed sites send cancels, so what is left may be stretched further.

        That holds only for the `adaptive` share of the model. Under SGD, an overshoot makes the next drifts longer too.
        """
        if not self.are_opposed:
            return 1.0
        return adaptive * (_OPPOSED_ROOM if self.is_graded else 1.0)

    def observe(self, seen: Observation) -> None:
        if not seen.batches:
            return
        sent = seen.payload_bytes + _ROUND_OVERHEAD * seen.sites
        allowed = ddp_bytes(self.parameters, seen.sites, seen.all_batches)
        if seen.sites > 1:
            self.notes.append(Note("saving", allowed / sent))
        if not self.rounds:
            self.credit -= _START_OVERHEAD * seen.sites
        self.credit += allowed / (self._sync.saving or _LEAST_SAVING) - sent
        self.batches, self.rounds = self.batches + seen.batches, self.rounds + 1
        self.bits_sent += self.bit_rate * seen.batches
        self.own_weight, self.moment_bytes = seen.growth, seen.moment_bytes or self.moment_bytes
        self._watch_the_backlog(seen)
        if self.is_on_trial:
            self._try(seen)
        self._watch_the_agreement(seen)
        self.trial = self.trial if self.are_opposed else ()

    def _moments_every(self, sites: int) -> int:
        """Where bytes are short, the moments may take only a small share of them."""
        agree = self.agreement[0] > _AGREED * self.agreement[1] and self.rounds > _FIRST_ROUNDS
        usual = 1 if self.is_graded else _MOMENTS_EVERY[agree]
        if self.limited_by == "need" or self.is_graded:
            return usual
        on_a_link = self.bit_rate * self._length() * self.parameters * messages_a_site(self._sync, sites) / 8
        return max(usual, math.ceil(2 * self.moment_bytes / (_MOMENTS_SHARE * on_a_link)))

    def _choose(self, sites: int, allowance: float) -> tuple[float, str]:
        """The lowest cap, and its name. The need is the cap only where the user has set none."""
        sync, caps = self._sync, dict[str, float]()
        if sync.saving:
            caps["saving"] = min(self._densest(), self._at_saving(sync.saving, sites))
        if sync.density:
            caps["setting"] = bits_for(sync.density) / SPARSE_ROUND
        if sync.has_budget and allowance == math.inf:  # The run has yet to begin.
            caps["budget"] = bits_for(sync.densest or 1.0) / SPARSE_ROUND
        elif sync.has_budget:
            for_payloads = max(allowance / 2, allowance - sites * _ROUND_OVERHEAD / self._length())
            caps["budget"] = self._bit_rate_of(for_payloads, sites)
        link = math.inf if self.link_bits is None else self._bit_rate_of(sites * self.link_bits / 8, sites)
        if not caps:
            caps["need"] = self._need()
            if self.parameters >= _LARGE_MODEL and sites > 1:
                caps["need"] = min(caps["need"], self._at_saving(_LEAST_SAVING, sites))
            if sync.spends_link and caps["need"] < _LINK_TO_SPEND * link < math.inf:
                caps = {"need": self._densest(), "link": _LINK_TO_SPEND * link}
        caps.setdefault("link", LINK_TO_STAY_UNDER * link)
        lowest = min(caps, key=caps.__getitem__)
        return caps[lowest], lowest

    def _bit_rate_of(self, size: float, sites: int) -> float:
        """`size` is the bytes on all links together, while each site trains one batch."""
        return 8 * size / (sites * messages_a_site(self._sync, sites, self.is_graded) * self.parameters)

    def _need(self) -> float:
        factor = _OPPOSED_NEED if self.are_opposed else self.boost
        return min(self._densest(), max(self._least(), factor * self._falling(self.batches)))

    def _least(self) -> float:
        return min(_DENSEST_BIT_RATE, _LEAST_BITS / SPARSE_ROUND / self.parameters)

    def _densest(self) -> float:
        return _DENSEST_GRADED if self.is_graded else _DENSEST_BIT_RATE

    def _falling(self, batches: float) -> float:
        rate = max(_LATE_BIT_RATE, _FIRST_BIT_RATE / math.sqrt(1 + batches / _EARLY_BATCHES))
        return max(_LOWEST_BIT_RATE, rate * self._crowding * min(1.0, _WIDE_MODEL / self.parameters) ** (1 / 3))

    def _at_saving(self, saving: float, sites: int) -> float:
        """Whatever was sent beyond the saving, or short of it, is made up for over the next few rounds."""
        a_batch = ddp_bytes(self.parameters, max(2, sites), sites) / saving
        correction = np.clip(1 + self.credit / (3 * self._length() * a_batch), 0.2, 3 if self._sync.saving else 1)
        return self._bit_rate_of(float(a_batch * correction), sites)

    def _length(self) -> int:
        """Where very little may be sent, rounds are made longer, so that headers do not take all of it."""
        if self.limited_by not in ("saving", "link", "budget"):
            return SPARSE_ROUND
        length = math.ceil(8 * _ROUND_OVERHEAD / (_HEADER_SHARE * self.bit_rate * self.parameters))
        return min(_LONGEST_ROUND, max(SPARSE_ROUND, length))

    def _watch_the_backlog(self, seen: Observation) -> None:
        # A falling learning rate shrinks the drift faster than the residual fades, which is no sign of hunger.
        self.usual_drift2 = max(seen.drift2 / seen.batches**2, 0.98 * self.usual_drift2)
        if not self.usual_drift2:
            return
        self.backlog = math.sqrt(seen.held2 / self.usual_drift2)
        excess = self.backlog / (_BOUND * self.batches**_BOUND_EXPONENT)
        self.boost = float(np.clip(self.boost * math.sqrt(excess), 1.0, _MOST_BOOST))
        self.hungry_rounds = self.hungry_rounds + 1 if excess > _STARVED_BACKLOG else 0

    def _judge_hunger(self) -> None:
        """A long run makes up for a lean start, so the rate so far is compared with the need of the whole run."""
        length, horizon = self._length(), self.planned_batches or max(_USUAL_RUN, self.batches)
        if self.batches + length < _STARVED_BATCHES:
            return
        need = float(np.mean([self._falling(batches) for batches in np.linspace(0, horizon, 32)]))
        need = max(self._least(), need * (_OPPOSED_HUNGER if self.are_opposed else 1))
        shortfall = need * (self.batches + length) / (self.bits_sent + self.bit_rate * length)
        limit = _STARVED_SHORTFALL * (0.8 if self.is_starved else 1)
        is_starved = self.limited_by != "need" and (shortfall > limit or self.hungry_rounds >= _STARVED_ROUNDS)
        if is_starved != self.is_starved:
            self.is_starved = is_starved
            self.notes.append(Note("starved" if is_starved else "fed", max(2.0, shortfall)))

    def _try(self, seen: Observation) -> None:
        """Only graded messages are exact enough to show what lasts. Without them, the agreement alone decides."""
        self.trial = (*self.trial, seen.persistence if self.is_graded else None)
        if self.is_on_trial:
            return
        judged = [persistence for persistence in self.trial[-_JUDGED_ROUNDS:] if persistence is not None]
        self.are_opposed = not judged or bool(np.mean(judged) >= _LASTING)
        if self.are_opposed:
            self.notes.append(Note("unlike", self.agreement[0] / self.agreement[1]))

    def _agree_at_the_head(self) -> bool:
        return bool(np.mean(self.first_agreements, 0)[1] > _RECONCILED)

    def _have_parted_early(self) -> bool:
        """Under momentum, opposed sites may take a few rounds longer to show it. Their heads never agree."""
        if self.rounds > _FIRST_ROUNDS:
            return False
        best_at_the_head = max(head for _, head in self.first_agreements)
        return max(self.first_agreements[-1]) < _PARTED and best_at_the_head < _RECONCILED

    def _watch_the_agreement(self, seen: Observation) -> None:
        """Sites with like data agree at first, whatever they do later. Those with their own classes never do."""
        if seen.agreement is None:
            return
        if self.rounds == 1:  # At first, even opposed sites share much of their pull.
            self.head_alone_agrees = seen.agreement < _NOISY and (seen.head_agreement or 0.0) > _HEAD_ALONE
            return
        if seen.agreement > _NOISY:  # A step that overshoots makes the sites agree, as all of them pull back.
            self.head_alone_agrees = False
        if self.rounds <= _FIRST_ROUNDS:
            self.first_agreements = (*self.first_agreements, (seen.agreement, seen.head_agreement or 0.0))
        # Noise hides the agreement in most of a pretrained model, but not at its head.
        agreement = max(seen.agreement, seen.head_agreement - _HEAD_MARGIN if seen.head_agreement else -1.0)
        kept = 1.0 if self.rounds <= _FIRST_ROUNDS else 0.8
        self.agreement = kept * self.agreement[0] + agreement, kept * self.agreement[1] + 1
        mean = self.agreement[0] / self.agreement[1]
        if self.rounds <= _TELLING_ROUNDS:
            # One low round is enough, as sites that are treated as opposed seem to agree more in the next.
            is_low = self.are_opposed or agreement < _OPPOSED_AT_FIRST
            self.are_opposed = is_low and not self._agree_at_the_head()
        elif self.are_opposed:
            self.are_opposed = mean < _RECONCILED
        else:
            self.are_opposed = mean < _OPPOSED_LATER or self._have_parted_early()
