"""What any transport must do. Each function is one rank's part, and yields while it waits."""

import numpy as np

from mpifgm.runtime import messages
from mpifgm.transport.wire import Wire

SIZES = [0, 1, 999, 1000, 1001, 3000, 1 << 20, 0, 5]


def everyone_sends_at_once(transport, others=None, wire=None):
    """Order holds for each pair, with empty and large frames, and both ends count the same bytes."""
    wire = wire or Wire(transport, messages.ALL)
    others = others or [rank for rank in range(transport.size) if rank != transport.rank]
    payload = lambda sender, size: np.random.default_rng([sender, size]).integers(256, size=size, dtype="u1")  # noqa: E731
    wire.send((to, messages.Weights({0: payload(transport.rank, size)})) for size in SIZES for to in others)
    received = {rank: [] for rank in others}
    while sum(map(len, received.values())) < len(SIZES) * len(others):
        for sender, message in wire.receive():
            received[sender].append(message.state[0])
        yield
    for sender, arrays in received.items():
        assert all(np.array_equal(array, payload(sender, size)) for array, size in zip(arrays, SIZES, strict=True))
    rows = [row for row in wire.rows() if row[2] == "Weights"]
    assert len({row[-2:] for row in rows}) == 1 and 0 < rows[0][-1] - sum(SIZES) < 40 * len(SIZES)
    assert all(transport.pieces_from[rank] >= len(SIZES) for rank in others)
