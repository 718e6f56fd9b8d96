"""Giving the final model of a finished run to the sites that were away when it ended, or whose script is run again."""

import json
import time
from pathlib import Path
from typing import Any

import numpy as np

from mpifgm.errors import FINISHED
from mpifgm.learning.storage import MODEL_FILE
from mpifgm.records import excerpts
from mpifgm.records.files import about, find_logs, open_log, replacing
from mpifgm.runtime import messages as m
from mpifgm.runtime import signals
from mpifgm.runtime.coordinator.admission import Admission
from mpifgm.runtime.coordinator.restoring import HasFinished
from mpifgm.runtime.coordinator.roster import Roster
from mpifgm.runtime.coordinator.stalls import sites_named
from mpifgm.runtime.node import Work, say

_OWED_FILE = "awaiting-the-model.json"
_TOLD = ("parameters", "trained_parameters", "schema", "sync")


def about_for(site: int, hub_about: dict[str, Any], sites: int) -> dict[str, Any]:
    own_name = {str(site): name for number, name in hub_about.get("names", {}).items() if int(number) == site}
    return {key: hub_about[key] for key in _TOLD if key in hub_about} | {"sites": sites, "names": own_name}


def owed(out: Path) -> set[int]:
    return set(json.loads((out / _OWED_FILE).read_text())) if (out / _OWED_FILE).exists() else set()


def note_owed(out: Path, sites: set[int]) -> None:
    if not sites:
        return (out / _OWED_FILE).unlink(missing_ok=True)
    with replacing(out / _OWED_FILE) as draft:
        draft.write_text(json.dumps(sorted(sites)))
    return None


def serve(roster: Roster, admission: Admission, finished: HasFinished) -> Work[int]:
    """It ends when every such site has come, or after `site_timeout`."""
    hub, out = roster.hub, finished.out
    logs, waiting = find_logs(out)[0], owed(out) if roster.is_served else set()
    if hub.config.is_for_a_script:  # What follows its block has yet to run, and needs the model.
        waiting = (waiting or set(range(1, hub.sites + 1))) | admission.readies.keys()
    if not (waiting and (out / MODEL_FILE).exists()):
        raise finished
    with open_log(logs[max(logs)]) as log:
        logged, reason = about(log), log["outcome"][-1]["reason"].decode(errors="replace")
        rows = {site: excerpts.excerpt_for(site, lambda name: log[name][:]) for site in range(1, hub.sites + 1)}
        counts = (row for row in log["by_site"][:] if row["name"] == b"batches") if "by_site" in log else ()
        batches = {int(row["site"]): int(row["value"]) for row in counts}
    hub.about["schema"] = logged.get("schema")

    def give(site: int) -> m.FinalModel:
        finish = m.Finish("finished", reason, rows.get(site, {}), about_for(site, logged, logged["sites"]))
        return m.FinalModel(np.fromfile(out / MODEL_FILE, np.uint8), batches.get(site, 0), finish)

    admission.final_model_for, deadline = give, time.monotonic() + hub.config.site_timeout
    say(f"{out} has finished already; {sites_named(waiting)} may fetch its final model")
    yield from hub.wait(lambda: waiting <= admission.served or signals.received or time.monotonic() > deadline)
    note_owed(out, owed(out) - admission.served)
    if missing := waiting - admission.served:
        say(f"the final model has not been fetched by {sites_named(missing)}")
    return FINISHED
