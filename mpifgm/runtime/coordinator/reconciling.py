"""Making equal, at the end, whatever the rounds did not carry.

That is frozen parameters which the script moved itself, buffers that are not averaged or that changed shape, and
weights that the script loaded as its last act. Nothing is sent for those that are equal already.
"""

import numpy as np

from mpifgm.compression.segments import Rule, State, mark
from mpifgm.errors import RunError
from mpifgm.learning.base import SharedState
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator.hub import Hub
from mpifgm.runtime.node import Work, say


def reconcile(hub: Hub, merger: SharedState, marks: dict[int, dict[int, tuple[bytes, int]]]) -> Work[None]:
    """`marks` has each site's digests and sizes, by segment."""
    anchor = merger.anchor if hub.config.definition.keeps_anchor else None
    wanted: dict[int, list[int]] = {site: [] for site in marks}
    unequal = set()
    for index in sorted({index for own in marks.values() for index in own}):
        holders = {site: own[index] for site, own in marks.items() if index in own}
        alike = len(set(holders.values())) == 1
        if not alike or len(holders) < len(marks):
            unequal.add(index)
        is_known = not anchor or index not in anchor or (mark(anchor[index]), anchor[index].size) in holders.values()
        if index in unequal or not is_known:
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
        _explain(merger, shared)


def unify_gained(hub: Hub, digests: dict[int, dict[str, bytes]]) -> Work[None]:
    """`digests` has each site's, of the tensors that its model gained after join. Buffers get one site's values."""
    names = {name for own in digests.values() for name in own}
    unequal = {name for name in names if len({own.get(name) for own in digests.values()}) > 1}
    for site in sorted(digests, key=lambda site: (-hub.members.site_batches[site], site)):
        if site in hub.live and (asked := unequal & digests[site].keys()):
            hub.send(site, m.SendGained(tuple(sorted(asked))))
            for reply in (yield from hub.gather(m.Gained, "send what differs", [site])).values():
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


def _explain(merger: SharedState, shared: State) -> None:
    if parameters := [merger.layout[index].name for index in shared if merger.layout[index].is_trained]:
        say(
            f"the script itself set parameters, such as {parameters[0]}, and not alike at all sites; "
            "every site now has the mean over those that did"
        )
