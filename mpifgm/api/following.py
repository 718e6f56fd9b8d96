"""A user's loop at a rank that does not speak for its site."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence

from mpifgm.api.loop import Number
from mpifgm.api.metrics import Metrics
from mpifgm.api.saved import RandomState
from mpifgm.api.showing import ending, showing_shared
from mpifgm.errors import RunError
from mpifgm.learning.score import Score
from mpifgm.runtime import signals
from mpifgm.runtime.site.group.collectives import SiteGroup
from mpifgm.runtime.site.group.follower import Exit, Follower
from mpifgm.runtime.site.group.leader import to_pool
from mpifgm.sync.replica import TensorReplica


class Following:
    """It reaches the boundary wherever the leader's `Boundary` does, as both run the same script."""

    def __init__(
        self, site_group: SiteGroup, follower: Follower, exit: Exit, replica: TensorReplica, random: RandomState
    ) -> None:
        self._site_group, self._follower, self._exit = site_group, follower, exit
        self.replica, self._random = replica, random
        self._metrics = Metrics(follower)
        self.steps = follower.batches
        self._in_a_batch = self._showing = False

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
        if self._showing:
            raise RunError("it trained inside site.shared(), where the step would be lost. Step outside that block.")
        self.steps, self._in_a_batch = self.steps + steps, False
        for _ in range(steps):
            self._follower.after_batch(Score())

    def part_of_a_batch(self) -> None:
        """The leader watches the weights."""

    def busy_elsewhere(self) -> None:
        """The leader answers for the site."""

    @contextlib.contextmanager
    def shared(self, keep_edits: bool = False) -> Iterator[None]:
        if self._showing:
            yield
            return
        self._showing = True
        try:
            with showing_shared(self.replica.copies, keep_edits):
                yield
        finally:
            self._showing = False

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        self.mean([], 1.0)
        yield

    def log(self, values: Mapping[str, Number]) -> None:
        self._metrics.add(values, self.steps)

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
            self._exit.fail(fault)
        if exit_status:
            signals.received = None
            sys.exit(exit_status)
