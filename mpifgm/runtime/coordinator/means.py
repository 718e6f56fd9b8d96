"""The means that scripts take over the sites, with `site.mean`."""

import numpy as np

from mpifgm.errors import ProtocolError
from mpifgm.messages import Send
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.coordinator.membership import Status


class Means:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self.shares: dict[int, m.Share] = {}

    def awaited(self) -> set[int]:
        members = self._hub.members
        return members.live - members.those(Status.DONE) - self.shares.keys() if self.shares else set()

    def answer(self) -> None:
        """Once every site that still trains has given its share."""
        if not self.shares or self.awaited():
            return
        shares, self.shares = dict(sorted(self.shares.items())), {}
        if len({len(share.values) for share in shares.values()}) > 1:
            raise ProtocolError("the sites took means of different things. Call site.mean alike at every site.")
        counted = [share for share in shares.values() if share.weight] or list(shares.values())
        values = np.average([share.values for share in counted], 0, [share.weight or 1 for share in counted])
        mean = m.Mean(tuple(values.tolist()))
        self._hub.mail.post([Send(site, mean) for site in shares if site in self._hub.live])
