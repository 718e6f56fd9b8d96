"""What a site does between two batches.

Whoever trains calls `begin_batch` before each batch. It acts on what has arrived, and returns once the site may train:
at once, usually, but not while the protocol waits for a step or rank 0 has paused the site. Two kinds of message
arrive. *Mail* is for the protocol, and under a deterministic timing it is held until rank 0 names it in a `Turn`.
*Orders* are rank 0's own, such as to pause or to save, and are obeyed in the order that they came.

The command line's worker calls `after_batch` when it has trained one. A user's loop only adds to `uncounted`, because
it may have more to do for that batch, and the batch is counted when the next one begins. While that loop is busy with
something else, a background thread calls `leave` and `serve`, so that the site goes on answering without its weights.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mpifgm.errors import ProtocolError
from mpifgm.learning.score import Score
from mpifgm.messages import COORDINATOR, Message, Send
from mpifgm.protocols.base import SiteMachine
from mpifgm.protocols.rounds import Step
from mpifgm.runtime import messages as m
from mpifgm.runtime.node import Work
from mpifgm.runtime.phases import SitePhase
from mpifgm.runtime.site.closing import Closing
from mpifgm.runtime.site.reporting import Reporter

if TYPE_CHECKING:
    from mpifgm.runtime.site.opening import Session


class SiteRunner:
    def __init__(self, session: "Session", machine: SiteMachine, quota: m.Quota | None) -> None:
        self.node = session.node
        self.session, self.workload, self.machine = session, session.workload, machine
        self._mail, self._phase, self._replica = self.node.mail, self.node.phase, self.workload.replica
        self._checkpointer, self._turns = session.checkpointer, self.node.turns
        self.node.waits_for = self._waits_for
        self._dealt = quota
        self.reporter = Reporter(self.node, machine, self.quota or self.workload.total_steps)
        self.uncounted = self._limit = 0
        self._is_settling = False
        self.mean: tuple[float, ...] | None = ()  # It is None while the site waits for one.
        self.closing = Closing(self.node, self.workload, self.reporter)

    @property
    def quota(self) -> int | None:
        return self._dealt.batches if self._dealt else None

    @property
    def schedule(self) -> tuple[float, float] | None:
        """The batches at which this site's schedule starts and ends. A late site begins part of the way in."""
        if not self._dealt or self._dealt.progress >= 1:
            return None
        end, since, progress = self._dealt.fields()
        return since - progress * (end - since) / (1 - progress), end

    def begin(self, anew: bool, was_done: bool) -> None:
        self._phase.move("begin")
        if anew:
            self._mail.post(self.machine.start())
        if self._quota_met():
            self._phase.move("run out")
        if (was_done, self.machine.resting) != (self.node.done, self.node.done):
            self._announce()

    def begin_again(self, machine: SiteMachine, quota: m.Quota | None) -> None:
        self.machine = self.reporter.machine = machine
        self._limit = 0
        self._dealt = quota
        SiteRunner.begin(self, anew=True, was_done=False)

    def begin_batch(self) -> Work[bool]:
        """As `until_turn`, but a model that must grow for the batch asks rank 0 first, and waits for that too."""
        growth = self.workload.growth
        while (going_on := (yield from self.until_turn())) and growth and (request := growth.request()):
            self._mail.post([Send(COORDINATOR, request)])
            if self._phase.now is SitePhase.GRANTED:
                self._end_turn(trained=False)
        return going_on

    def until_turn(self) -> Work[bool]:
        """True when a batch may be trained; False once this site is to train no more."""
        yield from self.come_back()
        self.session.before_batch()
        while True:
            if not (self.uncounted and self._has_turn()):
                self.serve()
            yield from self.session.attend(self)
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
        if self.node.batches == self._limit:  # Rank 0 is waiting to hear that.
            self.reporter.progress()
        self._check_quota()
        self._end_turn(trained=True)

    def leave(self) -> None:
        """From here on the site answers without its weights, and the others do not wait for its batches."""
        if self._phase.allows("leave"):
            had_turn = self._phase.now is SitePhase.GRANTED
            self._phase.move("leave")
            self._replica.absence.leave()
            self._announce()
            if had_turn:
                self._end_turn(trained=False)

    def come_back(self) -> Work[None]:
        """An exchange that began while the loop was away must end before the weights are touched again."""
        while self._phase.now is SitePhase.AWAY and self.machine.waiting and not self.session.is_cut_off:
            self.serve()
            if self.machine.waiting:
                yield False
        self._replica.attach()
        if self._phase.now is SitePhase.AWAY:
            self._phase.move("return")
            self._announce()
            self._check_quota()

    def settle(self) -> Work[None]:
        """Takes its part in the rounds until rank 0 says that they are at rest."""
        self._is_settling = True
        self.serve()
        while self._is_settling:
            yield False
            self.serve()

    def share(self, values: Sequence[float], weight: float) -> m.Share:
        """The site's part in a mean."""
        return m.Share(tuple(values), weight)

    def pass_on_mean(self, values: Sequence[float]) -> None:
        """To the site's other ranks, if it has any."""

    def stop_training(self) -> None:
        """Whoever trains will begin no other batch."""

    def until_end(self) -> Work[m.Finish]:
        """Ends this site's stream, and keeps answering until the run is over."""
        while True:
            if (yield from self.until_turn()):
                self._run_out()
                self._end_turn(trained=False)
                self.serve()
            if self.closing.finish:
                return self.closing.finish
            yield False

    def serve(self) -> None:
        """Act on what has arrived. Never waits."""
        node, mail = self.node, self._mail
        node.listen()
        while self._may_act():
            while self._takes_mail() and (sender := mail.next_sender()) is not None:
                message = mail.peek(sender)
                if isinstance(message, Step) and not self._takes(message):
                    break
                self._deliver(sender)
                if isinstance(message, m.Mean):  # Every site has had the same steps by now.
                    return
            if not node.orders or not self._obey(node.orders[0]):
                break
            node.orders.popleft()
        if node.log:
            node.log.flush_if_due()

    def _takes_mail(self) -> bool:
        return self._turns.takes_mail(self._phase.now, not self._able() or self.machine.sent)

    def _takes(self, step: Step) -> bool:
        """A step that can wait is decoded meanwhile."""
        return not self._able() or (self._replica.ready_for(step.update) and self._turns.steps_when_ready)

    def _may_act(self) -> bool:
        return not self.session.is_cut_off and self._turns.may_act(self._phase.now, self._able())

    def _waits_for(self) -> str:
        waits = {
            "the protocol's answer": self.machine.waiting,
            "a mean": self.mean is None,
            "the other sites to catch up": self._is_ahead(),
            "the end of the run": self.node.done,
        }
        return next((what for what, holds in waits.items() if holds), "nothing of mpifgm's")

    def _able(self) -> bool:
        growing = self.workload.growth and self.workload.growth.wanted
        return not (self.node.done or self.machine.waiting or growing or self.mean is None or self._is_settling)

    def _has_turn(self) -> bool:
        return self._turns.has_turn(self._phase.now, self._able() and not self._is_ahead())

    def _is_ahead(self) -> bool:
        return not self.uncounted and 0 < self._limit <= self.node.batches

    def _end_turn(self, trained: bool) -> None:
        if self._phase.now is SitePhase.GRANTED:
            self._phase.move("report")
        if self._mail.notes_receivers:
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
                    self._dealt = m.Quota(self.node.batches)
                    self._check_quota()
                case m.Quota():
                    self._dealt = message
                    self._check_quota()
                case m.Limit(batches):
                    self._limit = batches
                    if 0 < batches <= self.node.batches:  # It now waits, and rank 0 does not know where.
                        self.reporter.progress()
                case m.Settled():
                    self._is_settling = False
                case m.Assess(batches, validation):
                    score = self.workload.assessor.answer(message) if self.workload.assessor else None
                    self._mail.post([Send(COORDINATOR, m.Assessed(batches, score, validation))])
                case m.Mean(values):
                    self.mean = values
                case _ if self.workload.growth and isinstance(message, m.OF_GROWTH):
                    self.workload.growth.take(message)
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
                node.send(COORDINATOR, m.Snapshot(self.workload.common(segments)))
            case m.SendWeights(segments):
                node.send(COORDINATOR, m.Weights(self.workload.common(segments)))
            case m.Compare():
                self.closing.compare()
            case m.Weights(state):
                self._replica.adopt(state)
            case m.Adopt():
                self.closing.adopt()
            case m.SendGained(names):
                node.send(COORDINATOR, m.Gained(self._replica.tensors.gained_buffers(names)))
            case m.Gained(buffers):
                self.closing.take_gained(buffers)
            case m.KeepBest(batches, state):
                self._replica.adopt(state)
                if self.workload.assessor:
                    self.workload.assessor.go_back_to(batches)
            case m.ScoreModel(batches):
                self.closing.score(batches)
            case m.SaveModel():
                self.closing.save_model()
            case m.Finish():
                self.session.before_farewell(self.machine)
                self.closing.say_farewell(order)
            case _:
                raise ProtocolError(f"it cannot take {type(order).__name__} while the run is going")
        return True

    def _pause(self, urgent: bool) -> bool:
        """Only between two batches that are both counted can the site be saved."""
        if self._phase.now is SitePhase.AWAY and urgent and self._able():
            return False
        growing = (growth := self.workload.growth) and growth.wanted and not growth.is_saved_meanwhile
        pauses = self._phase.allows("pause") and not (self.uncounted or self._mail.unreported or growing)
        if pauses:
            self._phase.move("pause")
            self.reporter.progress()
        self.node.send(COORDINATOR, m.Paused(dict(self._mail.sent) if pauses else None))
        return True
