"""What rank 0 says about the synchronisation: how it begins, and when it is starved or has held a site back."""

from mpifgm.protocols.base import Note
from mpifgm.runtime.coordinator.parts import Parts
from mpifgm.runtime.node import say
from mpifgm.sync.config import Sync, SyncConfig
from mpifgm.sync.heterogeneity import differ_from_the_start
from mpifgm.sync.steering import Steering

GOOD_MODEL_FILE = "last-good-model.safetensors"
_REMEDIES = {
    "saving": "lower sync.saving, or remove it",
    "link": "use a faster link or fewer sites, or put more examples into each batch",
    "budget": "raise sync.budget",
    "setting": "raise sync.density, or remove it",
}


def opening_line(sync: Sync, config: SyncConfig) -> str:
    if not sync.sparse:
        rank = f" at rank {sync.low_rank}" if sync.low_rank else ""
        how = f"sending whole updates{rank}, in {sync.bits} bits a value"
    elif sync.saving:
        how = f"sending sparse updates, {sync.saving:,.0f} times fewer bytes than DDP"
    elif sync.density:
        how = f"sending sparse updates of up to {sync.density:.2%} of the values"
    elif config.link:
        how = f"sending sparse updates, as large as a link of {config.link} allows"
    else:
        how = "sending sparse updates, as large as the link and the processor allow"
    return f"{how}, within {config.budget}" if config.budget is not None else how


class Alerts:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._hub = parts, parts.hub
        self._has_warned = self._has_said_unlike = False
        self._held_back: set[int] = set()

    def take(self, note: Note) -> None:
        if not (steering := self._parts.merger.steering):
            return
        if note.kind == "starved" and not self._has_warned:
            limit, self._has_warned = steering.plan.limited_by, True
            unless = "" if self._parts.planned_batches() else ", unless the run lasts for thousands of batches"
            say(
                f"warning: training is starved by the {limit}. It needs at least {note.value:.0f} times the bytes that "
                f"it is sent, so the model will probably end well behind DDP's{unless}. To mend that, "
                f"{_REMEDIES[limit]}"
            )
        elif note.kind == "unlike" and not self._has_said_unlike:
            self._say_unlike(steering)
        elif note.kind == "held back" and note.site not in self._held_back and not note.value:
            kept = "" if self._held_back else self._keep_the_model()
            self._held_back.add(note.site)
            say(
                f"warning: the updates of {self._hub.name_of(note.site)} are far larger than any data explains, so "
                f"they are left out for as long as that lasts. Check its learning rate and its units{kept}"
            )

    def _say_unlike(self, steering: Steering) -> None:
        self._has_said_unlike = True
        finding = "the sites' data differs"
        if not differ_from_the_start(steering.state.batches, steering.state.agreement):
            finding = (
                "each site has begun to pull its own way, as it does on new data or once it knows its rows by heart"
            )
        if steering.limits.sync.densest:
            say(f"warning: {finding}, so the model may end well behind DDP's. Remove sync.budget and sync.density")
            return
        waits = " and wait for each step (sync.max_lag overrides that)" if steering.limits.sync.may_wait else ""
        say(f"{finding}. While that lasts, the sites exchange more often{waits}")

    def _keep_the_model(self) -> str:
        merger = self._parts.merger
        if not merger.anchor:
            return ""
        self._parts.write_model(merger.anchor, path := self._parts.out / GOOD_MODEL_FILE)
        return f". The model as it is now has been kept as {path}, for model.init"
