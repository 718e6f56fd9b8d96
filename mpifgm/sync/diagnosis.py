"""Whether a run is starved of bytes. It is only told to the user, and steers nothing."""

import numpy as np

from mpifgm.sync.steering import Steering, need

_STARVED = 3.5  # Runs that needed this many times their bits mostly ended a tenth or more behind DDP.
_SETTLING_BATCHES = 24  # The first rounds pay for the start, and have yet to measure the link.
_USUAL_RUN = 600


def shortfall(steering: Steering, planned_batches: float | None) -> float | None:
    """How many times its bits a starved run needs. A long run makes up for a lean start, so all of it counts."""
    state, (rate, limited_by) = steering.state, steering.plan
    if limited_by in ("", "need") or state.batches < _SETTLING_BATCHES:
        return None
    horizon = max(state.batches, planned_batches or _USUAL_RUN)
    points, like = np.linspace(0, horizon, 16, dtype=int).tolist(), state._replace(are_unlike=False)
    needed = horizon * float(np.mean([need(like._replace(batches=point), steering.limits) for point in points]))
    times = needed / (state.bits_sent + rate.bit_rate * (horizon - state.batches))
    return times if times > _STARVED else None
