"""The stay of a site that dials in. It saves on its own clock, may leave, and enters again after a restart."""

import time

from mpifgm.errors import Refusal
from mpifgm.messages import COORDINATOR
from mpifgm.protocols.base import SiteMachine
from mpifgm.records import requests
from mpifgm.records.files import about, open_log
from mpifgm.records.schema import find_logs
from mpifgm.runtime import messages as m
from mpifgm.runtime.node import Work, say
from mpifgm.runtime.site.dialling.node import DiallingNode
from mpifgm.runtime.site.node import SiteNode
from mpifgm.runtime.site.opening import Session
from mpifgm.runtime.site.runner import SiteRunner
from mpifgm.runtime.site.workload import Workload


def open_session(node: SiteNode, workload: Workload) -> Work[SiteRunner]:
    if isinstance(node, DiallingNode) and node.may_return:
        return DiallingSession(node, workload).open()
    return Session(node, workload).open()


class DiallingSession(Session):
    node: DiallingNode

    def __init__(self, node: DiallingNode, workload: Workload) -> None:
        earlier = find_logs(workload.out).get(node.number, {})
        if earlier:
            with open_log(earlier[max(earlier)]) as file:
                if about(file).get("run") != node.about["run"]:
                    raise Refusal(f"{workload.out} holds a site of another run. Choose another --out.")
        super().__init__(node, workload)
        self._log_number = max(earlier, default=-1) + 1
        self._kept = self._found or self.checkpointer.intact()
        self._saved_at = time.monotonic()
        self._frozen: set[int] = set()

    @property
    def is_due(self) -> bool:
        every = self.node.config.checkpoint.every
        is_wanted = self.is_cut_off or self.node.leaving or self.node.is_to_export
        return bool(is_wanted or 0 < every < time.monotonic() - self._saved_at)

    @property
    def is_cut_off(self) -> bool:
        return self.node.forgotten or self.node.halted is not None

    def before_batch(self) -> None:
        """The coordinator keeps the model for sites that return, and was not sent the tensors that were frozen."""
        if self._frozen and (thawed := self._frozen - self.workload.replica.unshared()):
            self._frozen -= thawed
            self.node.send(COORDINATOR, m.Weights(self.workload.common(sorted(thawed))))

    def attend(self, runner: SiteRunner) -> Work[None]:
        node = self.node
        if not (self.is_due and node.phase.allows("depart")):
            return
        if node.leaving or self.is_cut_off:
            node.batches, runner.uncounted = node.batches + runner.uncounted, 0
        if not runner.uncounted:
            self._save(runner.machine)
        if node.halted:
            raise node.halted
        if node.leaving:
            runner.closing.depart(node.leaving)
            say(f"stopped by {node.leaving} at batch {node.batches:,}; run the same command again to return")
        elif node.forgotten:
            say("the coordinator has restarted, or gave up waiting; entering the run again")
            node.phase.move("reopen")
            self._position, self._has_restored = (node.attempt, runner.machine.round), True
            machine, _, go = yield from self._enter()
            runner.begin_again(machine, go.quota)

    def before_farewell(self, machine: SiteMachine) -> None:
        if self.node.config.checkpoint.every:
            self._save(machine)

    def _restore(self, start: m.Start, machine: SiteMachine) -> None:
        """The site goes on from its own newest checkpoint, and is then sent what it lacks."""
        node, workload = self.node, self.workload
        node.forgotten = False
        if not node.log:
            node.batches = start.batches
            if self._found:
                state = self.checkpointer.restore(self._found[0], None)
                self._position, self._has_restored = (state["attempt"], state["machine"]["round"]), True
                if workload.own_loop:  # Its scheduler is at that step.
                    node.batches = state["batches"]
                say(f"returning from its own checkpoint, at batch {node.batches:,}")
            elif workload.own_loop and start.batches:
                say("the shared model replaces the script's weights")
            self._open_logs(self._log_number)
        workload.replica.forget_drift()
        self._frozen = {index for index in workload.replica.unshared() if workload.replica.layout[index].is_trained}

    def _save(self, machine: SiteMachine) -> None:
        self._kept = (max(self._kept, default=0) + 1, *self._kept[:1])
        self.checkpointer.save(self._kept[0], machine)
        self.checkpointer.keep_only(self._kept)
        if self.node.is_to_export:  # `mpifgm export` reads the checkpoint.
            requests.answer(self.workload.out, requests.EXPORT)
            self.node.is_to_export = False
        self._saved_at = time.monotonic()
