"""What a run is judged against: DDP, and one site that takes as many steps alone.

Neither depends on our code, so a recorded score is used again.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from suite.tasks import Task
from suite.training import alone, as_ddp, score

RESULTS = Path(__file__).parents[1] / "results"
_METHODS = {"ddp": as_ddp, "alone": alone}


def rows(name: str) -> list[dict[str, Any]]:
    file = RESULTS / f"{name}.jsonl"
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def record(name: str, row: dict[str, Any]) -> None:
    print(line := json.dumps(row), flush=True)
    with (RESULTS / f"{name}.jsonl").open("a") as file:
        file.write(line + "\n")


def baseline(method: str, task: Task, rate: float, seed: int) -> float:
    run = {"task": task.name, "rate": rate, "seed": seed}
    if not (found := [row for row in rows(f"suite-{method}") if run.items() <= row.items()]):
        found = [run | {"score": score(task, _METHODS[method](task, rate, seed))}]
        record(f"suite-{method}", found[0])
    return found[0]["score"]


def best_rate(task: Task) -> float:
    """DDP's, on seed 0."""
    sign, rates = -1 if task.measure == "accuracy" else 1, list(task.rates)
    while True:
        best = min(rates, key=lambda rate: np.nan_to_num(sign * baseline("ddp", task, rate, 0), nan=np.inf))
        if rates[0] < best < rates[-1]:
            return best
        rates = sorted([*rates, float(f"{best / 3 if best == rates[0] else best * 3:.2g}")])


def rate_of(task: Task, name: str) -> float:
    """It is zero for a task that has no usual rate."""
    if name == "usual":
        return task.usual_rate
    return best_rate(task) if name == "best" else float(f"{best_rate(task) / 10:.2g}")


def seeds_of(task: Task) -> list[int]:
    return [0] if task.is_real else [0, 1, 2]
