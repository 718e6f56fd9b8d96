"""A site's side of a run. Whoever trains calls `until_turn` before each batch and `after_batch` after it."""

import functools
import math
import time
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import torch

from mpifgm.compression.config import Sync
from mpifgm.data.config import deal
from mpifgm.errors import ProtocolError, Refusal
from mpifgm.learning.scoring import Score
from mpifgm.learning.storage import MODEL_FILE, model_bytes, write_model
from mpifgm.messages import COORDINATOR, Message, Send
from mpifgm.protocols.base import Setting
from mpifgm.protocols.growth import Growth, Wider
from mpifgm.protocols.rounds import Step
from mpifgm.records.checkpoints import Checkpoints
from mpifgm.records.claim import is_shared
from mpifgm.records.files import replacing
from mpifgm.records.schema import log_path
from mpifgm.runtime import messages as m
from mpifgm.runtime import placement, signals
from mpifgm.runtime.node import Ended, Node, Steps, fingerprint
from mpifgm.transport.wire import Transport

M = TypeVar("M", bound=Message)

REPORTS = 50  # of progress, over a quota
_REPORT_SECONDS = 5.0


class SiteNode(Node):
    def __init__(self, transport: Transport, simulated: bool = False) -> None:
        super().__init__(transport, simulated)
        self.batches = 0
        self.quota: int | None = None
        self.done = False
        self.excused = True  # busy with something long that is not a batch, such as loading data
        self.finish: m.Finish | None = None
        self.score_held_out: Callable[[], Score] | None = None
        self._orders: deque[Message] = deque()
        self.paused = self._granted = self._asked = False
        self._needed: tuple[int, int] | None = None  # widths that the model must reach
        self._own, self._shared = Score(), Score()
        self._reported: Counter[str] = Counter()
        self._reported_at = self._started = 0.0

    @property
    def may_lag(self) -> bool:
        return not (self.mail.conducted or self.simulated)

    # Starting.

    def arrive(self) -> Steps[m.Place]:
        self.send(COORDINATOR, placement.arrival())
        return (yield from self.expect(m.Place))

    def expect(self, *kinds: type[M]) -> Steps[M]:
        self.take_in()
        while not self._orders:
            yield False
            self.take_in()
        order = self._orders.popleft()
        if not isinstance(order, kinds):
            raise ProtocolError(
                f"it expected {kinds[0].__name__} from rank 0, not {type(order).__name__}. "
                "Start the same program, from the same release, on every rank."
            )
        return order

    def open(self, out: Path, replica: Any, stateful: dict[str, Any], examples: int, leads: bool) -> Steps[None]:
        """`stateful` goes into checkpoints. A site that `leads` gives rank 0 the config and the folder."""
        self.out, self.replica, self.stateful = out, replica, stateful
        self._checkpoints = Checkpoints(out, self.rank)
        config = self.config
        found = tuple(self._checkpoints.intact())
        given = (config.toml(), str(out)) if leads else (None, None)
        self.send(0, m.Ready(tuple(replica.layout), fingerprint(config), found, bool(self.score_held_out), *given))
        start = yield from self.expect(m.Start)

        self.config = config = config.model_copy(update={"format": start.format})
        shares, sync = config.data.shares(self.sites), Sync(*start.sync)
        self.quota = deal(config.stop.batches, shares)[self.rank - 1] if config.stop.batches else None
        replica.configure(sync, self.may_lag)
        setting = Setting(shares, config.seed, sync, config.stop.batches, config.model.sums_exactly, examples)
        self.machine = config.definition.site(self.rank, config.protocol, setting, replica)
        self.batches = start.batches
        if start.checkpoint is not None and start.checkpoint in found:
            self._restore(start.checkpoint, start.whole)
        if log_path(out, self.rank, start.attempt).exists():
            raise Refusal(f"{out} at site {self.rank} holds another run's log. Choose another --out.")
        out.mkdir(parents=True, exist_ok=True)
        self.open_log(out, start.attempt)

        self._shares_folder = is_shared(out, start.attempt, start.token)
        self.send(COORDINATOR, m.Digest(b"" if start.whole else replica.digest(), self._shares_folder))
        while not isinstance(order := (yield from self.expect(m.Go, m.Donate, m.Weights)), m.Go):
            if isinstance(order, m.Weights):
                replica.adopt(order.state)
            else:
                self.send(COORDINATOR, m.Weights(dict(enumerate(replica.anchor_arrays()))))
        self.excused = False
        self._started = self._reported_at = time.monotonic()
        if not start.whole:
            self.mail.post(self.machine.start())
        self.rest(done=self._quota_met())

    # Training.

    def until_turn(self) -> Steps[bool]:
        """True when a batch may be trained; False once this site is to train no more."""
        while True:
            self.serve()
            if self.done:
                return False
            if self.machine.resting and not self.paused:  # a user's loop, back from validating
                self.rest(done=False)
            if self._granted or (not self.mail.conducted and not self.paused and self._able()):
                return True
            yield False

    def after_batch(self, own: Score, shared: Score | None = None) -> None:
        self.batches += 1
        with self.timed("transfer"):
            self.replica.after_batch()
            self.mail.post(self.machine.after_batch())
        self._own, self._shared = self._own.plus(own), self._shared.plus(shared or Score())
        now = time.monotonic()
        assert self.log
        self.log.add(
            "batches",
            *(self.batches, now - self.born, self.machine.round, own.examples, own.mean_loss, own.accuracy),
            *(shared.accuracy if shared else math.nan, self.machine.monitored),
            *self.time_columns(now - self._started),
        )
        stride = max(1, self.quota // REPORTS if self.quota else min(100, self.batches // 20))
        by_the_clock = not (self.simulated or self.mail.conducted or self.config.sync.budget)
        if self.batches % stride == 0 or (by_the_clock and now - self._reported_at > _REPORT_SECONDS):
            self._report_progress()
        if self._quota_met():
            self.rest(done=True)
        self._end_turn(trained=True)

    def ask_for_growth(self, features: int, classes: int) -> None:
        """Gives up the turn: the batch is trained once the model is wide enough."""
        self._needed = features, classes
        self.mail.post([Send(COORDINATOR, Wider(features, classes))])
        self._end_turn(trained=False)

    def rest(self, done: bool, resting: bool | None = None) -> None:
        resting = done if resting is None else resting
        if (done, resting) != (self.done, self.machine.resting):
            self.done = done
            self._report_progress()
            self.mail.post([*self.machine.rest(resting), Send(COORDINATOR, m.Resting(resting, done))])

    def request_end(self, reason: str, interrupt: bool = False) -> None:
        if not self._asked:
            self._asked = True
            self.send(COORDINATOR, m.Request(reason, interrupt))

    def until_end(self) -> Steps[m.Finish]:
        """Ends this site's stream, and keeps answering until the run is over."""
        if (yield from self.until_turn()):
            self.rest(done=True)
            self._end_turn(trained=False)
        self.serve()
        while not self.finish:
            yield False
            self.serve()
        return self.finish

    def serve(self) -> None:
        """Act on what has arrived. Never waits."""
        self.take_in()
        if signals.received and not self.finish:
            self.request_end(signals.received, interrupt=True)
        while not self._granted and not self.finish:
            while not self.mail.conducted and not self.paused and (sender := self.mail.next_sender()) is not None:
                step = self.mail.peek(sender)
                if isinstance(step, Step) and self._able() and not self.replica.ready_for(step.packed):
                    break
                self._deliver(sender)
            if not self._orders or not self._obey(self._orders[0]):
                break
            self._orders.popleft()
        if self.log:
            self.log.flush_if_due()

    # What the drivers ask.

    def has_news(self) -> bool:
        self.take_in()
        return bool(self._orders or signals.received) or self.mail.next_sender() is not None

    def react(self, sender: int, message: Message) -> None:
        if isinstance(message, m.Halt):
            raise Ended(message.exit_status, message.text)
        if not isinstance(message, m.Heartbeat):
            self._orders.append(message)

    def listeners(self, last_beat: float) -> list[int]:
        """A site that is stuck in a batch falls silent, though its process lives."""
        return [COORDINATOR] if self.excused or self.active_at > last_beat else []

    def whereabouts(self) -> str:
        return f" at its batch {self.batches + 1}" if self._started else " in set-up"

    # Inside.

    def _able(self) -> bool:
        return not (self.done or self.machine.waiting or self._needed)

    def _quota_met(self) -> bool:
        return self.quota is not None and self.batches >= self.quota

    def _end_turn(self, trained: bool) -> None:
        if self.mail.conducted:
            self._granted = False
            self.send(COORDINATOR, m.Report(self.mail.report(), trained, self._able()))

    def _deliver(self, sender: int) -> None:
        with self.timed("transfer"):
            match message := self.mail.take(sender):
                case m.Stop():
                    self.rest(done=True)
                case Growth(classes, rows, columns, biases):
                    elm = self.replica.tensors.module
                    elm.grow(classes, rows, columns, biases)
                    self.replica.reshape()
                    if self._needed and self._needed[0] <= len(elm.A) and self._needed[1] <= classes:
                        self._needed = None
                case _:
                    self.mail.post(self.machine.handle(sender, message))

    def _obey(self, order: Message) -> bool:
        """False if the order must wait for mail that is still on its way."""
        match order:
            case m.Turn(_, train=True) if self._able():
                self._granted = True
            case m.Turn(senders):
                if not self.mail.has(senders):
                    return False
                for sender in senders:
                    self._deliver(sender)
                self._end_turn(trained=False)
            case m.Fetch():
                self.send(COORDINATOR, m.Snapshot(dict(enumerate(self.replica.anchor_arrays()))))
            case m.Pause():
                self.paused = True
                self._report_progress()
                self.send(COORDINATOR, m.Paused(dict(self.mail.sent)))
            case m.Save(number, expected):
                if self.mail.received < expected:
                    return False
                self._save(number)
            case m.Continue(keep):
                self.paused = False
                self._checkpoints.keep_only(keep)
            case m.Finish():
                self._say_farewell(order)
            case _:
                raise ProtocolError(f"it cannot take {type(order).__name__} while the run is going")
        return True

    def _report_progress(self) -> None:
        new = self.wire.to_sites - self._reported
        self._reported += new
        own, shared = (tuple(score) if score.examples else () for score in (self._own, self._shared))
        self.send(0, m.Progress(self.batches, self.machine.round, own, shared, new["bytes_peer"], new["bytes_control"]))
        self._own, self._shared, self._reported_at = Score(), Score(), time.monotonic()

    def _save(self, number: int) -> None:
        assert self.log
        self.excused = True
        parts = {name: part.state_dict() for name, part in self.stateful.items()}
        tensors = {"replica": self.replica.state_dict(), "objects": parts}
        state: dict[str, Any] = {"machine": self.machine.state_dict(), "mail": self.mail.state_dict()}
        state |= {"needed": self._needed, "batches": self.batches, "done": self.done, "seconds": self.seconds}
        self._checkpoints.save(number, state, functools.partial(_write_tensors, tensors))
        self.send(COORDINATOR, m.Saved(number, self.log.flush()))
        self.excused = False

    def _restore(self, number: int, whole: bool) -> None:
        state = self._checkpoints.load(number, functools.partial(torch.load, map_location="cpu", weights_only=True))
        if missing := self.stateful.keys() - state["objects"].keys():
            raise Refusal(f"The checkpoint has no state named {min(missing)!r}. Pass the same state as before.")
        for name, part in self.stateful.items():
            part.load_state_dict(state["objects"][name])
        self.replica.load_state_dict(state["replica"])
        self.born -= state["seconds"]
        if whole:
            self.machine.load_state_dict(state["machine"])
            self.mail.load_state_dict(state["mail"])
            self.batches, self.done, self._needed = state["batches"], state["done"], state["needed"]
        else:
            self.replica.adopt({i: array.copy() for i, array in enumerate(self.replica.anchor_arrays())})

    def _say_farewell(self, finish: m.Finish) -> None:
        self.excused = self.done = True
        finished = finish.status == "finished"
        if finished:
            self.replica.settle()
        held_out = self.score_held_out() if self.score_held_out and finished else Score()
        model = None
        if finish.save_model:
            if self._shares_folder:
                with replacing(self.out / MODEL_FILE) as draft:
                    write_model(self.replica.tensors.module, draft)
            else:
                model = model_bytes(self.replica.tensors.module)
        self._report_progress()
        digest = self.replica.digest() if finished else b""
        self.fall_quiet()
        self.send(COORDINATOR, m.Farewell(digest, tuple(held_out), model))
        self.finish = finish
        self.close(finish.status, finish.reason)


def _write_tensors(tensors: dict[str, Any], file: BinaryIO) -> None:
    try:
        torch.save(tensors, file)
    except RuntimeError as error:  # torch buries a full disk under an error of its own
        raise error.__context__ or error from None
