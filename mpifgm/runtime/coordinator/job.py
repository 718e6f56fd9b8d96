"""The sites of `mpifgm launch`, whose scripts take themselves for the ranks of one job.

Each site tells its *place* in the script's loop whenever it stops, and rank 0 does three things with that.

- It relays the script's collectives. Once every site has given its part, each is sent the others'.
- It *flushes* for a script that reads its model: a round in which the sites also send their residuals. That happens
  only if all sites have stopped at the reader's place, so every rank that reads there gets the same model.
- It tells a site that waits in a collective behind the others, as under DDP's `join()`, to count empty batches.

A site that stops sends `Given`. It is answered by `Gathered`, or for a flush by `Settling`, the round, and `Settled`.
"""

import time
from collections import Counter
from typing import cast

from mpifgm import serial
from mpifgm.compression.segments import Segment
from mpifgm.errors import FAILED, FINISHED, Refusal
from mpifgm.messages import Message
from mpifgm.protocols.rounds import Drift
from mpifgm.runtime import messages as m
from mpifgm.runtime import signals
from mpifgm.runtime.coordinator.hub import Loops
from mpifgm.runtime.coordinator.roster import Roster
from mpifgm.runtime.coordinator.setup import Setup
from mpifgm.runtime.node import Ended
from mpifgm.sync.averager import Averager

_NO_TRAINING = "the script has ended, and it trained no model through DistributedDataParallel"
# A reader waits this long for sites that idle at its place, as they may be waiting for the file that it will write.
_READERS_SECONDS = 30.0
LED_APART = (
    "Every rank must make the same backward passes and call the same collectives, as under torchrun. Check that all "
    "resume from the same checkpoint, for which --copy helps. Each site has its own gradients, so a decision that goes "
    "by their norm must be agreed with an all_reduce."
)
# The sites wait for the slowest in any case, so only that one's wait is the exchange's.
_LOOPS = Loops(
    need_pacing=False, need_monitoring=False, leave_the_terminal=False, exchange_wait=min, less_work="smaller batches"
)


class Job:
    def __init__(self, roster: Roster) -> None:
        self._roster, self._hub = roster, roster.hub
        self.sites: set[int] = set()  # It is empty unless the run is a job. None of these can come or go.
        self.given: dict[int, m.Given] = {}  # These sites have stopped, and wait for an answer.
        self._background: dict[int, m.Given] = {}
        self._places, self._batches, self._asked_about = Counter[int](), Counter[int](), Counter[int]()
        self._decided_at = 0  # A flush has been granted or refused here, so a reader gets the model as it is.
        self._is_settling = self._has_stopped = False
        self._reading_since: float | None = None
        self._deadline: float | None = None

    def take(self, site: int, given: m.Given, has_joined: bool) -> None:
        if site not in self.sites and (self.sites or has_joined or given.operation != m.START):
            raise Refusal("This run has begun, or is for scripts that call join. Start every site in the same way.")
        if given.operation.startswith(m.BACKGROUND):
            self._background[site] = given
            if len(self._background) == len(self.sites):
                self._relay(self._background)
            return
        self._places[site] = max(self._places[site], given.place)
        if given.operation != m.PASSED:
            self.given[site] = given
        if has_joined or len(self.given) < self._roster.wanted:
            return
        if not self.sites:
            self.sites, self._hub.loops, self._hub.is_in_a_job = set(self.given), _LOOPS, True
            self._roster.trust(self.sites)
        if self._operations() == {m.END}:
            raise Ended(FINISHED, _NO_TRAINING)
        self._relay(self.given)

    def count(self, site: int, message: Message) -> None:
        """A site that waits for a step says nothing but its drift."""
        if isinstance(message, Drift):
            self._batches[site] += message.batches
            self._places[site] = max(self._places[site], 2 * self._batches[site])

    def awaited(self) -> set[int]:
        return self.unstopped() if self.given else set()

    def unstopped(self) -> set[int]:
        return self.sites - self.given.keys()

    def stop(self, cause: str) -> bool:
        """Passes a signal on to the scripts. True once they have ended, or their time is up."""
        if self._deadline is None:
            self._deadline = time.monotonic() + signals.GRACE_SECONDS
            self._hub.broadcast(m.Signal("SIGINT" if cause == "SIGINT" else "SIGTERM"))
        return self._has_stopped or time.monotonic() > self._deadline

    def advance(self, setup: Setup) -> None:
        """Call this whenever the mail has been delivered."""
        if self._is_settling and not (setup.machine.is_flushing or setup.machine.awaited()):
            self._is_settling = False
            self._hub.mail.post(setup.machine.broadcast(m.Settled()))
            self.given = {site: each for site, each in self.given.items() if each.operation not in (m.READ, m.MEET)}
        if self._is_settling or not self.given:
            return
        self._catch_up()
        self._answer_readers()
        if self.given and not self.awaited():
            self._go_on_together(setup)

    def _operations(self) -> set[str]:
        return {each.operation for each in self.given.values()}

    def _release(self, site: int, batches: int = 0) -> None:
        del self.given[site]
        self._hub.send(site, m.Gathered(None, batches))

    def _catch_up(self) -> None:
        ((foremost, place),) = self._places.most_common(1) or ((0, 0),)
        for site, given in list(self.given.items()):
            if given.place // 2 >= place // 2 or given.operation in (m.READ, m.MEET):
                continue
            # A site that has skipped some steps has made their backward passes all the same.
            if place // 2 > given.passes and given.operation != m.UNEVEN_END and self._deadline is None:
                behind = f"at {given.operation[:40]} after {given.place // 2:,} batches at site {site}"
                raise Ended(FAILED, f"the script is {behind}, and has trained on at site {foremost}. {LED_APART}")
            self._release(site, place // 2)

    def _answer_readers(self) -> None:
        """A site that reads its model waits for the others to stop at its place, so that all can flush for it.

        It reads the shared model as it stands if one passes that place or is held up before it, or if all linger there.
        """
        readers = {site: each.place for site, each in self.given.items() if each.operation == m.READ}
        if not readers:
            self._reading_since = None
            return
        place, others = max(readers.values()), self.awaited()
        for site in sorted(site for site in others if self._asked_about[site] < place):
            self._asked_about[site] = place
            self._hub.send(site, m.Awaited(place))
        if others and all(self._places[site] == place for site in others):
            self._reading_since = self._reading_since or time.monotonic()
        is_overdue = time.monotonic() - (self._reading_since or time.monotonic()) > _READERS_SECONDS
        is_held_short = any(each.place < place and site not in readers for site, each in self.given.items())
        if is_overdue or (is_held_short and m.MEET not in self._operations()):
            self._decided_at = place
        for site, own in readers.items():
            if own <= self._decided_at or own < max(self._places.values()):
                self._release(site)

    def _go_on_together(self, setup: Setup) -> None:
        """Every site has stopped."""
        hub, operations = self._hub, self._operations()
        place = max(each.place for each in self.given.values())
        is_stopping = self._deadline is not None and m.END in operations
        needs_a_flush = m.READ in operations or operations == {m.NEW_MODEL} or (is_stopping and len(operations) == 1)
        if operations == {m.MEET}:
            self._is_settling = True
        elif needs_a_flush and place > self._decided_at:
            self._is_settling, self._decided_at = True, place
            hub.broadcast(m.Settling())
            hub.mail.post(setup.machine.flush())
        elif is_stopping:
            self._has_stopped = len(operations) == 1
            for site in [site for site, each in self.given.items() if each.operation != m.END]:
                self._release(site)
        else:
            if operations == {m.NEW_MODEL}:
                self._start_over(setup)
            self._relay(self.given)

    def _start_over(self, setup: Setup) -> None:
        told = serial.loads(bytearray(self.given[min(self.given)].parts[0]))
        layout = list(serial.as_type(tuple[Segment, ...], told))
        cast(Averager, setup.merger).start_over(layout)
        self._roster.learn_model(layout, setup.merger.sent_segments)

    def _relay(self, given: dict[int, m.Given]) -> None:
        (first, ours), *others = sorted(given.items())
        may_differ = ours.operation in (m.UNEVEN_END, m.COMPARISON) or self._deadline is not None
        for site, theirs in others:
            if theirs.operation != ours.operation or (theirs.passes != ours.passes and not may_differ):
                here = f"at {ours.operation[:40]} after {ours.passes:,} backward passes at site {first}"
                there = f"at {theirs.operation[:40]} after {theirs.passes:,} at site {site}"
                raise Ended(FAILED, f"the script is {here}, and {there}. {LED_APART}")
        for receiver in sorted(given):
            parts = {site: each.parts for site, each in given.items() if site != receiver}
            self._hub.send(receiver, m.Gathered(parts, is_background=given is self._background))
        given.clear()
