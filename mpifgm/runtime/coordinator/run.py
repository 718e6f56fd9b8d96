"""Rank 0's main loop, from the first batch until the run is to end."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from mpifgm.config import RunConfig
from mpifgm.runtime import messages as m
from mpifgm.runtime import signals
from mpifgm.runtime.coordinator.checkpointing import Checkpointer
from mpifgm.runtime.coordinator.delivery import Delivery
from mpifgm.runtime.coordinator.ending import Ending
from mpifgm.runtime.coordinator.evaluation import Evaluator
from mpifgm.runtime.coordinator.hub import Hub, SiteLost
from mpifgm.runtime.coordinator.opening import Opened, open_run
from mpifgm.runtime.coordinator.recording import Recorder
from mpifgm.runtime.node import Steps


def coordinate(hub: Hub, config: RunConfig | None, out: Path | None) -> Steps[int]:
    return (yield from oversee(hub, (yield from open_run(hub, config, out))))


def oversee(hub: Hub, opened: Opened, on_begun: Callable[[Delivery, Recorder], None] | None = None) -> Steps[int]:
    recorder = Recorder(hub, opened.machine, opened.out)
    evaluator, delivery = Evaluator(hub, opened, recorder), Delivery(hub, opened, recorder)
    checkpointer = Checkpointer(hub, opened, delivery, recorder, evaluator)
    ending = Ending(hub, opened, delivery, checkpointer, recorder, evaluator)
    try:
        yield from _begin(hub, opened, delivery, checkpointer, recorder)
        if on_begun:
            on_begun(delivery, recorder)
        reason = None
        while not hub.members.all_done:
            yield from delivery.advance()
            yield from evaluator.look()
            recorder.update()
            if reason and not (hub.is_open and signals.received):
                continue
            asked = m.Request(signals.received, True) if signals.received else hub.request
            reason = recorder.target_met() or (asked.reason if asked and not asked.interrupt else None)
            if reason and hub.phase.allows("stop"):
                hub.phase.move("stop")
                hub.mail.post(opened.machine.broadcast(m.Stop()))
            elif not asked:
                yield from checkpointer.save_if_due()
            elif hub.is_open or (yield from checkpointer.pause(urgent=True)):
                return (yield from ending.interrupt(asked.reason))
        return (yield from ending.finish(reason))
    except BaseException as error:
        with contextlib.suppress(OSError):
            recorder.close()
            if isinstance(error, SiteLost):
                checkpointer.rescue()
        raise


def _begin(hub: Hub, opened: Opened, delivery: Delivery, checkpointer: Checkpointer, recorder: Recorder) -> Steps[None]:
    if not (opened.resume and opened.resume.whole):
        hub.mail.post(opened.machine.start())
    if opened.carried:
        recorder.carry_on(opened.carried)
    recorder.row()
    if hub.log:  # so that a start which is killed at once still counts
        hub.log.flush()
    if delivery.conductor:
        yield from delivery.conductor.begin()
    if opened.resume and not hub.is_open:  # a site that was done may have more to do now, and must be heard first
        if (yield from checkpointer.pause(urgent=False)):
            checkpointer.release()
        if hub.members.all_done:
            yield from delivery.flush()
