"""A site between batches. Whoever trains calls `until_turn` before each batch, and `after_batch` after it."""

import itertools
from collections.abc import Sequence
from typing import Protocol

from mpifgm.data.config import deal
from mpifgm.errors import ProtocolError
from mpifgm.learning.scoring import Score
from mpifgm.messages import COORDINATOR, Message, Send
from mpifgm.protocols import growth
from mpifgm.protocols.base import Site
from mpifgm.protocols.rounds import Step
from mpifgm.runtime import messages as m
from mpifgm.runtime.node import Steps
from mpifgm.runtime.phases import SitePhase
from mpifgm.runtime.site.checkpointing import Checkpointer
from mpifgm.runtime.site.ending import Ending
from mpifgm.runtime.site.node import SiteNode
from mpifgm.runtime.site.reporting import Reporter
from mpifgm.runtime.site.trainee import Trainee


class Visit(Protocol):
    """What a site that has dialled in does on its own account."""

    @property
    def is_due(self) -> bool: ...
    @property
    def is_cut_off(self) -> bool: ...

    def attend(self, turns: "Turns") -> Steps[None]: ...
    def save(self, machine: Site) -> None: ...


class Turns:
    def __init__(
        self, node: SiteNode, trainee: Trainee, machine: Site, checkpointer: Checkpointer, shares_folder: bool
    ) -> None:
        self.node, self.trainee, self.machine, self._checkpointer = node, trainee, machine, checkpointer
        self._mail, self._phase, self._replica = node.mail, node.phase, trainee.replica
        total = node.config.stop.batches
        self.quota = deal(total, machine.setting.shares)[node.rank - 1] if total else None
        self.reporter = Reporter(node, machine, self.quota)
        self.uncounted = 0  # batches that a user's loop has finished, which count when the next one begins
        self.mean: tuple[float, ...] | None = ()  # None while the site waits for one
        self.ending = Ending(node, trainee, self.reporter, shares_folder)
        self.visit: Visit | None = None

    def begin(self, anew: bool, was_done: bool) -> None:
        self._phase.move("begin")
        if anew:
            self._mail.post(self.machine.start())
        if self._quota_met():
            self._phase.move("run out")
        if (was_done, self.machine.resting) != (self.node.done, self.node.done):
            self._announce()

    def begin_again(self, machine: Site) -> None:
        self.machine = self.reporter.machine = machine
        Turns.begin(self, anew=True, was_done=False)

    @property
    def is_cut_off(self) -> bool:
        return bool(self.visit and self.visit.is_cut_off)

    def until_turn(self) -> Steps[bool]:
        """True when a batch may be trained; False once this site is to train no more."""
        yield from self.come_back()
        while True:
            if not (self.uncounted and self._has_turn()):
                self.serve()
            if self.visit:
                yield from self.visit.attend(self)
            if self.node.done:
                return False
            if not self._has_turn():
                yield False
            elif self.uncounted:
                self.uncounted -= 1
                self.after_batch(Score())
            else:
                return True

    def after_batch(self, own: Score, shared: Score | None = None) -> None:
        self.node.batches += 1
        with self.node.timed("transfer"):
            self._replica.after_batch()
            self._mail.post(self.machine.after_batch())
        self.reporter.batch(own, shared)
        self._check_quota()
        self._end_turn(trained=True)

    def ask(self, request: Message) -> None:
        """Gives up the turn for something that must come from rank 0 first."""
        self._mail.post([Send(COORDINATOR, request)])
        if self._phase.now is SitePhase.GRANTED:
            self._end_turn(trained=False)

    def leave(self) -> None:
        """From here on the site answers without its weights, and the others do not wait for its batches."""
        if self._phase.allows("leave"):
            had_turn = self._phase.now is SitePhase.GRANTED
            self._phase.move("leave")
            self._replica.detach()
            self._announce()
            if had_turn:
                self._end_turn(trained=False)

    def come_back(self) -> Steps[None]:
        """An exchange that began without the weights ends so."""
        while self._phase.now is SitePhase.AWAY and self.machine.waiting and not self.is_cut_off:
            self.serve()
            if self.machine.waiting:
                yield False
        self._replica.attach()
        if self._phase.now is SitePhase.AWAY:
            self._phase.move("return")
            self._announce()
            self._check_quota()

    def share(self, values: Sequence[float], weight: float) -> m.Share:
        """The site's part in a mean."""
        return m.Share(tuple(values), weight)

    def pass_on_mean(self, values: Sequence[float]) -> None:
        """To the site's other ranks, if it has any."""

    def stop_training(self) -> None:
        """Whoever trains will begin no other batch."""

    def until_end(self) -> Steps[m.Finish]:
        """Ends this site's stream, and keeps answering until the run is over."""
        while True:
            if (yield from self.until_turn()):
                self._run_out()
                self._end_turn(trained=False)
                self.serve()
            if self.ending.finish:
                return self.ending.finish
            yield False

    def serve(self) -> None:
        """Act on what has arrived. Never waits."""
        node, mail = self.node, self._mail
        node.listen()
        while self._may_act():
            while self._takes_mail() and (sender := mail.next_sender()) is not None:
                step = mail.peek(sender)
                if isinstance(step, Step) and self._able() and not self._replica.ready_for(step.packed):
                    break
                self._deliver(sender)
            if not node.orders or not self._obey(node.orders[0]):
                break
            node.orders.popleft()
        if node.log:
            node.log.flush_if_due()

    def _may_act(self) -> bool:
        if self.is_cut_off:
            return False
        if self._mail.conducted and self._phase.now is SitePhase.AWAY:
            return not self._able()  # anything more would depend on when the loop comes back
        return self._phase.now not in (SitePhase.GRANTED, SitePhase.ENDED)

    def _takes_mail(self) -> bool:
        return not (self._mail.conducted or self._phase.allows("continue"))

    def _able(self) -> bool:
        growing = self.trainee.growth and self.trainee.growth.wanted
        return not (self.node.done or self.machine.waiting or growing or self.mean is None)

    def _has_turn(self) -> bool:
        if self._mail.conducted:
            return self._phase.now is SitePhase.GRANTED
        return self._phase.now is SitePhase.TRAINING and self._able()

    def _end_turn(self, trained: bool) -> None:
        if self._phase.now is SitePhase.GRANTED:
            self._phase.move("report")
        if self._mail.conducted:
            self.node.send(COORDINATOR, m.Report(self._mail.report(), trained, self._able()))

    def _quota_met(self) -> bool:
        return self.quota is not None and self.node.batches >= self.quota

    def _check_quota(self) -> None:
        if self._quota_met() and not self.uncounted and self._phase.allows("run out"):
            self._run_out()

    def _run_out(self) -> None:
        self._phase.move("run out")
        self._announce()

    def _announce(self) -> None:
        resting = self._phase.now is not SitePhase.TRAINING
        self.reporter.progress()
        self._mail.post([*self.machine.rest(resting), Send(COORDINATOR, m.Resting(resting, self.node.done))])

    def _deliver(self, sender: int) -> None:
        with self.node.timed("transfer"):
            match message := self._mail.take(sender):
                case m.Stop():
                    self.quota = self.node.batches
                    self._check_quota()
                case m.Quota(batches):
                    self.quota = batches
                    self._check_quota()
                case m.Validate(batches):
                    self._mail.post([Send(COORDINATOR, m.Validated(batches, *self.trainee.validation_sums()))])
                case m.Mean(values):
                    self.mean = values
                case _ if self.trainee.growth and isinstance(message, growth.MESSAGES):
                    self.trainee.growth.take(message)
                case _:
                    self._mail.post(self.machine.handle(sender, message))

    def _obey(self, order: Message) -> bool:
        """False if the order must wait: for mail that is still on its way, or for the loop to come back."""
        node = self.node
        match order:
            case m.Turn(_, train=True) if self._able():
                self._phase.move("grant")
            case m.Turn(senders):
                if not self._mail.has(senders):
                    return False
                for sender in senders:
                    self._deliver(sender)
                self._end_turn(trained=False)
            case m.Pause(urgent):
                return self._pause(urgent)
            case m.Save(number, expected):
                if self._mail.received < expected:
                    return False
                node.send(COORDINATOR, m.Saved(number, self._checkpointer.save(number, self.machine)))
            case m.Continue():
                if self._phase.allows("continue"):
                    self._phase.move("continue")
            case m.Prune(keep):
                self._checkpointer.keep_only(keep)
            case m.Fetch(segments):
                arrays = self._replica.anchor_arrays(segments)
                node.send(COORDINATOR, m.Snapshot(dict(zip(segments or itertools.count(), arrays, strict=False))))
            case m.Compare():
                self.ending.compare()
            case m.Weights(state):
                self._replica.adopt(state)
            case m.Adopt():
                self.ending.adopt()
            case m.Appraise():
                node.send(COORDINATOR, m.Appraised(*self.trainee.validation_sums()))
            case m.SaveModel():
                self.ending.save_model()
            case m.Finish():
                if self.visit and node.config.checkpoint.every:
                    self.visit.save(self.machine)
                self.ending.say_farewell(order)
            case _:
                raise ProtocolError(f"it cannot take {type(order).__name__} while the run is going")
        return True

    def _pause(self, urgent: bool) -> bool:
        """Only between two batches that are both counted can the site be saved."""
        if self._phase.now is SitePhase.AWAY and urgent and self._able():
            return False
        growing = self.trainee.own_loop and self.trainee.growth and self.trainee.growth.wanted
        pauses = self._phase.allows("pause") and not (self.uncounted or self._mail.unreported or growing)
        if pauses:
            self._phase.move("pause")
            self.reporter.progress()
        self.node.send(COORDINATOR, m.Paused(dict(self._mail.sent) if pauses else None))
        return True
