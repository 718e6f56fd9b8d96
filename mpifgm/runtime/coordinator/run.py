"""Rank 0's part in a run, from its start until it is to end."""

import contextlib
from pathlib import Path

from mpifgm.config import RunConfig
from mpifgm.messages import Send
from mpifgm.runtime import messages as m
from mpifgm.runtime import signals
from mpifgm.runtime.coordinator import handout
from mpifgm.runtime.coordinator.admission import Admission
from mpifgm.runtime.coordinator.by_site import EarlyFinishers
from mpifgm.runtime.coordinator.checkpointing import Checkpointer, PausingCheckpointer, SoloCheckpointer
from mpifgm.runtime.coordinator.delivery import Delivery
from mpifgm.runtime.coordinator.ending import Ending
from mpifgm.runtime.coordinator.evaluation import Evaluator
from mpifgm.runtime.coordinator.history import HasFinished
from mpifgm.runtime.coordinator.hub import SiteLost
from mpifgm.runtime.coordinator.opening import open_run
from mpifgm.runtime.coordinator.pace import Pace
from mpifgm.runtime.coordinator.parts import Parts
from mpifgm.runtime.coordinator.recording import Recorder
from mpifgm.runtime.coordinator.roster import Roster
from mpifgm.runtime.coordinator.stalls import sites_named
from mpifgm.runtime.node import Work, say


def coordinate(roster: Roster, config: RunConfig | None, out: Path | None) -> Work[int]:
    hub, admission = roster.hub, Admission(roster, for_scripts=config is None)
    try:
        parts = yield from open_run(roster, admission, config, out)
    except HasFinished:
        if out and roster.sites_return and handout.owed(out):
            return (yield from handout.hand_out(hub, admission, out))
        raise
    recorder = Recorder(hub, parts.machine, parts.out)
    evaluator = Evaluator(hub, parts, recorder)
    delivery = Delivery(hub, parts, recorder, evaluator.take)
    pace, early_finishers = Pace(hub, parts.quotas, parts.sync.max_lag), EarlyFinishers(hub)
    # A site that comes back cannot be taken back to a checkpoint, so there each rank saves alone.
    kind = SoloCheckpointer if roster.sites_return else PausingCheckpointer
    checkpointer = kind(hub, parts, delivery, recorder, evaluator)
    ending = Ending(hub, parts, delivery, checkpointer, recorder, evaluator)
    try:
        yield from _begin(parts, delivery, checkpointer, recorder)
        if roster.sites_return:
            admission.join_in = delivery.join_in
            delivery.note_joined(sorted(hub.live))
        reason = None
        while not parts.quotas.is_over():
            yield from delivery.advance()
            yield from evaluator.look()
            recorder.update()
            pace.look()
            if warning := early_finishers.look():
                say(f"warning: {warning}")
            asked = m.Request(signals.received, True) if signals.received else hub.request
            if parts.quotas.has_waited_in_vain():
                asked = m.Request(f"the absence of {sites_named(parts.quotas.awaited())}", True)
            reason = reason or recorder.target_met() or (asked.reason if asked and not asked.interrupt else None)
            if reason and hub.phase.allows("stop"):
                hub.phase.move("stop")
                hub.mail.post([Send(site, m.Stop()) for site in sorted(hub.live)])
            elif asked and asked.interrupt:
                if (yield from checkpointer.prepare_to_interrupt()):
                    return (yield from ending.interrupt(asked.reason))
            elif not reason:
                yield from checkpointer.save_if_due()
        return (yield from ending.finish(reason))
    except BaseException as error:
        with contextlib.suppress(OSError):
            recorder.close()
            if isinstance(error, SiteLost):
                checkpointer.rescue()
        raise


def _begin(parts: Parts, delivery: Delivery, checkpointer: Checkpointer, recorder: Recorder) -> Work[None]:
    hub = parts.hub
    if not (parts.resume and parts.resume.whole):
        hub.mail.post(parts.machine.start())
    if parts.carried:
        recorder.carry_on(parts.carried)
    recorder.row()
    if hub.log:  # A start that is killed at once must still count.
        hub.log.flush()
    if delivery.scheduler:
        yield from delivery.scheduler.begin()
    if parts.resume:
        yield from checkpointer.hear_from_everyone()
        if hub.members.all_done:
            yield from delivery.flush()
