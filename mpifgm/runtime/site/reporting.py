"""What a site writes into its log, and the progress that it tells rank 0."""

import math
import time
from collections import Counter

from mpifgm.learning.score import Score, latest_loss
from mpifgm.messages import COORDINATOR
from mpifgm.protocols.base import SiteMachine
from mpifgm.protocols.pacing import SHORTEST_ROUND
from mpifgm.records import live
from mpifgm.records.files import TRAINING_LOSS
from mpifgm.runtime import messages as m
from mpifgm.runtime.display import ProgressBar
from mpifgm.runtime.site.node import SiteNode
from mpifgm.sync.config import SPARSE_ROUND

_REPORTS = 50  # over a quota
_REPORT_SECONDS = 5.0


class Reporter:
    def __init__(self, node: SiteNode, machine: SiteMachine, quota: int | None) -> None:
        self._node, self.machine, self._quota = node, machine, quota
        self._own, self._shared = Score(), Score()
        self._metrics: dict[str, float] = {}
        self._first = node.batches
        self._reported: Counter[str] = Counter()
        self._began = self._reported_at = time.monotonic()
        self._timed = node.batches, machine.round, self.seconds()
        self._bar = ProgressBar(quota or None, node.batches, launched=False) if node.shows_progress else None

    def close(self) -> None:
        if self._bar:
            self._show(self._bar)
            self._bar.close()

    def _show(self, bar: ProgressBar) -> None:
        bar.show(self._node.batches, self.machine.round, self._node.wire.totals.total(), math.nan)

    def seconds(self) -> tuple[float, float, float]:
        """Spent computing, synchronising and waiting."""
        return self._node.time_columns(time.monotonic() - self._began)

    def batch(self, own: Score, shared: Score | None) -> None:
        node, machine = self._node, self.machine
        self._own, self._shared = self._own.plus(own), self._shared.plus(shared or Score())
        scores = own.examples, own.mean_loss, own.accuracy, shared.accuracy if shared else math.nan
        assert node.log
        node.log.add("batches", node.batches, node.seconds, machine.round, *scores, machine.monitored, *self.seconds())
        if self._bar and self._bar.is_due():
            self._show(self._bar)
        stride = max(1, self._quota // _REPORTS if self._quota else min(100, node.batches // 20))
        by_the_clock = node.may_lag and not node.config.sync.budget
        is_first = node.batches == 1 and node.gate.is_private  # Rank 0 must know that its budget is in use.
        is_overdue = by_the_clock and time.monotonic() - self._reported_at > _REPORT_SECONDS
        if is_first or is_overdue or node.batches % stride == 0:
            self.progress()

    def metric(self, name: str, value: float, batch: int) -> None:
        node, self._metrics[name] = self._node, value
        if name == TRAINING_LOSS:
            self._own = self._own.plus(Score(1, value))
        if node.log:
            node.log.add("metrics", node.seconds, batch, node.rank, name.encode(), value)

    def progress(self) -> None:
        node = self._node
        new = node.wire.to_sites - self._reported
        self._reported += new
        own, shared = (score if score.examples else None for score in (self._own, self._shared))
        sizes = new["bytes_peer"], new["bytes_control"]
        news = *sizes, self._metrics, *self._pace()
        node.send(COORDINATOR, m.Progress(node.batches, self.machine.round, own, shared, *news))
        loss, seconds = latest_loss(own, self._metrics), time.monotonic() - self._began
        left = live.seconds_left(node.batches, self._quota, self._first, seconds)
        node.shown = node.shown | {"seconds_left": left} | ({} if loss is None else {TRAINING_LOSS: loss})
        self._own, self._shared, self._metrics, self._reported_at = Score(), Score(), {}, time.monotonic()

    def _pace(self) -> tuple[float | None, tuple[float, ...]]:
        """A run that must repeat exactly tells nothing that goes by the clock."""
        (batches, round, before), now = self._timed, self.seconds()
        training, *rest = (later - earlier for earlier, later in zip(before, now, strict=True))
        # A part of a round might hold none of its work, so the span reaches a round's end or its usual length.
        fewest = SPARSE_ROUND if self.machine.round == round else SHORTEST_ROUND
        if not self._node.may_lag or self._node.batches - batches < fewest or training <= 0:
            return None, ()
        self._timed = self._node.batches, self.machine.round, now
        return (training + rest[0]) / (self._node.batches - batches), tuple(max(0.0, each / training) for each in rest)
