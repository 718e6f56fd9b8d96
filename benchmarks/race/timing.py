"""The seconds that each method takes to reach DDP's loss on a link, from the start of its processes.

A virtual machine's neighbours only ever slow it down, so a run that was made several times counts at its quickest.
"""

import contextlib
import json
import math
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar

from harness import Ledger, Result, execute

from race import tuning, works
from race.network import UNLIMITED, Link
from race.tuning import ALONE, DDP, FP16, OURS, Entry, Reached

LEDGER = Ledger("race")
LINKS = (Link(1000, 0.001), Link(100, 0.03), Link(10, 0.1), Link(1, 0.2))
_LONGEST_SAMPLE = 25.0  # If a sample's bytes alone take more seconds than this, they stand in for it.
_LAP = ContextVar("lap", default="")


@contextlib.contextmanager
def lap(number: int) -> Iterator[None]:
    """Within it, each run that is asked for is made once more."""
    token = _LAP.set(f"; lap {number}")
    yield
    _LAP.reset(token)


def whole(work: str, entry: Entry, link: Link, steps: int, scores: bool = True) -> Result:
    name = f"{work}: {entry}, {link}, {steps} steps" + ", a sample" * (not scores)
    LEDGER.measure(name + _LAP.get(), lambda: tuning.train(work, entry, tuning.best_rate(work), steps, link, scores))
    runs = [run for own, run in LEDGER.all().items() if own.partition("; lap")[0] == name]
    return min(runs, key=lambda run: run["seconds"])


def plain(work: str) -> Result:
    """The loop with no exchange, on both hosts at once."""
    return whole(work, ALONE, UNLIMITED, works.WORKS[work].steps // 3, scores=False)


def limits(work: str, field: str = "seconds") -> dict[str, Reached]:
    one_site = tuning.reached(work, ALONE, lambda steps: whole(work, ALONE, UNLIMITED, steps), field)
    return {
        "DDP, no limit": Reached(whole(work, DDP, UNLIMITED, works.WORKS[work].steps)[field]),
        "One site": one_site,
    }


def ours(work: str, link: Link, field: str = "seconds") -> Reached:
    return tuning.reached(work, OURS, lambda steps: whole(work, OURS, link, steps), field)


def best_of(work: str, peer: str, link: Link) -> tuple[Reached, Entry]:
    """A setting is timed only if it could beat the best so far."""
    entries, timed = tuning.contenders(work, peer), []
    if entries[0].method == "hivemind":
        entry = entries[-1]  # It stands still at each averaging, so its longest period is its quickest.
        return _in_full(work, entry, link), entry
    for entry in sorted(entries, key=lambda entry: _least_seconds(work, entry, link)):
        if not timed or _least_seconds(work, entry, link) < min(seconds for seconds, _ in timed).value:
            timed.append((_from_a_sample(work, entry, link), entry))
    return min(timed, key=lambda pair: pair[0])


def planned(work: str, link: Link) -> Result:
    steps = works.WORKS[work].steps
    words = ["-m", "mpifgm", "plan", "--json", "--link", f"{link.megabits}Mbit", "--steps", str(steps)]
    words += tuning.script(work, OURS, tuning.best_rate(work), steps, [[], []])
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    return LEDGER.measure(
        f"{work}: plan, {link}", lambda: json.loads(execute([sys.executable, *words], None, environment)[0])
    )


def found(work: str, entry: Entry, field: str) -> Reached:
    if entry in (DDP, FP16):  # Sixteen bits are taken to lose nothing.
        run = tuning.tried(work, DDP, tuning.best_rate(work), works.WORKS[work].steps)
        return Reached(run[field] / 2 if (entry, field) == (FP16, "bytes") else run[field])
    return tuning.reached(work, entry, lambda steps: tuning.tried(work, entry, tuning.best_rate(work), steps), field)


def _on_the_wire(work: str, entry: Entry, link: Link) -> float:
    return 8 * found(work, entry, "bytes").value / (1e6 * link.megabits)


def _least_seconds(work: str, entry: Entry, link: Link) -> float:
    computing = found(work, entry, "steps").value * plain(work)["step_seconds"]
    return plain(work)["ready"] + max(computing, _on_the_wire(work, entry, link))


def _from_a_sample(work: str, entry: Entry, link: Link) -> Reached:
    """For a method whose arithmetic the link does not change. Its first periods are not like the rest."""
    steps, period = found(work, entry, "steps"), entry.period
    first, later = math.ceil(3 / period), min(6, math.ceil(16 / period))
    crossing = _on_the_wire(work, entry, link) * (first + later) * period / steps.value
    if "rank" in entry.settings:  # PowerSGD's first two steps are not compressed.
        crossing += 2 * _on_the_wire(work, DDP, link) / works.WORKS[work].steps
    if crossing > _LONGEST_SAMPLE:
        return Reached(_least_seconds(work, entry, link), is_bound=True)
    ends = whole(work, entry, link, (first + later) * period, scores=False)["ends"]
    a_period = (ends[-1] - ends[first - 1]) / later
    return Reached(ends[first - 1] + (steps.value / period - first) * a_period, steps.is_bound)


def _in_full(work: str, entry: Entry, link: Link) -> Reached:
    """hivemind averages by the clock, so no sample stands for it. It takes the steps that it needs with no limit."""
    steps = found(work, entry, "steps")
    if steps.is_bound or _on_the_wire(work, entry, link) > _LONGEST_SAMPLE:
        return Reached(_least_seconds(work, entry, link), is_bound=True)
    run = whole(work, entry, link, math.ceil(steps.value))
    return Reached(run["seconds"], is_bound=run["test"] > tuning.goal(work))
