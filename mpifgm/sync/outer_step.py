"""How long a step the sites' messages make together.

Sites that disagree have a short mean, though each has made real progress. So the mean is *stretched* towards the sites'
own length. The stretch is limited by how much a batch that many times larger would lengthen the optimiser's step: by
the root of the number of sites under Adam or Muon, and not at all under SGD. A *gain* then makes up for what fades
from a residual before it is sent, which is more where messages are sparser.
"""

import math

_GAIN = 0.08  # It is divided by the root of the density. A higher one acts as a higher learning rate.
_MOST_GAIN = 2.0  # Beyond this, the sparsest messages would overshoot.


def factor(agreement: float | None, sites: float, adaptive: float, density: float) -> float:
    """What the mean of the messages is multiplied by. `adaptive` is the share of the model whose step is normalised."""
    if agreement is None:
        return 1.0
    stretch = math.sqrt(sites / (1 + (sites - 1) * max(0.0, agreement)))
    gain = min(_MOST_GAIN, 1 + _GAIN / math.sqrt(density))
    return min(stretch, sites ** (adaptive / 2)) * (1 + (gain - 1) * min(1.0, sites - 1))
