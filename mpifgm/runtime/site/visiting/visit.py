"""Entering a run that may be under way, saving on the site's own clock, and leaving."""

import time

from mpifgm.compression.config import Sync
from mpifgm.errors import Refusal
from mpifgm.messages import COORDINATOR
from mpifgm.protocols.base import Site
from mpifgm.records.claim import is_shared
from mpifgm.records.files import about, open_log
from mpifgm.records.schema import find_logs
from mpifgm.runtime import messages as m
from mpifgm.runtime.node import Steps, say
from mpifgm.runtime.site.checkpointing import Checkpointer
from mpifgm.runtime.site.node import SiteNode
from mpifgm.runtime.site.opening import build_machine, open_logs, open_site, ready, turns_for
from mpifgm.runtime.site.trainee import Trainee
from mpifgm.runtime.site.turns import Turns
from mpifgm.runtime.site.visiting.node import Visitor


def open_any(node: SiteNode, trainee: Trainee) -> Steps[Turns]:
    if not isinstance(node, Visitor):
        return (yield from open_site(node, trainee))
    visit = Visit(node, trainee)
    node.introduce(ready(node, trainee, (), config=node.config.toml(as_given=True) if trainee.own_loop else None))
    machine, shares_folder, quota = yield from visit.catch_up(None)
    turns = turns_for(trainee)(node, trainee, machine, visit.checkpointer, shares_folder)
    turns.visit, turns.quota = visit, quota
    turns.begin(anew=True, was_done=False)
    return turns


class Visit:
    def __init__(self, node: Visitor, trainee: Trainee) -> None:
        self._node, self._trainee, self.checkpointer = node, trainee, Checkpointer(node, trainee)
        earlier = find_logs(trainee.out).get(node.number, {})
        if earlier:
            with open_log(earlier[max(earlier)]) as file:
                if about(file).get("run") != node.about["run"]:
                    raise Refusal(f"{trainee.out} holds a site of another run. Choose another --out.")
        self._log_number = max(earlier, default=-1) + 1
        self._kept = self.checkpointer.intact()
        self._saved_at = time.monotonic()

    @property
    def is_due(self) -> bool:
        every = self._node.config.checkpoint.every
        return bool(self._node.forgotten or self._node.leaving or 0 < every < time.monotonic() - self._saved_at)

    @property
    def is_cut_off(self) -> bool:
        return self._node.forgotten

    def attend(self, turns: Turns) -> Steps[None]:
        """Between two batches."""
        node = self._node
        if not (self.is_due and node.phase.allows("depart")):
            return
        if node.leaving:
            node.batches, turns.uncounted = node.batches + turns.uncounted, 0
            self.save(turns.machine)
            turns.ending.depart(node.leaving)
            say(f"stopped by {node.leaving} at batch {node.batches:,}; run the same command again to return")
        elif node.forgotten:
            say("the coordinator has restarted, or gave up waiting; entering the run again")
            node.phase.move("reopen")
            machine, turns.ending.shares_folder, turns.quota = yield from self.catch_up(turns.machine)
            turns.begin_again(machine)
        elif not turns.uncounted:
            self.save(turns.machine)

    def save(self, machine: Site) -> None:
        self._kept = (max(self._kept, default=0) + 1, *self._kept[:1])
        self.checkpointer.save(self._kept[0], machine)
        self.checkpointer.keep_only(self._kept)
        self._saved_at = time.monotonic()

    def catch_up(self, earlier: Site | None) -> Steps[tuple[Site, bool, int | None]]:
        """Returns the protocol's machine, whether rank 0's folder is this one, and the quota."""
        node, replica = self._node, self._trainee.replica
        standing = (node.attempt, earlier.round) if earlier else None
        start: m.Start = yield from node.expect(m.Start)
        order: object = start
        while not isinstance(order, m.Go):
            match order:
                case m.Start():
                    start, node.forgotten = order, False
                    machine = build_machine(node, self._trainee, start, Sync(*start.sync))
                    standing = standing or self._restore(start)
                    replica.forget_drift()
                    shares_folder = is_shared(self._trainee.out, start.attempt, start.token)
                case m.Weights(state):
                    replica.adopt(state)
                case m.Missed(steps):
                    for step in steps:
                        replica.apply(step)
                case _:
                    node.send(COORDINATOR, m.Weights(dict(enumerate(replica.anchor_arrays()))))
            assert standing
            if not isinstance(order, m.Donate):
                node.send(COORDINATOR, m.Digest(replica.digest(), shares_folder, (*standing, node.batches)))
            order = yield from node.expect(m.Start, m.Weights, m.Missed, m.Donate, m.Go)
        node.attempt, machine.round = start.attempt, order.round
        return machine, shares_folder, order.quota

    def _restore(self, start: m.Start) -> tuple[int, int]:
        """Returns the attempt and the round that the anchor is from."""
        node, trainee, standing = self._node, self._trainee, (-1, 0)
        node.batches = start.batches
        if self._kept and trainee.restoring is m.Restoring.CHECKPOINT:
            state = self.checkpointer.restore(self._kept[0], None)
            standing = state["attempt"], state["machine"]["round"]
            node.batches = state["batches"] if trainee.own_loop else node.batches  # its scheduler is at that step
            say(f"returning from its own checkpoint, at batch {node.batches:,}")
        elif trainee.own_loop and start.batches:
            say("the shared model replaces the script's weights")
        open_logs(node, trainee, self._log_number)
        return standing
