"""A site that dials in. It saves on its own clock, may leave, and enters again after a restart."""

import dataclasses
import time
from pathlib import Path
from typing import Any

from mpifgm.data.config import FILES
from mpifgm.errors import INTERRUPTED, Refusal, RunError
from mpifgm.messages import COORDINATOR, M, Message
from mpifgm.privacy.ledger import marker_of
from mpifgm.protocols.base import SiteMachine
from mpifgm.records import live
from mpifgm.records.files import find_logs, last_about
from mpifgm.records.live import say
from mpifgm.runtime import messages as m
from mpifgm.runtime import signals
from mpifgm.runtime.node import Ended, Work
from mpifgm.runtime.site.group.collectives import SiteGroup
from mpifgm.runtime.site.node import SiteNode
from mpifgm.runtime.site.opening import Session
from mpifgm.runtime.site.runner import SiteRunner
from mpifgm.runtime.site.workload import Workload
from mpifgm.transport.base import Transport
from mpifgm.transport.wire import Anew


class DiallingNode(SiteNode):
    """If the coordinator forgets it, it introduces itself again, and passes over the answers that it has had."""

    def __init__(self, transport: Transport, run: str, site_group: SiteGroup | None = None) -> None:
        super().__init__(transport, site_group=site_group)
        self.about["run"], self.gate.hides_paths, self.tells_the_user = run, True, True
        self.forgotten = False  # and yet to enter again
        self.halted: BaseException | None = None  # It is raised between two batches, once the site has been saved.
        self.leaving: str | None = None
        self.may_return = True  # A site of `mpifgm launch` cannot, as its script is one job with the others.
        self.is_to_export = False
        self._shown_at = 0.0
        self._introduction: list[Message] = []
        self._answers: dict[type, Message] = {}

    @property
    def has_own_folder(self) -> bool:
        return not self.shares_folder

    def guards_its_files(self) -> bool:
        return self.config.data.name in FILES

    def batches_on_record(self) -> int:
        return self.batches

    def own_file(self, out: Path, name: str) -> Path:
        return out / f"{name}.json"

    def config_and_folder(self, out: Path) -> tuple[str | None, str | None]:
        return self.config.toml(), None

    def privacy_marker(self) -> Path | None:
        return None if self.simulated else marker_of(self.about["run"], self.rank)

    def keep_record_in(self, out: Path) -> None:
        self.gate.keep_record_in(self.own_file(out, "disclosed"))

    def gpu_to_tell(self) -> str:
        return ""

    def keep_alive(self) -> None:
        super().keep_alive()
        with self.wire.lock:
            folder = self.folder if self.has_own_folder and not self.quiet else None
            if folder and time.monotonic() - self._shown_at > live.STATUS_SECONDS:
                self._shown_at = time.monotonic()
                live.write_status(folder, self._status())
                self.is_to_export = live.is_asked(folder, live.EXPORT)
                signals.look_for_a_stop(folder)

    def close(self, status: str, reason: str) -> None:
        try:
            super().close(status, reason)
        finally:
            if self.folder and self.has_own_folder:
                live.remove_status(self.folder)

    def _status(self) -> dict[str, Any]:
        site = {"site": self.rank, "name": None, "state": self.phase.now.name.lower(), "batches": self.batches}
        doing = f"the coordinator was last heard {self.silence(COORDINATOR):.0f} s ago"
        sites = [site | self.shown | {"silent_seconds": 0}]
        return self.shown | {"doing": doing, "sites": sites, "saves": self.may_return}

    def introduce(self, message: m.Arrival | m.Offer | m.Ready) -> None:
        self._introduction.append(message)
        super().introduce(message)

    def arrive(self) -> Work[m.Placement]:
        """Where a site reads and writes is not for its coordinator to say."""
        return dataclasses.replace((yield from super().arrive()), default_out="runs/site")

    def expect(self, *kinds: type[M]) -> Work[M]:
        self.take_in()
        while not self.orders:
            if signals.received:
                raise Ended(INTERRUPTED, f"stopped by {signals.received} while waiting for the coordinator")
            yield False
            self.take_in()
        order = yield from super().expect(*kinds)
        if isinstance(order, m.Placement | m.Agreement):
            self._answers[type(order)] = order
        return order

    def take_in(self) -> None:
        try:
            if not self.halted:
                super().take_in()
        except (Ended, Refusal, RunError) as error:
            if not (self.may_return and self.phase.allows("depart")):
                raise
            self.halted = error

    def request_end(self, reason: str, interrupt: bool = False) -> None:
        if interrupt and self.may_return:
            self.leaving = reason
        else:
            super().request_end(reason, interrupt)

    def react(self, sender: int, message: Message) -> None:
        if isinstance(message, Anew) and not self.may_return:
            raise RunError("the coordinator has started again. Start the script again at every site.")
        if isinstance(message, Anew):
            self.forgotten, self._request = True, None
            self.orders.clear()
            self.mail.clear()
            for said in self._introduction:
                self.send(COORDINATOR, said)
        elif type(message) not in self._answers:
            super().react(sender, message)
        elif isinstance(message, m.Agreement) and message != self._answers[m.Agreement]:
            raise RunError("the coordinator has started afresh, and reads the data otherwise. Start this site again.")


def open_session(node: SiteNode, workload: Workload) -> Work[SiteRunner]:
    if isinstance(node, DiallingNode) and node.may_return:
        return DiallingSession(node, workload).open()
    return Session(node, workload).open()


class DiallingSession(Session):
    node: DiallingNode

    def __init__(self, node: DiallingNode, workload: Workload) -> None:
        if (earlier := last_about(workload.out, node.number)) and earlier.get("run") != node.about["run"]:
            raise Refusal(f"{workload.out} holds a site of another run. Choose another --out.")
        super().__init__(node, workload)
        node.shows_progress = True
        self._log_number = max(find_logs(workload.out).get(node.number, ()), default=-1) + 1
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
            live.answer(self.workload.out, live.EXPORT)
            self.node.is_to_export = False
        self._saved_at = time.monotonic()
