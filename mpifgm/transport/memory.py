"""Ranks in one process. Real frames pass between them, so sizes and copies are as under MPI."""

from collections import Counter, deque
from collections.abc import Callable

Post = Callable[[int, int, bytearray], None]


class MemoryTransport:
    def __init__(self, rank: int, size: int, post: Post) -> None:
        self.rank, self.size, self._post = rank, size, post
        self.lost: set[int] = set()
        self.pieces_from: Counter[int] = Counter()
        self.inbox: deque[tuple[int, bytearray]] = deque()

    def send(self, to: int, frame: bytearray) -> None:
        self._post(self.rank, to, frame)

    def receive(self) -> tuple[int, bytearray] | None:
        if not self.inbox:
            return None
        sender, frame = self.inbox.popleft()
        self.pieces_from[sender] += 1
        return sender, bytearray(frame)


def instant_network(size: int) -> list[MemoryTransport]:
    def post(sender: int, to: int, frame: bytearray) -> None:
        ends[to].inbox.append((sender, frame))

    ends = [MemoryTransport(rank, size, post) for rank in range(size)]
    return ends
