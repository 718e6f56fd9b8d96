"""The small file that `mpifgm status` reads. It is there only while the run is."""

import contextlib
import json
import time
from pathlib import Path

from mpifgm.records.schema import STATUS_FILE
from mpifgm.runtime.coordinator.hub import Hub

_SECONDS = 1.0


class StatusFile:
    """With no `folder`, it waits for rank 0 to claim one."""

    def __init__(self, hub: Hub, folder: Path | None) -> None:
        self._hub, self.folder = hub, folder
        self._written_at = 0.0

    def update(self, scores: dict[int, dict[str, float]]) -> None:
        hub, members = self._hub, self._hub.members
        self.folder = hub.claim.folder if hub.claim else self.folder
        if not self.folder or time.monotonic() - self._written_at < _SECONDS:
            return
        self._written_at = time.monotonic()
        sites = [
            {
                "site": site,
                "name": members.names.get(site),
                "state": status.name.lower() if (status := members.status(site)) else "not yet come",
                "batches": members.site_batches.get(site, 0),
                "silent_seconds": round(hub.silence(site), 1) if status else None,
                **scores.get(site, {}),
            }
            for site in sorted(members.names.keys() | members.site_batches.keys())
        ]
        with contextlib.suppress(OSError):  # the log notices a full disk
            draft = self.folder / f".{STATUS_FILE}"
            draft.write_text(json.dumps({"written": time.time(), "doing": hub.doing(), "sites": sites}))
            draft.replace(self.folder / STATUS_FILE)

    def remove(self) -> None:
        if self.folder:
            with contextlib.suppress(OSError):
                (self.folder / STATUS_FILE).unlink()
            self.folder = None
