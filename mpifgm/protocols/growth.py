"""Growing a model on all ranks together, beside whichever protocol is running.

Rank 0 draws every new weight once. Messages between two ranks keep their order, so a site grows before
it sees a step of the new shape; a drift of an old shape is padded with zeros.
"""

import numpy as np

from mpifgm.compression.segments import Segment
from mpifgm.messages import Message


class Wider(Message, kind="control", code=44):
    """A site has met a batch that its model cannot take, and waits."""

    features: int
    classes: int


class Growth(Message, kind="model", code=45):
    classes: int
    rows: np.ndarray  # of A, for new features
    columns: np.ndarray  # of A, for new hidden nodes
    biases: np.ndarray


class Added(Message, kind="model", code=46):
    """Parameters that a site's optimiser has gained, as it asks for them; and as rank 0 then gives them to all."""

    segments: tuple[Segment, ...]
    values: tuple[np.ndarray, ...]


MESSAGES = (Wider, Growth, Added)
