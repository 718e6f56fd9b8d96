"""What a run would need, worked out from the rules that it would follow and from costs that have been measured.

The model is taken to be a transformer. `benchmarks/size.py` measures the costs, and checks the forecast.
"""

import math
from typing import Any, NamedTuple

from mpifgm.compression.segments import Layout, Segment, ddp_bytes
from mpifgm.compression.sparse import density_for, most_bits
from mpifgm.protocols.base import Setting
from mpifgm.protocols.pacing import Pacer
from mpifgm.sync.config import SPARSE_ROUND, Sync
from mpifgm.sync.dense import codec_for
from mpifgm.sync.rate import Size, messages_a_site
from mpifgm.sync.steering import LINK_SHARE, Limits, State, flush, plan

_SITE_COPIES = {"sparse": 2.2, "low_rank": 4.0, "dense": 4.5}  # These are in float32, beyond what training needs.
_SITE_SCRATCH_BYTES = 27e6
_SPARSE_CODING, _DENSE_CODING = 0.95, 0.8  # Messages take this share of their nominal size.
_SECONDS_AN_ENTRY, _SECONDS_A_VALUE = 70e-9, 6e-9
_BYTES_AN_ENTRY, _PROCESS_BYTES = 24, 600e6
_POINTS = 200
_UNMEASURED_ROUNDS = 1.5  # The first of the two is half as long.


class Costs(NamedTuple):
    step_seconds: float
    extra_seconds: float = 0.0  # The rounds add these to each batch.
    start_seconds: float = 0.0


def forecast(
    parameters: int, sites: int, step_seconds: float, steps: int, sync: Sync, link: float | None
) -> dict[str, Any]:
    """`steps` are each site's batches. `link` is in bits a second."""
    if sync.sparse:
        limits = Limits(sync, Size(parameters), sites, link * step_seconds if link else None)
        plans = [plan(State(batches=steps * number // _POINTS), limits) for number in range(_POINTS)]
        rates, length = [each.rate.bit_rate for each in plans], SPARSE_ROUND
        flushed = flush(State(batches=steps, bits_sent=sum(rates) / _POINTS * steps), plans[-1].limited_by)
        flushed = min(flushed, most_bits() - rates[-1] * length)
        largest, last, mean = (
            bits * length * parameters / 8 * _SPARSE_CODING for bits in (max(rates), rates[-1], sum(rates) / _POINTS)
        )
        unlimited = [plan(State(batches=at), limits._replace(link_bits=None)).rate.bit_rate for at in (0, steps)]
        first = unlimited[0] * length * parameters / 8 * _SPARSE_CODING
        final, share = last + flushed * parameters / 8 * _SPARSE_CODING, min(1.0, rates[-1] / unlimited[1])
        on_a_link = messages_a_site(sync, sites)
        total = sites * on_a_link * (mean * steps / length + flushed * parameters / 8 * _SPARSE_CODING)
        entries = [density_for(bits * length) * parameters for bits in (rates[-1], max(rates))]
        merging, merge_bytes = _SECONDS_AN_ENTRY * entries[0], _BYTES_AN_ENTRY * entries[1] * sites
    else:
        length = round(Pacer("auto", Setting([1 / sites] * sites, batches=steps * sites)).length())
        whole = sum(codec_for(segment, sync).largest_size(segment.shape) for segment in _transformer(parameters))
        largest = last = whole * (_DENSE_CODING if sync.bits < 16 else 1)
        first, final, share = last, last, 1.0
        on_a_link, total = 2, 2 * sites * last * math.ceil(steps / length)
        merging, merge_bytes = _SECONDS_A_VALUE * parameters, 3 * 4 * parameters + sites * last
    allowed = LINK_SHARE * min(length, max(1, sync.max_lag)) * step_seconds
    return {
        "codec": sync.codec,
        "steps": steps,
        "round_steps": length,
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
    step = {"mpifgm": costs.step_seconds + costs.extra_seconds, "one_site": sites * costs.step_seconds}
    unhidden = 0.0
    if link:
        step["ddp"] = costs.step_seconds + 8 * ddp_bytes(parameters, sites, sites) / sites / link
        crossing = 8 * plan["messages_on_a_link"] / link
        step["mpifgm"] = max(step["mpifgm"], crossing * plan["message_bytes"] / plan["round_steps"])
        # The first rounds have yet to measure the link, and no training hides the last.
        beyond = crossing * plan["first_message_bytes"] - plan["round_steps"] * step["mpifgm"]
        unhidden = _UNMEASURED_ROUNDS * max(0.0, beyond) + crossing * plan["last_message_bytes"]
    whole = {name: costs.start_seconds + plan["steps"] * seconds for name, seconds in step.items()}
    return {
        "start_seconds": costs.start_seconds,
        "step_seconds": {"batch": costs.step_seconds} | step,
        "time": {
            "seconds": whole["mpifgm"] + unhidden,
            "one_site_seconds": whole["one_site"],
            "ddp_seconds": whole.get("ddp"),
        },
    }


def _transformer(parameters: int) -> Layout:
    width = max(16, round((parameters * 64 / 12) ** (1 / 3)))  # Such a model has a layer for each 64 of its width.
    rows = max(1, parameters // width)
    heights = [4 * width] * (rows // (4 * width)) + [rows % (4 * width)]
    return [Segment("", (height, width), "float32") for height in heights if height]
