"""What each peer needs to reach DDP's loss: its settings, and its steps. Neither depends on the link.

The learning rate decays to zero, so a run of another length is another run. The steps are found between two runs
whose losses lie on either side of DDP's. Settings are chosen on the validation examples, and judged on the test ones.
"""

import json
import math
from collections.abc import Callable
from typing import NamedTuple

from harness import Ledger, Result

from race import heats, works
from race.network import UNLIMITED, Link

LEDGER = Ledger("race-tuning")
LENGTHS = (1 / 2, 2 / 3, 1, 3 / 2, 9 / 4, 3)  # These are multiples of DDP's steps.


class Entry(NamedTuple):
    method: str
    settings: dict[str, object] = {}

    def __str__(self) -> str:
        return " ".join([self.method, *(f"{key}={value}" for key, value in self.settings.items())])

    @property
    def period(self) -> int:
        return int(self.settings.get("period", 1))  # type: ignore[call-overload]


ALONE, DDP, OURS = Entry("alone"), Entry("ddp"), Entry("mpifgm")
FP16 = Entry("ddp", {"hook": "fp16"})
_OUTER = [(8, 1.0, 0.5), (8, 0.7, 0.9), (32, 1.0, 0.5)]
_DILOCO = [dict(zip(("period", "outer_rate", "momentum"), each, strict=True)) for each in _OUTER]
_SPARSE = [(8, 128, 1.0), (8, 128, 1.5), (8, 128, 0.7), (8, 512, 1.0), (8, 32, 1.0), (16, 128, 1.0), (16, 32, 1.0)]
_SPARSELOCO = [dict(zip(("period", "chosen", "outer_rate"), each, strict=True)) for each in _SPARSE]
PEERS = {
    "DDP, 16 bits": [FP16],
    "SparseLoCo": [Entry("sparseloco", each) for each in _SPARSELOCO],
    "DiLoCo": [Entry("diloco", each) for each in _DILOCO],
    "Streaming DiLoCo": [Entry("diloco", each | {"fragments": 4}) for each in _DILOCO[::2]],
    "PowerSGD": [Entry("ddp", {"rank": rank}) for rank in (4, 16)],
    "hivemind": [Entry("hivemind", {"period": period}) for period in (8, 32)],
}  # fmt: skip


class Reached(NamedTuple):
    value: float
    is_bound: bool = False  # The true value is no less than this.


def script(work: str, entry: Entry, rate: float, steps: int, scored: list[list[str]]) -> list[str]:
    works.data(work)
    arguments = {"work": work, "method": "ddp" if entry == OURS else entry.method, "settings": entry.settings}
    return ["-m", "race.train", json.dumps(arguments | {"rate": rate, "steps": steps, "scored": scored})]


def train(work: str, entry: Entry, rate: float, steps: int, link: Link, scores: bool = True) -> Result:
    """A run that is not scored keeps the time at the end of each period."""
    scored = [[], []] if not scores else [["test"]] if entry == ALONE else [["test"], ["validation"]]
    printed, facts = heats.run(script(work, entry, rate, steps, scored), link, len(scored), entry == OURS)
    start, first = facts.pop("start"), printed[0]
    ends = [round(end - start, 3) for end in first["ends"]]
    times = {"ready": first["ready"] - start, "seconds": first["done"] - start}
    times |= {"step_seconds": (ends[-1] - ends[1]) / (steps - 2)}
    times |= {"processor_seconds": first["processor"] + facts.pop("coordinator_seconds", 0.0)}  # of the first host
    losses = {name: own[name] for own in printed for name in ("test", "validation") if name in own}
    kept = {} if scores else {"ends": ends[entry.period - 1 :: entry.period]}
    return {"steps": steps} | times | losses | facts | kept


def tried(work: str, entry: Entry, rate: float, steps: int) -> Result:
    name = f"{work}: {entry}, rate {rate:g}, {steps} steps"
    return LEDGER.measure(name, lambda: train(work, entry, rate, steps, UNLIMITED))


def best_rate(work: str) -> float:
    """DDP's, which every method uses. It is doubled or halved for as long as an outer one is best."""
    chosen = works.WORKS[work]
    rates = list(chosen.rates)
    while True:
        best = min(rates, key=lambda rate: tried(work, DDP, rate, chosen.steps)["validation"])
        if min(rates) < best < max(rates):
            return best
        rates.append(best * 2 if best == max(rates) else best / 2)


def goal(work: str) -> float:
    return tried(work, DDP, best_rate(work), works.WORKS[work].steps)["test"]


def reached(work: str, entry: Entry, run: Callable[[int], Result], field: str) -> Reached:
    """The field's value in a run that would end at DDP's loss exactly."""
    lengths = [entry.period * math.ceil(works.WORKS[work].steps * each / entry.period) for each in LENGTHS]
    target, middle = goal(work), LENGTHS.index(1)
    last = run(lengths[middle])
    is_below = last["test"] <= target
    for steps in lengths[:middle][::-1] if is_below else lengths[middle + 1 :]:
        before, last = last, run(steps)
        if (last["test"] <= target) != is_below:
            share = (target - before["test"]) / (last["test"] - before["test"])
            return Reached(before[field] * (last[field] / before[field]) ** share)
    return Reached(last[field], is_bound=not is_below)


def contenders(work: str, peer: str) -> list[Entry]:
    """Those of a peer's settings that no other beats in both loss and bytes."""
    if len(entries := PEERS[peer]) == 1:
        return entries
    runs = [(entry, tried(work, entry, best_rate(work), works.WORKS[work].steps)) for entry in entries]
    kept, fewest = [], math.inf
    for entry, run in sorted(runs, key=lambda pair: pair[1]["validation"]):
        if run["bytes"] < 0.9 * fewest:
            kept, fewest = [*kept, entry], run["bytes"]
    return kept
