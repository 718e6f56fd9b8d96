"""Who is in the run. The hub and the door change it, and the protocol is told of each change."""

from enum import Enum, auto


class Status(Enum):
    JOINING = auto()
    TRAINING = auto()
    AWAY = auto()
    DONE = auto()
    LOST = auto()


class Membership:
    """Sites are numbered from 1, and each set is kept as it changes, since there may be a thousand."""

    def __init__(self, sites: int) -> None:
        self.live = set(range(1, sites + 1))  # sites that dial in join them when they have caught up
        self.site_batches = dict.fromkeys(self.live, 0)
        self.batches = 0
        self._by_status: dict[Status, set[int]] = {status: set() for status in Status}
        self._by_status[Status.JOINING] |= self.live

    def those(self, status: Status) -> set[int]:
        return self._by_status[status]

    def mark(self, site: int, status: Status) -> None:
        for sites in self._by_status.values():
            sites.discard(site)
        self._by_status[status].add(site)
        if status is Status.LOST:
            self.live.discard(site)
        elif status is not Status.JOINING:
            self.live.add(site)

    def status(self, site: int) -> Status | None:
        return next((status for status, sites in self._by_status.items() if site in sites), None)

    @property
    def all_done(self) -> bool:
        return len(self._by_status[Status.DONE]) == len(self.live) > 0

    def count_batches(self, site: int, batches: int) -> None:
        self.batches += batches - self.site_batches.get(site, 0)
        self.site_batches[site] = batches
