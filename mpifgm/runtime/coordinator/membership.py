"""Who is in the run. The protocol is told of each change."""

from enum import Enum, auto


class Status(Enum):
    JOINING = auto()
    TRAINING = auto()
    AWAY = auto()
    DONE = auto()
    LOST = auto()


class Membership:
    """Sites are numbered from 1, and each set is kept as it changes, since there may be a thousand."""

    def __init__(self) -> None:
        self.live: set[int] = set()  # A site is live once it has caught up.
        self.site_batches: dict[int, int] = {}
        self.batches = 0
        self.names: dict[int, str] = {}  # These are of the sites that have been invited.
        self.returning: dict[int, bool] = {}  # These left unfinished and may come back. True if they said so.
        self.barred: set[int] = set()  # These were expelled, or their invitations were revoked.
        self._by_status: dict[Status, set[int]] = {status: set() for status in Status}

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
            self.returning.pop(site, None)
            self.barred.discard(site)

    def note_leaving(self, site: int, means_to_return: bool, may_return: bool) -> None:
        if site in self.live and may_return and site not in self.those(Status.DONE):
            self.returning[site] = means_to_return
        elif not may_return:
            self.returning.pop(site, None)

    def status(self, site: int) -> Status | None:
        return next((status for status, sites in self._by_status.items() if site in sites), None)

    @property
    def all_done(self) -> bool:
        return len(self._by_status[Status.DONE]) == len(self.live) > 0

    def count_batches(self, site: int, batches: int) -> None:
        self.batches += batches - self.site_batches.get(site, 0)
        self.site_batches[site] = batches
