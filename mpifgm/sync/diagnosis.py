"""Whether a run is starved of bytes. It is only told to the user, and steers nothing."""

import numpy as np

from mpifgm.sync.steering import Steering, need

_STARVED = 3.0  # Runs that got less than a third of their need mostly ended a tenth or more behind DDP.
_SETTLING_BATCHES = 24  # The first rounds pay for the start, and have yet to measure the link.
_USUAL_RUN = 600


def shortfall(steering: Steering, planned_batches: float | None) -> float | None:
    """How many times its bits a starved run needs. A long run makes up for a lean start, so all of it counts."""
    state, (rate, limited_by) = steering.state, steering.plan
    if limited_by in ("", "need") or state.batches < _SETTLING_BATCHES:
        return None
    points = np.linspace(0, planned_batches or max(_USUAL_RUN, state.batches), 16, dtype=int).tolist()
    like = state._replace(are_unlike=False)
    times = float(np.mean([need(like._replace(batches=point), steering.limits) for point in points])) / rate.bit_rate
    return times if times > _STARVED else None
