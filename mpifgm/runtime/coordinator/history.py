"""What a run's folder holds already, and so whether to start, resume, report or refuse."""

from dataclasses import dataclass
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
from mpifgm.runtime.node import Ended, say


class HasFinished(Ended):
    pass


@dataclass
class Resume:
    number: int
    state: dict[str, Any]
    whole: bool
    source: int = 1  # Where rank 0 has no model, this site's counts.


class History:
    """Reads, and never writes: a refusal leaves the folder as it was."""

    def __init__(self, out: Path, config: RunConfig, restoring: Restoring) -> None:
        self.out, self._restoring = out, restoring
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
            raise HasFinished(FINISHED, f"{self.out} has finished already; a larger stop.batches extends it")
        if not Checkpoints(self.out, 0).numbers():
            raise Refusal(f"{self.out} has finished and has no checkpoint to extend. Choose another --out.")

    def resume_alone(self) -> Resume | None:
        """Where sites dial in, rank 0's newest checkpoint is all that counts."""
        own = Checkpoints(self.out, 0)
        for number in own.intact():
            state = own.load(number)
            say(f"resuming from batch {state['batches']:,}")
            return Resume(number, state, whole=False)
        if self.progress:
            say(f"warning: {self.out} has no usable checkpoint; starting again from the first batch")
        return None

    def resume(self, at_sites: dict[int, tuple[int, ...]]) -> Resume | None:
        """The newest checkpoint that every rank has intact; or else the newest shared model."""
        if self._restoring is not Restoring.CHECKPOINT:
            return None
        own = Checkpoints(self.out, 0)
        intact = own.intact()
        fallback = None
        for number in own.numbers():
            damaged = [0] if number not in intact else []
            if not damaged:
                state = own.load(number)
                holders = [site for site, numbers in at_sites.items() if number in numbers]
                if holders or (state["merger"]["anchor"] and self.config.definition.keeps_anchor):
                    fallback = fallback or Resume(number, state, False, min(holders, default=1))
                if fallback and not state["sites"] == len(state["members"]) == len(at_sites):
                    break
                damaged = sorted(at_sites.keys() - holders)
                if not damaged:
                    say(f"resuming from batch {state['batches']:,}")
                    return Resume(number, state, whole=True)
            say(f"warning: checkpoint {number} is damaged or missing at rank {damaged[0]}; trying the one before")
        if fallback:
            saved = fallback.state
            say(
                f"continuing on {len(at_sites)} sites from the shared model at batch {saved['batches']:,}, saved with "
                f"{len(saved['members'])}. Not kept: what each site learnt since its last round, its place in its "
                "data, and the protocol's round in progress. A site that is new also starts a new optimiser."
            )
        elif self.progress:
            say(f"warning: {self.out} has no usable checkpoint; starting again from the first batch")
        return fallback
