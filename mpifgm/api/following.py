"""A user's loop at a rank of a run. `boundary.py` has that of the rank that speaks for its site."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

from mpifgm.api.loop import Loop, Number
from mpifgm.api.metrics import Metrics
from mpifgm.api.saved import RandomState
from mpifgm.api.showing import Shown, ending, showing_shared
from mpifgm.errors import RunError
from mpifgm.learning.score import Score
from mpifgm.runtime import signals
from mpifgm.runtime.site.group.follower import Follower, FollowerLink
from mpifgm.runtime.site.group.leader import to_pool
from mpifgm.runtime.site.group.replicas import Sharded
from mpifgm.runtime.site.reporting import Reporter
from mpifgm.sync.replica import TensorReplica


class InARun(Loop):
    """What a loop has at any of a site's ranks."""

    def __init__(self, replica: TensorReplica | Sharded, log: Reporter | Follower, steps: int) -> None:
        self.replica, self.steps, self._metrics = replica, steps, Metrics(log.metric)
        self._lock, self._showing, self._shown = threading.RLock(), False, Shown({}, [])

    def end_batch(self, steps: int = 1) -> None:
        if self._showing:
            raise RunError("it trained inside site.shared(), where the step would be lost. Step outside that block.")
        self.steps += steps

    @contextlib.contextmanager
    def shared(self, keep_edits: bool = False) -> Iterator[None]:
        if self._showing:
            yield
            return
        self.busy_elsewhere()
        self._showing = True
        try:
            with showing_shared(self.replica.copies, keep_edits, self._lock) as self._shown:
                yield
        finally:
            self._showing, self._shown = False, self._shown._replace(own={})

    def log(self, values: Mapping[str, Number]) -> None:
        self._metrics.add(values, self.steps)


class Following(InARun):
    """It reaches the boundary wherever the leader's `Boundary` does, as both run the same script."""

    def __init__(self, link: FollowerLink, follower: Follower, replica: TensorReplica, random: RandomState) -> None:
        super().__init__(replica, follower, follower.batches)
        self._link, self._site_group, self._follower, self._random = link, link.site_group, follower, random
        self._in_a_batch = False

    @property
    def interrupted(self) -> bool:
        return self._follower.interrupted

    @property
    def round(self) -> int:
        return self._follower.round

    def begin_batch(self) -> bool:
        if not (self._in_a_batch or self._showing):
            self._metrics.write()
            self._in_a_batch = self._follower.cross()
            self._random.apply()
        return self._in_a_batch or self._showing

    def end_batch(self, steps: int = 1) -> None:
        super().end_batch(steps)
        self._in_a_batch = False
        for _ in range(steps):
            self._follower.after_batch(Score())

    def mean(self, values: Sequence[float], weight: float) -> Sequence[float]:
        self._site_group.add(to_pool(values, weight))
        return self._site_group.hear()

    def meet(self) -> None:
        """The leader does its part in the rounds, though no batch begins."""
        self._metrics.write()
        self._follower.meet()

    def stop(self) -> None:
        self._follower.wants_to_stop = True

    def close(self, error: BaseException | None, last_hooks: Callable[[], None] | None = None) -> None:
        try:
            if error:
                raise error
            self._metrics.write(everything=True)
            with ending(self.replica.copies, last_hooks) as hooks:
                exit_status = self._follower.until_end(hooks)
        except BaseException as fault:
            self._link.fail(fault)
        if exit_status:
            signals.received = None
            sys.exit(exit_status)
