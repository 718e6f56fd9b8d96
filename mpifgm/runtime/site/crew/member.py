"""A rank that trains beside its site's speaker, and says nothing to any other site."""

import contextlib
import math
import os
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from mpifgm.errors import FAILED, FINISHED, INTERRUPTED, Refusal
from mpifgm.learning.replica import TensorReplica
from mpifgm.learning.scoring import Score
from mpifgm.learning.shards import ShardReplica
from mpifgm.records.checkpoints import Checkpoints
from mpifgm.records.writer import Log
from mpifgm.runtime import placement, signals
from mpifgm.runtime.node import explain, needs_traceback
from mpifgm.runtime.site.belongings import Belongings
from mpifgm.runtime.site.crew.group import Agenda, Crew
from mpifgm.runtime.site.crew.lifeline import LastWord
from mpifgm.runtime.site.crew.replicas import sample
from mpifgm.runtime.site.trainee import Trainee

_SPEAKERS_TURN_SECONDS = 2.0  # a fault that strikes every rank is the speaker's to report
_FINALIZING_SECONDS = 70.0


class Exit:
    """Ends a member's process when its site's run ends badly, wherever its main thread is."""

    def __init__(self, crew: Crew, finalize: Callable[[], None], status_is_reported: bool = False) -> None:
        self._crew, self._finalize, self._status_is_reported = crew, finalize, status_is_reported
        self.log: Log | None = None
        self.born = time.monotonic()
        crew.lifeline.on_bad_news = self._leave

    def fail(self, error: BaseException) -> NoReturn:
        lifeline = self._crew.lifeline
        if not lifeline.bad_news(_SPEAKERS_TURN_SECONDS):
            if needs_traceback(error):
                traceback.print_exception(error)
            ended = explain(error, f"rank {self._crew.post.number} failed")
            lifeline.let_go(ended.exit_status, ended.text)
        while True:  # the lifeline's thread ends the process
            time.sleep(60)

    def _leave(self, word: LastWord) -> None:
        exit_status = FINISHED if self._status_is_reported else word.exit_status
        with contextlib.suppress(Exception):
            if self.log:
                self.log.close(time.monotonic() - self.born, "failed", word.text or "the site's first rank has died")
        if word.text is not None:
            self._crew.lifeline.let_go(word.exit_status, word.text)
            threading.Timer(_FINALIZING_SECONDS, os._exit, [FAILED]).start()
            self._finalize()
        os._exit(exit_status)


class Member:
    def __init__(self, crew: Crew, trainee: Trainee, exit: Exit) -> None:
        assert isinstance(trainee.replica, TensorReplica)
        self._crew, self._trainee, self._replica, self._exit = crew, trainee, trainee.replica, exit
        self._shard = self._replica if isinstance(self._replica, ShardReplica) else None
        files = Checkpoints(trainee.out, crew.post.site, crew.rank)
        self._belongings = Belongings(files, trainee.objects, self._shard, self._replica.tensors)
        self.batches, self._round = 0, 0
        self.quota: int | None = None
        self.interrupted = self.wants_to_stop = False
        self._exit_status: int | None = None
        self._began, self._meeting_seconds = time.monotonic(), 0.0
        crew.convene()
        self._attend()

    def cross(self) -> bool:
        """Once before each batch. False when the site is to train no more."""
        if self._crew.agenda.meet:
            return self._attend()
        self._propose()
        return True

    def after_batch(self, score: Score) -> None:
        self.batches += 1
        self._replica.after_batch()
        times = time.monotonic() - self._began - self._meeting_seconds, self._meeting_seconds, 0.0
        scores = score.examples, score.mean_loss, score.accuracy, math.nan
        self._record("batches", self.batches, self._seconds(), self._round, *scores, math.nan, *times)

    def metric(self, name: str, value: float, batch: int) -> None:
        self._record("metrics", self._seconds(), batch, self._crew.post.site, name.encode(), value)

    def until_end(self) -> int:
        self._crew.convene()
        self._attend()
        self._crew.lifeline.let_go()
        assert self._exit_status is not None
        return self._exit_status

    def _attend(self) -> bool:
        start = time.monotonic()
        self._replica.attach()
        while (going_on := self._obey(self._crew.hear())) is None:
            pass
        self._replica.tensors.reshard()
        self._meeting_seconds += time.monotonic() - start
        return going_on

    def _obey(self, command: tuple[Any, ...]) -> bool | None:
        """Whether training goes on, if the command ends the meeting."""
        crew, log = self._crew, self._exit.log
        match command:
            case "shard", method, arguments:
                if not self._shard:
                    raise Refusal("The model is sharded at only some of a site's ranks. Call fully_shard at each.")
                crew.answer(getattr(self._shard, method)(*arguments))
            case "mirror", weights, anchor:
                crew.mirror(self._replica.mirrored(weights, anchor))
            case "sample", index:
                crew.answer(sample(self._replica.tensors[index]))
            case ("checkpoints",):
                crew.answer(self._belongings.files.intact())
            case "save", number:
                self._belongings.save(number, {})
                crew.answer({crew.post.number: log.flush()} if log else {})
            case "restore", number:
                self._belongings.restore(number)
            case "prune", keep:
                self._belongings.files.keep_only(keep)
            case "log", attempt, about, seconds:
                self._trainee.out.mkdir(parents=True, exist_ok=True)
                own = {"host": placement.arrival().host, "device": str(self._replica.device)}
                self._exit.log = Log(self._trainee.out, crew.post.number, attempt, about | own)
                self._exit.born = time.monotonic() - seconds
            case "adjourn", going_on, ended, batches, quota, round:
                self.interrupted, self.batches, self.quota, self._round = ended, batches, quota, round
                self._propose()
                return going_on
            case "end", status, reason:
                self._exit_status, self._exit.log = FINISHED if status == "finished" else INTERRUPTED, None
                if log:
                    log.close(self._seconds(), status, reason)
                return False
        return None

    def _propose(self) -> None:
        norm2 = self._shard.monitored_drift() if self._shard else 0.0
        self._crew.propose(Agenda(0, self.wants_to_stop, bool(signals.received), norm2))

    def _seconds(self) -> float:
        return time.monotonic() - self._exit.born

    def _record(self, table: str, *row: Any) -> None:
        if self._exit.log:
            self._exit.log.add(table, *row)
