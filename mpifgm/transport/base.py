"""The contract that every transport keeps, and the plainest one, between ranks in one process."""

from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple, NoReturn, Protocol

Post = Callable[[int, int, bytearray], None]


class Transport(Protocol):
    """Frames between two parties arrive whole, once and in order. Party 0 is the coordinator; the others are sites."""

    rank: int
    size: int
    lost: set[int]  # parties that have died, or been given up on
    pieces_from: Counter[int]  # rises as any part of a frame arrives, so that a slow link is not taken for silence

    def send(self, to: int, frame: bytearray) -> None:
        """Never blocks, and never changes `frame`."""

    def receive(self) -> tuple[int, bytearray] | None:
        """The next whole frame and its sender, if one has arrived. An empty one says that the party begins anew."""


class Link(Transport, Protocol):
    """A transport between processes. It may be used from several threads."""

    about: dict[str, str]  # for the log
    tolerant: bool  # the other processes live on if one dies

    def pump(self) -> bool:
        """Advances the transfers. True if some are unfinished."""

    def wait(self, seconds: float) -> None:
        """Sleeps until a frame has arrived, or for `seconds`."""

    def flush(self, seconds: float) -> None: ...
    def close(self) -> None: ...
    def abort(self, status: int) -> NoReturn: ...


class Fault(NamedTuple):
    """Why a site that has dialled in cannot go on."""

    why: str
    is_its_fault: bool = False
    may_return: bool = False


class Listener(Protocol):
    """The coordinator's end, where sites dial in."""

    def names(self) -> dict[int, str]:
        """The name of each site that has been invited."""

    def limit_frames(self, size: int) -> None: ...
    def hang_up(self, site: int) -> None: ...

    def trouble(self, site: int, patience: float) -> Fault | None:
        """Why the site cannot go on, such as that it has been disconnected for `patience` seconds."""


class MemoryTransport:
    """Real frames pass, so sizes and copies are as under MPI."""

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
