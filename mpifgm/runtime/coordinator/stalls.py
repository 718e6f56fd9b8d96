"""Noticing a run whose sites are all alive, and which gets nowhere all the same."""

import time
from collections import Counter
from collections.abc import Callable, Collection

from mpifgm.messages import Message
from mpifgm.runtime import messages as m
from mpifgm.runtime.node import say

# Validating and saving may rightly take longer than a site may be silent.
_TIMEOUTS, _LEAST_SECONDS = 10, 60.0
_PIECES_A_HEARTBEAT = 8  # That is more than the heartbeats of both ends and their receipts come to.
_MOST_NAMED = 8


class StallWatch:
    """Progress is any message but a heartbeat, a batch that a heartbeat tells of, or a long frame on its way."""

    def __init__(self) -> None:
        self._batches: dict[int, int] = {}
        self._pieces_at_sites: Counter[int] = Counter()
        self._pieces_before: int | None = None
        self._progress_at, self._has_said, self._heartbeats = time.monotonic(), False, 0

    def heard(self, site: int, message: Message) -> None:
        if not isinstance(message, m.Heartbeat):
            self._note_progress()
            return
        self._heartbeats += 1
        self._pieces_at_sites[site] = message.pieces
        if self._batches.setdefault(site, message.batches) != message.batches:
            self._batches[site] = message.batches
            self._note_progress()

    def poll(self, timeout: float, has_sites: bool, pieces: Counter[int], doing: Callable[[], str]) -> str | None:
        """Returns why the run is to end, if it has stalled for too long."""
        seconds, limit = time.monotonic() - self._progress_at, max(_LEAST_SECONDS, _TIMEOUTS * timeout)
        if seconds < limit / _TIMEOUTS:
            return None
        moved = pieces.total() + self._pieces_at_sites.total()
        if self._pieces_before is None:
            self._pieces_before, self._heartbeats = moved, 0
        if not has_sites or moved - self._pieces_before > _PIECES_A_HEARTBEAT * (self._heartbeats + len(pieces)):
            self._note_progress()
        elif seconds > limit:
            return (
                f"nothing has moved for {seconds:.0f} s, and {doing()}. See what its rank is doing, or raise "
                "site_timeout if that is meant to take so long."
            )
        elif seconds > limit / 2 and not self._has_said:
            self._has_said = True
            say(f"nothing has moved for {seconds:.0f} s: {doing()}")
        return None

    def _note_progress(self) -> None:
        self._progress_at, self._has_said = time.monotonic(), False
        self._pieces_before, self._heartbeats = None, 0


def sites_named(sites: Collection[int]) -> str:
    more = f" and {len(sites) - _MOST_NAMED} more" if len(sites) > _MOST_NAMED else ""
    return ", ".join(f"site {site}" for site in sorted(sites)[:_MOST_NAMED]) + more
