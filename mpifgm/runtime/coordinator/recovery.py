"""How a run outlives its ranks. There are three ways, and the opening chooses one for the whole run."""

from collections.abc import Mapping
from typing import Any

from mpifgm.data.config import deal
from mpifgm.learning.storage import MODEL_FILE
from mpifgm.records.checkpoints import Checkpoints
from mpifgm.records.requests import EXPORTED_FILE
from mpifgm.runtime.coordinator.restoring import History
from mpifgm.runtime.coordinator.roster import Roster
from mpifgm.runtime.coordinator.saving import JobSaver, Saver, SoloSaver
from mpifgm.runtime.coordinator.setup import Resume
from mpifgm.runtime.messages import Restoring
from mpifgm.runtime.node import say

_STARTING_AGAIN = "warning: {} has no usable checkpoint; starting again from the first batch"


class Recovery:
    """Ranks that were launched together save one moment together, and all go on from it."""

    saver = Saver
    awaits_returns = False  # Rank 0 keeps the model for a site that has left, and deals its batches to the others.
    set_aside: tuple[str, ...] = (EXPORTED_FILE,)  # An earlier start's files of these names may be its only model.

    def __init__(self, roster: Roster) -> None:
        self._roster, self._hub = roster, roster.hub

    def restoring(self, asked: Restoring) -> Restoring:
        return asked

    def resume_at_once(self, history: History) -> Resume | None:
        """It is chosen before the sites are waited for."""
        return None

    def resume_with(self, history: History, at_sites: dict[int, tuple[int, ...]]) -> Resume | None:
        """The newest checkpoint that every rank has intact; or else the newest shared model."""
        if history.restoring is not Restoring.CHECKPOINT:
            return None
        own = Checkpoints(history.out, 0)
        fallback = None
        for number in own.numbers():
            damaged = [0] if number not in own.intact else []
            if not damaged:
                state = own.load(number)
                holders = [site for site, numbers in at_sites.items() if number in numbers]
                if holders or (state["merger"]["anchor"] and history.config.definition.keeps_anchor):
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
        elif history.progress:
            say(_STARTING_AGAIN.format(history.out))
        return fallback

    def site_batches(self, shares: list[float], stored: Mapping[str, Any]) -> dict[int, int]:
        if self._hub.registry.is_whole:  # Only then are they the same sites as before.
            return stored["site_batches"]
        return dict(enumerate(deal(stored.get("batches", 0), shares), 1))


class SoloRecovery(Recovery):
    """A site that dials in cannot be taken back to a checkpoint. So each rank saves alone, and rank 0's counts."""

    saver, awaits_returns = SoloSaver, True

    def restoring(self, asked: Restoring) -> Restoring:
        return Restoring.CHECKPOINT

    def resume_at_once(self, history: History) -> Resume | None:
        if (own := Checkpoints(history.out, 0)).intact:
            say(f"resuming from batch {own.newest['batches']:,}")
            self._roster.expect(own.newest["members"])
            return Resume(own.intact[0], own.newest, whole=False)
        if history.progress:
            say(_STARTING_AGAIN.format(history.out))
        return None

    def resume_with(self, history: History, at_sites: dict[int, tuple[int, ...]]) -> Resume | None:
        return None

    def site_batches(self, shares: list[float], stored: Mapping[str, Any]) -> dict[int, int]:
        return stored.get("site_batches", {})


class JobRecovery(Recovery):
    """A launched script saves and resumes by itself."""

    saver, set_aside = JobSaver, (EXPORTED_FILE, MODEL_FILE)

    def site_batches(self, shares: list[float], stored: Mapping[str, Any]) -> dict[int, int]:
        """Its sites compare their counts, so they must start level."""
        return dict.fromkeys(self._hub.job, stored.get("batches", 0) // len(self._hub.job))


def recovery_of(roster: Roster) -> Recovery:
    """Call this once the first site has shown whether it runs a launched script."""
    return (JobRecovery if roster.hub.job else SoloRecovery if roster.is_served else Recovery)(roster)
