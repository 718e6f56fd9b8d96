"""Resuming at rank 0: choosing a checkpoint, and putting back all that `saving.py` has written.

The model and the counts come back before the sites are told to start, and the rest once they are in.
"""

from mpifgm import serial
from mpifgm.compression.segments import Segment, first_difference
from mpifgm.data.config import deal
from mpifgm.errors import Refusal
from mpifgm.learning.base import SharedState
from mpifgm.records.checkpoints import Checkpoints
from mpifgm.records.schema import BYTE_COLUMNS
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.evaluation import Evaluator
from mpifgm.runtime.coordinator.history import History
from mpifgm.runtime.coordinator.membership import Status
from mpifgm.runtime.coordinator.observers.recording import Recorder
from mpifgm.runtime.coordinator.parts import Parts, Resume
from mpifgm.runtime.coordinator.timing import Timing
from mpifgm.runtime.node import say
from mpifgm.runtime.shared_model import SharedModel


def newest_at_rank_0(history: History) -> Resume | None:
    """Where sites dial in, that is all that counts."""
    own = Checkpoints(history.out, 0)
    for number in own.intact():
        state = own.load(number)
        say(f"resuming from batch {state['batches']:,}")
        return Resume(number, state, whole=False)
    if history.progress:
        say(f"warning: {history.out} has no usable checkpoint; starting again from the first batch")
    return None


def newest_at_every_rank(history: History, at_sites: dict[int, tuple[int, ...]]) -> Resume | None:
    """The newest checkpoint that every rank has intact; or else the newest shared model."""
    if history.restoring is not m.Restoring.CHECKPOINT:
        return None
    own = Checkpoints(history.out, 0)
    intact = own.intact()
    fallback = None
    for number in own.numbers():
        damaged = [0] if number not in intact else []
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
        say(f"warning: {history.out} has no usable checkpoint; starting again from the first batch")
    return fallback


def restore_model(resume: Resume, merger: SharedState, model: SharedModel | None, history: History) -> None:
    saved = serial.as_type(tuple[Segment, ...], resume.state["layout"])
    if not history.config.model.grows and (difference := first_difference(saved, merger.layout)):
        raise Refusal(
            f"{history.out} was trained with {difference[0]}, not {difference[1]}. Build the model as it was then, "
            "with any parameters that it had gained, or choose another --out."
        )
    merger.load_state_dict(resume.state["merger"])
    if not resume.whole:
        merger.forget_round()  # Nobody knows any more how many sites it came from.
    if model and merger.anchor:
        model.show(merger.anchor)
        merger.reshape(model.tensors.layout, merger.anchor)


def restore_counts(parts: Parts, history: History, sites_return: bool) -> None:
    """Batches, bytes and seconds. Work since the checkpoint is done again, but its bytes were sent all the same."""
    hub, resume = parts.hub, parts.resume
    state = resume.state if resume else history.carried
    batches = dict(enumerate(deal(state.get("batches", 0), parts.quotas.shares()), 1))
    if sites_return or (resume and resume.whole):  # Only then are they the same sites as before.
        batches = state.get("site_batches", {})
    elif hub.job:  # Its sites compare their counts, so they must start level.
        batches = dict.fromkeys(hub.job, state.get("batches", 0) // len(hub.job))
    for site, count in batches.items():
        hub.members.count_batches(site, count)
    if not state:
        return
    for column, size in zip(BYTE_COLUMNS, state["bytes"] if resume else [0] * len(BYTE_COLUMNS), strict=True):
        hub.unseen_bytes[column] += max(size, history.progress.get(column, 0))
    hub.born -= state["seconds"]
    earlier = {"attempt": state["attempt"], "rows": state["rows"]} if resume else {"attempt": history.last_logged}
    hub.about["continues"] = earlier


def restore_progress(parts: Parts, timing: Timing, recorder: Recorder, evaluator: Evaluator) -> None:
    if parts.carried:
        recorder.carry_on(parts.carried)
    if not parts.resume:
        return
    hub, state, whole = parts.hub, parts.resume.state, parts.resume.whole
    parts.growth.planned_steps = state["grown"]
    recorder.load_state_dict(state["recorder"], whole)
    parts.validator.load_state_dict(state["validator"], whole)
    evaluator.last = state["recorder"]["evaluated"]
    if whole:
        for site in state["done"]:
            hub.members.mark(site, Status.DONE)
        parts.machine.load_state_dict(state["machine"])
        hub.mail.load_state_dict(state["mail"])
        timing.load_state_dict(state["conductor"])
    elif parts.machine.pacer:
        parts.machine.pacer.seen = state["batches"]
