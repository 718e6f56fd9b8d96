"""What a run would need, worked out from the rules that it would follow and from costs that have been measured.

The model is taken to be a transformer. `benchmarks/size.py` measures the costs, and checks the forecast.
"""

import math
from typing import Any, NamedTuple

from mpifgm.compression.segments import Layout, Segment, ddp_bytes
from mpifgm.compression.sparse import density_for, most_bits
from mpifgm.protocols.base import Setting
from mpifgm.protocols.pacing import Pacer
from mpifgm.sync.config import Size, Sync, messages_a_site
from mpifgm.sync.dense import codec_for
from mpifgm.sync.steering import LINK_SHARE, Limits, Plan, State, flush, need, plan

_SITE_COPIES = {"sparse": 2.2, "low_rank": 4.0, "dense": 4.5}  # These are in float32, beyond what training needs.
_SITE_SCRATCH_BYTES = 27e6
_SPARSE_CODING, _DENSE_CODING = 0.95, 0.8  # Messages take this share of their nominal size.
_SECONDS_AN_ENTRY, _SECONDS_A_VALUE = 70e-9, 6e-9
_BYTES_AN_ENTRY, _PROCESS_BYTES = 24, 600e6
_POINTS = 200
_UNMEASURED_ROUNDS = 1  # Its messages are sent before the link has been timed.


class Costs(NamedTuple):
    step_seconds: float
    round_seconds: float = 0.0  # This is a site's own work on a round.
    start_seconds: float = 0.0


def forecast(parameters: int, sites: int, costs: Costs, steps: int, sync: Sync, link: float | None) -> dict[str, Any]:
    """`steps` are each site's batches. `link` is in bits a second."""
    step_seconds = costs.step_seconds
    if sync.sparse:
        limits = Limits(sync, Size(parameters), sites, link * step_seconds if link else None)
        limits = limits._replace(round_cost=costs.round_seconds / step_seconds, batch_seconds=step_seconds)
        states = [State(batches=steps * number // _POINTS) for number in range(_POINTS)]
        plans = [plan(state, limits) for state in states]
        plans = [plan(state, _with_exchange(limits, each)) for state, each in zip(states, plans, strict=True)]
        rates, length = [each.rate.bit_rate for each in plans], plans[-1].rate.length
        rounds = sum(steps / _POINTS / each.rate.length for each in plans)
        flushed = flush(State(batches=steps, bits_sent=sum(rates) / _POINTS * steps), plans[-1].limited_by)
        flushed = min(flushed, most_bits() - rates[-1] * length)
        a_bit = parameters / 8 * _SPARSE_CODING
        sizes = [each.rate.bit_rate * each.rate.length * a_bit for each in plans]
        largest, last, mean = max(sizes), sizes[-1], sum(rates) / _POINTS * length * a_bit
        unlimited = [plan(state, limits._replace(link_bits=None)).rate for state in (states[0], states[-1])]
        first = unlimited[0].bit_rate * unlimited[0].length * a_bit
        final, share = last + flushed * a_bit, min(1.0, rates[-1] / need(states[-1], limits))
        on_a_link = messages_a_site(sync, sites)
        total = sites * on_a_link * (mean * steps / length + flushed * a_bit)
        entries = [density_for(size / a_bit) * parameters for size in (last, largest)]
        merging, merge_bytes = _SECONDS_AN_ENTRY * entries[0], _BYTES_AN_ENTRY * entries[1] * sites
    else:
        length = round(Pacer("auto", Setting([1 / sites] * sites, batches=steps * sites)).length())
        whole = sum(codec_for(segment, sync).largest_size(segment.shape) for segment in _transformer(parameters))
        largest = last = whole * (_DENSE_CODING if sync.bits < 16 else 1)
        first, final, share, rounds = last, last, 1.0, steps / length
        on_a_link, total = 2, 2 * sites * last * math.ceil(steps / length)
        merging, merge_bytes = _SECONDS_A_VALUE * parameters, 3 * 4 * parameters + sites * last
    allowed = LINK_SHARE * min(length, max(1, sync.max_lag)) * step_seconds
    return {
        "codec": sync.codec,
        "steps": steps,
        "round_steps": length,
        "rounds": math.ceil(rounds),
        "message_bytes": round(last),
        "largest_message_bytes": round(largest),
        "first_message_bytes": round(first),
        "last_message_bytes": round(final),
        "messages_on_a_link": on_a_link,
        "share_that_the_link_allows": share,
        "model_bytes": 4 * parameters,
        "bytes_total": round(total),
        "saving": ddp_bytes(parameters, sites, steps * sites) / total,
        "site_link_bits_a_second": 8 * on_a_link * last / allowed,
        "site_link_bits_a_second_at_first": 8 * on_a_link * largest / allowed,
        "coordinator_link_bits_a_second": 8 * sites * on_a_link * last / allowed,
        "site_memory_bytes": round(_SITE_SCRATCH_BYTES + _SITE_COPIES[sync.codec] * 4 * parameters),
        "coordinator_memory_bytes": round(_PROCESS_BYTES + 4 * parameters + merge_bytes),
        "coordinator_cores": max(1, math.ceil(sites * merging / allowed)),
    }


def times(plan: dict[str, Any], parameters: int, sites: int, costs: Costs, link: float | None) -> dict[str, Any]:
    """A *step* is a batch at every site. DDP's gradients go round a ring at 16 bits, with no overlap."""
    extra = costs.round_seconds * plan["rounds"] / plan["steps"]
    step = {"mpifgm": costs.step_seconds + extra, "one_site": sites * costs.step_seconds}
    unhidden = 0.0
    if link:
        step["ddp"] = costs.step_seconds + 8 * ddp_bytes(parameters, sites, sites) / sites / link
        crossing = 8 * plan["messages_on_a_link"] / link
        step["mpifgm"] = max(step["mpifgm"], crossing * plan["message_bytes"] / plan["round_steps"])
        # The first rounds have yet to measure the link, and no training hides the last.
        beyond = crossing * plan["first_message_bytes"] - plan["round_steps"] * step["mpifgm"]
        unhidden = _UNMEASURED_ROUNDS * max(0.0, beyond) + crossing * plan["last_message_bytes"]
    whole = {name: costs.start_seconds + plan["steps"] * seconds for name, seconds in step.items()}
    ours = whole["mpifgm"] + unhidden
    time = {"seconds": ours, "one_site_seconds": whole["one_site"], "ddp_seconds": whole.get("ddp")}
    return {"start_seconds": costs.start_seconds, "step_seconds": {"batch": costs.step_seconds} | step, "time": time}


def _with_exchange(limits: Limits, planned: Plan) -> Limits:
    message = planned.rate.bit_rate * planned.rate.length * limits.size.parameters
    bits = message * messages_a_site(limits.sync, limits.sites)
    return limits._replace(exchange=bits / (limits.link_bits or math.inf))


def _transformer(parameters: int) -> Layout:
    width = max(16, round((parameters * 64 / 12) ** (1 / 3)))  # Such a model has a layer for each 64 of its width.
    rows = max(1, parameters // width)
    heights = [4 * width] * (rows // (4 * width)) + [rows % (4 * width)]
    return [Segment("", (height, width), "float32") for height in heights if height]
