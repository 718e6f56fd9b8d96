"""A site's part of a checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mpifgm.errors import Refusal
from mpifgm.protocols.base import SiteMachine
from mpifgm.records.checkpoints import Checkpoints
from mpifgm.runtime.site.node import SiteNode
from mpifgm.runtime.site.rank_state import RankState
from mpifgm.runtime.site.workload import Workload


class Checkpointer:
    def __init__(self, node: SiteNode, workload: Workload) -> None:
        self._node, self._workload = node, workload
        self._files = Checkpoints(workload.out, node.rank)
        self._rank_state = RankState(self._files, workload.objects, workload.replica, workload.replica.tensors)

    def intact(self) -> tuple[int, ...]:
        """At all of the site's ranks, newest first."""
        node, numbers = self._node, self._files.intact()
        if numbers and (ranks := self._files.load(numbers[0])["ranks"]) != node.ranks:
            raise Refusal(
                f"Site {node.rank} was saved in {self._workload.out} with {ranks} ranks, and now has {node.ranks}. "
                "Start it as before, or choose another --out."
            )
        elsewhere = node.site_group.ask("checkpoints") if node.site_group else []
        return tuple(number for number in numbers if all(number in theirs for theirs in elsewhere))

    def save(self, number: int, machine: SiteMachine) -> dict[int, dict[str, int]]:
        """Returns how many rows each rank's log has."""
        node, workload = self._node, self._workload
        assert node.log
        state = {
            "machine": machine.state_dict(),
            "mail": node.mail.state_dict(),
            "needed": workload.growth and workload.growth.wanted,
            "names": [segment.name for segment in workload.replica.layout],
            "layout": workload.replica.layout,
            "ranks": node.ranks,
            "attempt": node.attempt,
            "batches": node.batches,
            "done": node.done,
            "seconds": node.seconds,
        }
        node.tell_followers("save", number)
        self._rank_state.save(number, state)
        elsewhere = node.site_group.answers() if node.site_group else []
        return {node.number: node.log.flush()} | {rank: rows for own in elsewhere for rank, rows in own.items()}

    def keep_only(self, numbers: Sequence[int]) -> None:
        self._node.tell_followers("prune", numbers)
        self._files.keep_only(numbers)

    def restore(self, number: int, machine: SiteMachine | None) -> dict[str, Any]:
        """With no `machine`, only the shared model and the objects count."""
        node, workload = self._node, self._workload
        node.tell_followers("restore", number)
        state = self._rank_state.restore(number)
        node.born -= state["seconds"]
        if not machine:
            workload.replica.forget_drift()
            return state
        machine.load_state_dict(state["machine"])
        node.mail.load_state_dict(state["mail"])
        node.batches = state["batches"]
        if workload.growth:
            workload.growth.wanted = state["needed"]
        return state


def saved_names(out: Path, site: int) -> Sequence[str] | None:
    """The segments of the newest checkpoint, if there is one."""
    files = Checkpoints(out, site)
    return next((files.load(number)["names"] for number in files.intact()), None)
