"""Many sites and long logs.

sites     4 to 256 simulated sites on a small model, and rank 0's time for each message
reports   the time and size of a report over 100 runs, and over a run of a million batches
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import h5py
import numpy as np
from harness import Ledger, Result, execute, parser

import mpifgm
from mpifgm import config as configs
from mpifgm.runtime.drivers.simulator import Simulator

LEDGER = Ledger("scale")
SMALL = ["model.hidden=16", "threads=1", "evaluation.every=0", "checkpoint.every=0"]
BATCHES_A_SITE = 40


def many_sites(sites: int) -> Result:
    """Rank 0's processor time in the middle of the run, over the messages that it sends and receives meanwhile."""
    batches = sites * BATCHES_A_SITE
    config = configs.load("demo", [*SMALL, f"stop.batches={batches}"])
    seconds, counts = 0.0, []

    def timed(steps: Iterator[bool]) -> Iterator[bool]:
        nonlocal seconds
        while True:
            if len(counts) < 2 and simulator.hub.members.batches >= (0.1, 0.9)[len(counts)] * batches:
                counts.append(sum(row[4] for row in simulator.hub.wire.rows()))
            start = time.process_time()
            try:
                step = next(steps)
            except StopIteration as stop:
                return stop.value
            seconds += (time.process_time() - start) * (len(counts) == 1)
            yield step

    with tempfile.TemporaryDirectory() as out:
        simulator = Simulator(config, Path(out), sites)
        simulator.running[0] = timed(simulator.running[0])
        assert simulator.run() == 0
        summary = mpifgm.Run(out).summary()
    kept = {key: summary[key] for key in ("status", "rounds", "bytes_total", "accuracy", "seconds")}
    return kept | {"messages": counts[1] - counts[0], "microseconds_a_message": 1e6 * seconds / (counts[1] - counts[0])}


def simulate(out: Path, sites: int, *words: str) -> None:
    config = configs.load("demo", [*SMALL, "evaluation.every=20", "stop.batches=100", *words])
    assert Simulator(config, out, sites).run() == 0


def hundred_runs(folder: Path) -> None:
    for number in range(100):
        seed, sites, protocol = number % 5, (2, 4)[number // 5 % 2], ("fgm", "dms")[number // 10 % 2]
        threshold = 0.1 * 2 ** (number // 20)
        words = f"seed={seed} protocol.name={protocol} protocol.threshold={threshold}"
        simulate(folder / str(number), sites, *words.split())


def million_batches(folder: Path) -> None:
    """A real run of 1,000 batches, whose tables are then repeated a thousand times."""
    simulate(folder, 4, "stop.batches=1000")
    seconds = mpifgm.Run(folder).summary()["seconds"]
    shifts = {"batch": 250, "batches": 1000, "seconds": seconds}
    for path in folder.glob("rank-*.h5"):
        with h5py.File(path, "r+") as file:
            for name in ("batches", "progress", "events", "evaluations"):
                rows, repeat = np.tile(file[name][:], 1000), np.arange(1000).repeat(len(file[name]))
                for column in shifts.keys() & set(rows.dtype.names):
                    rows[column] += repeat * shifts[column]
                file[name].resize(rows.shape)
                file[name][:] = rows


def report(fill: Callable[[Path], None]) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        fill(runs := Path(scratch, "runs"))
        start = time.perf_counter()
        execute([sys.executable, "-m", "mpifgm", "report", str(runs), "--out", str(page := Path(scratch, "a.html"))])
        return {"report_seconds": time.perf_counter() - start, "page_bytes": page.stat().st_size}


PARTS = {
    "sites": {f"{k} simulated sites": lambda k=k: many_sites(k) for k in (4, 64, 256)},
    "reports": {fill.__name__: lambda fill=fill: report(fill) for fill in (hundred_runs, million_batches)},
}

if __name__ == "__main__":
    for part in parser(__doc__, PARTS).parse_args().parts:
        for name, method in PARTS[part].items():
            LEDGER.measure(name, method)
