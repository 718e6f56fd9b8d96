"""A site's part of a checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mpifgm.errors import Refusal
from mpifgm.protocols.base import Site
from mpifgm.records.checkpoints import Checkpoints
from mpifgm.runtime.site.belongings import Belongings
from mpifgm.runtime.site.node import SiteNode
from mpifgm.runtime.site.trainee import Trainee


class Checkpointer:
    def __init__(self, node: SiteNode, trainee: Trainee) -> None:
        self._node, self._trainee = node, trainee
        self._files = Checkpoints(trainee.out, node.rank)
        self._belongings = Belongings(self._files, trainee.objects, trainee.replica, trainee.replica.tensors)

    def intact(self) -> tuple[int, ...]:
        """At all of the site's ranks, newest first."""
        node, numbers = self._node, self._files.intact()
        if numbers and (ranks := self._files.load(numbers[0]).get("ranks", 1)) != node.ranks:
            raise Refusal(
                f"Site {node.rank} was saved in {self._trainee.out} with {ranks} ranks, and now has {node.ranks}. "
                "Start it as before, or choose another --out."
            )
        elsewhere = node.crew.ask("checkpoints") if node.crew else []
        return tuple(number for number in numbers if all(number in theirs for theirs in elsewhere))

    def save(self, number: int, machine: Site) -> dict[int, dict[str, int]]:
        """Returns how many rows each rank's log has."""
        node, trainee = self._node, self._trainee
        assert node.log
        state = {
            "machine": machine.state_dict(),
            "mail": node.mail.state_dict(),
            "needed": trainee.growth and trainee.growth.wanted,
            "names": [segment.name for segment in trainee.replica.layout],
            "ranks": node.ranks,
            "attempt": node.attempt,
            "batches": node.batches,
            "done": node.done,
            "seconds": node.seconds,
        }
        node.tell_crew("save", number)
        self._belongings.save(number, state)
        elsewhere = node.crew.answers() if node.crew else []
        return {node.number: node.log.flush()} | {rank: rows for own in elsewhere for rank, rows in own.items()}

    def keep_only(self, numbers: Sequence[int]) -> None:
        self._node.tell_crew("prune", numbers)
        self._files.keep_only(numbers)

    def restore(self, number: int, machine: Site | None) -> dict[str, Any]:
        """With no `machine`, only the shared model and the objects count."""
        node, trainee = self._node, self._trainee
        node.tell_crew("restore", number)
        state = self._belongings.restore(number)
        node.born -= state["seconds"]
        if not machine:
            trainee.replica.forget_drift()
            return state
        machine.load_state_dict(state["machine"])
        node.mail.load_state_dict(state["mail"])
        node.batches = state["batches"]
        if trainee.growth:
            trainee.growth.wanted = state["needed"]
        return state


def saved_names(out: Path, site: int) -> Sequence[str] | None:
    """The segments of the newest checkpoint, if there is one. Format 1 names none."""
    files = Checkpoints(out, site)
    return next((files.load(number).get("names", ()) for number in files.intact()), None)
