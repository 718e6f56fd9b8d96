"""The small file that `mpifgm status` reads. It is there only while the run is."""

import contextlib
import json
import time
from collections.abc import Callable
from pathlib import Path

from mpifgm.records.schema import STATUS_FILE
from mpifgm.runtime.coordinator.membership import Membership

_SECONDS = 1.0


class StatusFile:
    def __init__(self) -> None:
        self.folder: Path | None = None
        self.names: dict[int, str] = {}
        self.scores: dict[int, dict[str, float]] = {}  # These are of the shared model, on each site's held-out data.
        self._written_at = 0.0

    def update(self, members: Membership, silence: Callable[[int], float], doing: Callable[[], str]) -> None:
        if not self.folder or time.monotonic() - self._written_at < _SECONDS:
            return
        self._written_at = time.monotonic()
        sites = [
            {
                "site": site,
                "name": self.names.get(site),
                "state": status.name.lower() if (status := members.status(site)) else "not yet come",
                "batches": members.site_batches.get(site, 0),
                "silent_seconds": round(silence(site), 1) if status else None,
                **self.scores.get(site, {}),
            }
            for site in sorted(self.names.keys() | members.site_batches.keys())
        ]
        with contextlib.suppress(OSError):  # the log notices a full disk
            draft = self.folder / f".{STATUS_FILE}"
            draft.write_text(json.dumps({"written": time.time(), "doing": doing(), "sites": sites}))
            draft.replace(self.folder / STATUS_FILE)

    def remove(self) -> None:
        if self.folder:
            with contextlib.suppress(OSError):
                (self.folder / STATUS_FILE).unlink()
            self.folder = None
