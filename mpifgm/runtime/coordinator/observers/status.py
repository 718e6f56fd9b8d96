"""What rank 0 tells `mpifgm status`."""

import time
from pathlib import Path
from typing import Any

from mpifgm.records import status
from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.coordinator.observers.recording import Recorder
from mpifgm.runtime.coordinator.parts import Parts


class StatusFile:
    """With no `folder`, it waits for rank 0 to claim one."""

    def __init__(self, hub: Hub, folder: Path | None) -> None:
        self._hub, self.folder = hub, folder
        self._written_at = 0.0
        self._start: tuple[int, float] | None = None  # These are the batches and the seconds at this start.

    def update(self, run: tuple[Parts, Recorder] | None) -> None:
        hub, members = self._hub, self._hub.members
        self.folder = hub.claim.folder if hub.claim else self.folder
        if not self.folder or time.monotonic() - self._written_at < status.SECONDS:
            return
        self._written_at = time.monotonic()
        sites = [
            {
                "site": site,
                "name": members.names.get(site),
                "state": state.name.lower() if (state := members.status(site)) else "not yet come",
                "batches": members.site_batches.get(site, 0),
                "silent_seconds": round(hub.silence(site), 1) if state else None,
                **(run[1].scores.get(site, {}) if run else {}),
            }
            for site in sorted(members.names.keys() | members.site_batches.keys())
        ]
        status.write(self.folder, {"doing": hub.doing(), "sites": sites} | (self._progress(*run) if run else {}))

    def remove(self) -> None:
        if self.folder:
            status.remove(self.folder)
            self.folder = None

    def _progress(self, parts: Parts, recorder: Recorder) -> dict[str, Any]:
        batches, seconds = self._hub.members.batches, recorder.train_seconds
        first, began = self._start = self._start or (batches, seconds)
        left = [status.seconds_left(batches, parts.quotas.total(), first, seconds - began)]
        left.append(max(0.0, limit - seconds) if (limit := self._hub.config.stop.seconds) else None)
        return {
            "seconds_left": min((each for each in left if each is not None), default=None),
            "is_starved": bool(parts.shortfall()),
        }
