"""What a run's folder holds already, and so whether to start, resume, report or refuse."""

from pathlib import Path
from typing import Any

from mpifgm.config import RunConfig, forbidden_change
from mpifgm.errors import FINISHED, Refusal
from mpifgm.learning.storage import MODEL_FILE
from mpifgm.records.checkpoints import Checkpoints
from mpifgm.records.claim import next_attempt
from mpifgm.records.files import about, last_row, open_log
from mpifgm.records.schema import CONFIG_FILE, find_logs
from mpifgm.runtime.messages import Restoring
from mpifgm.runtime.node import Ended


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
