"""What a run's folder holds already: whether to start, resume, report or refuse, and what is restored."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mpifgm import serial
from mpifgm.compression.segments import Segment, first_difference
from mpifgm.config import RunConfig, forbidden_change
from mpifgm.errors import FINISHED, Refusal
from mpifgm.learning.storage import MODEL_FILE
from mpifgm.records.checkpoints import Checkpoints, Registry
from mpifgm.records.claim import next_attempt
from mpifgm.records.files import BYTE_COLUMNS, CONFIG_FILE, about, find_logs, last_row, open_log
from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.messages import Restoring
from mpifgm.runtime.node import Ended
from mpifgm.runtime.shared_model import SharedModel, SharedState


class HasFinished(Ended):
    def __init__(self, out: Path) -> None:
        super().__init__(FINISHED, f"{out} has finished already; a larger stop.batches extends it")
        self.out = out


class History:
    """Reads, and never writes: a refusal leaves the folder as it was."""

    def __init__(self, out: Path, config: RunConfig, restoring: Restoring) -> None:
        self.out, self.restoring = out, restoring
        if out.exists() and not out.is_dir():
            raise Refusal(f"{out} is a file. Name a folder for --out.")
        logs = find_logs(out).get(0, {})
        self.last_logged = max(logs, default=-1)
        self.attempt = next_attempt(out, self.last_logged)
        self.progress: dict[str, Any] = {}
        self.schema: str | None = None
        self.codec: str | None = None
        earlier, outcome = None, {}
        for attempt in sorted(logs):
            with open_log(logs[attempt]) as file:
                earlier, outcome = about(file)["config"], last_row(file, "outcome")
                self.schema, self.codec = about(file).get("schema"), about(file).get("sync", {}).get("codec")
                self.progress = last_row(file, "progress") or self.progress
        self.config, self.finished = config.settled(earlier), outcome.get("status") == "finished"
        if earlier is None:
            for name in (CONFIG_FILE, MODEL_FILE):
                if not self.attempt and (out / name).exists():
                    raise Refusal(f"{out / name} is not from a run, and would be overwritten. Choose another --out.")
        elif change := forbidden_change(earlier, self.config.table()):
            raise Refusal(f"{out} holds a run with {change}. Use the same config to resume it, or another --out.")
        elif self.finished and restoring is not Restoring.SCRIPT:
            self._check_extension(earlier["stop"])
        self.carried = self.progress if restoring is Restoring.SCRIPT else {}

    def _check_extension(self, earlier: dict[str, Any]) -> None:
        stop = self.config.table()["stop"]
        if stop == earlier or stop.get("batches", float("inf")) <= self.progress["batches"]:
            raise HasFinished(self.out)
        if not Checkpoints(self.out, 0).numbers():
            raise Refusal(f"{self.out} has finished and has no checkpoint to extend. Choose another --out.")


def register_model(registry: Registry, merger: SharedState, model: SharedModel | None, history: History) -> None:
    def check(stored: Any) -> None:
        difference = first_difference(serial.as_type(tuple[Segment, ...], stored), merger.layout)
        if difference and not history.config.model.grows:
            raise Refusal(
                f"{history.out} was trained with {difference[0]}, not {difference[1]}. Build the model as it was then, "
                "with any parameters that it had gained, or choose another --out."
            )

    def restore(stored: dict[str, Any]) -> None:
        merger.load_state_dict(stored)
        if not registry.is_whole:
            merger.forget_round()  # Nobody knows any more how many sites it came from.
        if model and merger.anchor:
            model.show(merger.anchor)
            merger.reshape(model.tensors.layout, merger.anchor)

    registry.register("layout", lambda: merger.layout, check)
    registry.register("merger", merger.state_dict, restore)


def register_counts(hub: Hub, history: History, by_site: Callable[[Mapping[str, Any]], dict[int, int]]) -> None:
    """Batches, bytes and seconds. Work since the checkpoint is done again, but its bytes were sent all the same.

    A script that resumes by itself has no checkpoint here, so its counts come from the last start's log.
    """
    registry, members = hub.registry, hub.members
    registry.register("batches", lambda: members.batches)
    registry.register("site_batches", lambda: members.site_batches)
    registry.register("bytes", hub.byte_counts)
    registry.register("seconds", lambda: hub.seconds)
    state = registry.stored or history.carried
    for site, count in by_site(state).items():
        members.count_batches(site, count)
    if not state:
        return
    for column, size in zip(BYTE_COLUMNS, state.get("bytes", [0] * len(BYTE_COLUMNS)), strict=True):
        hub.unseen_bytes[column] += max(size, history.progress.get(column, 0))
    hub.born -= state["seconds"]
    earlier = {key: state[key] for key in ("attempt", "rows")} if registry.stored else {"attempt": history.last_logged}
    hub.about["continues"] = earlier
