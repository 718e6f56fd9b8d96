"""The end of a run: the last synchronisation, making sure that all sites hold one model, and saving it.

A later start gives the final model to the sites that were away at the end, or whose script is run again.
"""

import functools
import json
import math
import time
from pathlib import Path
from typing import Any

import numpy as np

from mpifgm.compression.segments import Rule, State, checksum, digest_of
from mpifgm.errors import FINISHED, INTERRUPTED, ProtocolError, RunError
from mpifgm.learning.storage import MODEL_FILE
from mpifgm.protocols.base import Note
from mpifgm.records import files
from mpifgm.records.files import about, find_logs, open_log, replacing, write_whole
from mpifgm.records.live import say
from mpifgm.runtime import messages as m
from mpifgm.runtime import signals
from mpifgm.runtime.coordinator.admission import Admission
from mpifgm.runtime.coordinator.hub import Hub, sites_named
from mpifgm.runtime.coordinator.recovery import HasFinished
from mpifgm.runtime.coordinator.roster import Roster
from mpifgm.runtime.coordinator.training import TrainingStage
from mpifgm.runtime.node import Work
from mpifgm.runtime.shared_model import SharedState

_COPIES_DIFFER = "the ranks' copies of the shared model differ. Please report this, with the config."
_OWED_FILE = "awaiting-the-model.json"
_TOLD = ("parameters", "trained_parameters", "schema", "sync")


def interrupt(run: TrainingStage, cause: str) -> Work[int]:
    """The sites are paused; or they have dialled in, and will wait for the next start."""
    run.evaluator.finish()
    yield from run.saver.save()
    yield from _close(run, "interrupted", cause)
    say(f"stopped by {cause} at batch {run.hub.members.batches:,}; run the same command again to resume")
    return INTERRUPTED


def finish(run: TrainingStage, reason: str | None) -> Work[int]:
    hub, machine, model = run.hub, run.setup.machine, run.setup.model
    hub.phase.move("conclude")
    hub.mail.post(machine.conclude())
    yield from run.timing.flush()
    yield from hub.wait(lambda: machine.concluded or not hub.live)
    if not machine.concluded:
        raise RunError("every site left before the last round. Run the same command again.")
    yield from run.saver.pause(urgent=True)  # their answers show that the last step has reached the sites
    run.recorder.stop_clock()
    run.evaluator.finish()
    replies = yield from _compare(run)
    if hub.config.checkpoint.every:
        yield from run.saver.save()
    state = (yield from run.evaluator.shared_state()) if model else None
    adopted = yield from _check_agreement(run, state)
    if not model:
        yield from _have_a_site_save(run)
        yield from _let_the_hooks_run(run, adopted)
    elif best := run.validator.better_than_the_last(adopted):
        state = (state or {}) | _go_back_to(run, *best)
    remarks = []
    if model and state is not None:
        model.save(state, run.setup.out / MODEL_FILE)
        remarks = yield from run.evaluator.conclude(state)
    reason = reason or _why_it_ended(run)
    run.recorder.count_by_site(run.setup.quotas.examples)
    if replies and not hub.simulated:
        steering, seconds = run.setup.merger.steering, {site: reply.seconds for site, reply in replies.items()}
        chose_to_wait = bool(steering and steering.plan.rate.waits and steering.plan.rate.sites)
        remarks.insert(0, run.recorder.time_spent(seconds, run.link.bits_a_second(), chose_to_wait) or "")
    if hub.about["served"]:
        note_owed(run.setup.out, absent := hub.members.site_batches.keys() - hub.live - hub.members.barred)
        if absent:
            remarks.append(f"run the same command again to let {sites_named(absent)} fetch the final model")
    yield from _close(run, "finished", reason)
    for line in filter(None, remarks):
        say(line)
    return FINISHED


def _go_back_to(run: TrainingStage, batches: int, best: State) -> State:
    hub, layout = run.hub, run.setup.merger.layout
    trained = {index: best[index] for index, segment in enumerate(layout) if segment.is_exchanged}
    run.recorder.note(Note("kept"), batches)
    hub.broadcast(m.KeepBest(batches, trained if hub.config.sites_score or hub.about["served"] else {}))
    return trained


def _why_it_ended(run: TrainingStage) -> str:
    hub = run.hub
    if hub.request and not hub.request.interrupt:
        return hub.request.reason
    quota_met = hub.members.batches >= (hub.config.stop.batches or math.inf)
    return "batches" if quota_met or (hub.config.stop.batches and len(hub.live) < hub.sites) else "end of data"


def _have_a_site_save(run: TrainingStage) -> Work[None]:
    if not (saved := (yield from run.hub.ask_any(m.SaveModel(), m.ModelSaved, "save the model"))):
        raise RunError("every site left before the model was saved. Run the same command again.")
    if (file := saved.file) is not None:
        with replacing(run.setup.out / MODEL_FILE) as draft:
            draft.write_bytes(file.data)


def _let_the_hooks_run(run: TrainingStage, before: dict[int, m.Adopted]) -> Work[None]:
    """A framework's last hooks may change the model, and not alike everywhere. It was saved in case they fail."""
    if any(reply.has_hooks for reply in before.values()):
        yield from _compare(run)
        after = yield from _check_agreement(run, None)
        pairs = [(before[site], reply) for site, reply in after.items()]
        if any((old.digest, old.unregistered) != (new.digest, new.unregistered) for old, new in pairs):
            yield from _have_a_site_save(run)


def _compare(run: TrainingStage) -> Work[dict[int, m.Digests]]:
    replies = yield from run.hub.ask(m.Compare(), m.Digests, "compare its tensors")
    yield from reconcile(run.hub, run.setup.merger, {site: reply.digests for site, reply in replies.items()})
    return replies


def _check_agreement(run: TrainingStage, state: State | None) -> Work[dict[int, m.Adopted]]:
    """Before any site leaves, so that none goes on with a model that is not the others'."""
    adopted = yield from run.hub.ask(m.Adopt(), m.Adopted, "take the final model")
    own = [] if state is None else [digest_of(state, run.setup.merger.layout)]
    for site in [site for site, reply in adopted.items() if own and reply.digest not in own]:
        with run.roster.blame(site, ProtocolError):  # One that dials in cannot deny the others their model.
            raise ProtocolError(_COPIES_DIFFER)
        del adopted[site]
    yield from unify_gained(run.hub, {site: reply.unregistered for site, reply in adopted.items()})
    if len({*own, *(reply.digest for reply in adopted.values())}) > 1:
        raise RunError(_COPIES_DIFFER)
    return adopted


def _dismiss(run: TrainingStage, status: str, reason: str) -> Work[None]:
    hub = run.hub
    hub.phase.move("close")
    hub.fall_quiet()
    if status == "finished" and hub.about["served"] and hub.log:
        run.recorder.row()
        tables = functools.cache(hub.log.rows)
        for site in sorted(hub.live):
            told = about_for(site, hub.about, hub.sites)
            hub.send(site, m.Finish(status, reason, files.excerpt_for(site, tables), told))
    else:
        hub.broadcast(m.Finish(status, reason))
    yield from hub.gather(m.Farewell, "save the model and end")


def _close(run: TrainingStage, status: str, reason: str) -> Work[None]:
    if run.hub.phase.allows("close"):
        yield from _dismiss(run, status, reason)
    run.recorder.close()
    run.hub.close(status, reason)


def reconcile(hub: Hub, merger: SharedState, checksums: dict[int, dict[int, tuple[bytes, int]]]) -> Work[None]:
    """Making equal, at the end, whatever the rounds did not carry.

    That is frozen parameters which the script moved itself, buffers that are not averaged or that changed shape, and
    weights that the script loaded as its last act. Nothing is sent for those that are equal already.

    `checksums` has each site's digests and sizes, by segment.
    """
    anchor = merger.anchor if hub.config.definition.keeps_anchor else None
    wanted: dict[int, list[int]] = {site: [] for site in checksums}
    unequal = set()
    for index in sorted({index for own in checksums.values() for index in own}):
        holders = {site: own[index] for site, own in checksums.items() if index in own}
        alike = len(set(holders.values())) == 1
        if not alike or len(holders) < len(checksums):
            unequal.add(index)
        is_new = anchor and index in anchor and (checksum(anchor[index]), anchor[index].size) not in holders.values()
        if index in unequal or is_new:
            takes_one = alike or merger.layout[index].rule == Rule.STATE
            # Buffers such as a queue and its pointer belong together, so all come from the site that trained most.
            foremost = max(holders, key=lambda site: (holders[site][1], hub.members.site_batches[site], -site))
            for site in [foremost] if takes_one else holders:
                wanted[site].append(index)
    asked = [site for site in wanted if wanted[site] and site in hub.live]
    for site in asked:
        hub.send(site, m.Fetch(tuple(wanted[site])))
    states = [snapshot.state for snapshot in (yield from hub.gather(m.Snapshot, "send what differs", asked)).values()]
    merged = {index: _merged([own[index] for own in states if index in own]) for index in set().union(*states)}
    if anchor:
        anchor |= merged
    if shared := {index: merged[index] for index in sorted(unequal & merged.keys())}:
        hub.broadcast(m.Weights(shared))
    if parameters := [merger.layout[index].name for index in shared if merger.layout[index].is_trained]:
        say(
            f"the script itself set parameters, such as {parameters[0]}, and not alike at all sites; "
            "every site now has the mean over those that did"
        )


def unify_gained(hub: Hub, digests: dict[int, dict[str, bytes]]) -> Work[None]:
    """`digests` has each site's, of the tensors that its model gained after join. Buffers get one site's values."""
    names = {name for own in digests.values() for name in own}
    unequal = {name for name in names if len({own.get(name) for own in digests.values()}) > 1}
    for site in sorted(digests, key=lambda site: (-hub.members.site_batches[site], site)):
        if site in hub.live and (asked := unequal & digests[site].keys()):
            request = m.SendGained(tuple(sorted(asked)))
            for reply in (yield from hub.ask(request, m.Gained, "send what differs", site)).values():
                hub.broadcast(m.Gained({name: reply.buffers[name] for name in asked & reply.buffers.keys()}))
                unequal -= reply.buffers.keys()
    if unequal:
        raise RunError(
            f"the sites ended with different values of {min(unequal)}, which the model gained after join. Create it "
            "before join, or give that parameter to the optimiser that join has."
        )


def _merged(arrays: list[np.ndarray]) -> np.ndarray:
    """Of those that have grown the most: the largest whole numbers, or the mean of the finite values."""
    shape = max((array.shape for array in arrays), key=lambda shape: (np.prod(shape), shape))
    stack = np.stack([array for array in arrays if array.shape == shape])
    if len(stack) == 1 or stack.dtype.kind != "f":
        return np.asarray(stack.max(0))
    return np.asarray(np.ma.filled(np.ma.masked_invalid(stack).mean(0, np.float64), stack[0]), stack.dtype)


def about_for(site: int, hub_about: dict[str, Any], sites: int) -> dict[str, Any]:
    own_name = {str(site): name for number, name in hub_about.get("names", {}).items() if int(number) == site}
    return {key: hub_about[key] for key in _TOLD if key in hub_about} | {"sites": sites, "names": own_name}


def owed(out: Path) -> set[int]:
    return set(json.loads((out / _OWED_FILE).read_text())) if (out / _OWED_FILE).exists() else set()


def note_owed(out: Path, sites: set[int]) -> None:
    if sites:
        write_whole(out / _OWED_FILE, json.dumps(sorted(sites)))
    else:
        (out / _OWED_FILE).unlink(missing_ok=True)


def serve_the_final_model(roster: Roster, admission: Admission, finished: HasFinished) -> Work[int]:
    """It ends when every such site has come, or after `site_timeout`."""
    hub, out = roster.hub, finished.out
    logs, waiting = find_logs(out)[0], owed(out) if roster.is_served else set()
    if hub.config.is_for_a_script:  # What follows its block has yet to run, and needs the model.
        waiting = (waiting or set(range(1, hub.sites + 1))) | admission.readies.keys()
    if not (waiting and (out / MODEL_FILE).exists()):
        raise finished
    with open_log(logs[max(logs)]) as log:
        logged, reason = about(log), log["outcome"][-1]["reason"].decode(errors="replace")
        rows = {site: files.excerpt_for(site, lambda name: log[name][:]) for site in range(1, hub.sites + 1)}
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
