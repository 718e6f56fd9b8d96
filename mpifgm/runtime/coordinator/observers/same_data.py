"""Noticing scripts that train on the very same batches at several sites."""

from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.node import say


class SameData:
    def __init__(self, hub: Hub) -> None:
        self._hub, self._has_warned = hub, False
        self._first_with: dict[bytes, int] = {}

    def take(self, site: int, digest: bytes) -> None:
        """`digest` is of the site's first batch."""
        if self._has_warned or not digest or len(self._first_with) > 2 * self._hub.sites:
            return
        if (other := self._first_with.setdefault(digest, site)) == site:
            return
        self._has_warned = True
        remedy = "a DistributedSampler, or a seed that depends on the rank"
        if not self._hub.job:
            remedy = "DistributedSampler(data, num_replicas=me.shards, rank=me.shard)"
        say(
            f"warning: sites {min(site, other)} and {max(site, other)} train on the same data in the same order, so "
            f"together they learn no more than one would. Give each its own batches, with {remedy}"
        )
