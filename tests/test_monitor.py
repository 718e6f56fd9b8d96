import runpy
import sys

import numpy as np
import pytest
from support import ROOT, mpirun

import mpifgm

EXAMPLE = ROOT / "examples/monitor_stream.py"
example = runpy.run_path(str(EXAMPLE))


@pytest.mark.parametrize("method", ["fgm", "fgm-rebalance", "gm"])
def test_the_second_moment_stays_in_its_band_after_every_update(method):
    assert 0.02 < example["simulate"](5, 3000, method)[0] <= 0.1


def test_a_summary_that_returns_to_zero_and_idle_sites():
    monitor, total = mpifgm.SimulatedMonitor(example["zeta"], 3, 4), np.zeros(3)
    for amount in [1] * 50 + [-1] * 50 + [1] * 5:
        monitor.update(0, 1, amount)
        total[1] += amount / 4
        assert (
            0.9 * (monitor.estimate @ monitor.estimate) <= total @ total <= 1.1 * (monitor.estimate @ monitor.estimate)
        )


def test_the_example_under_mpirun_ends_with_the_exact_moment():
    done = mpirun(3, sys.executable, EXAMPLE, "--mpi", "--items", 3000)
    counts = np.zeros(100)
    for site in range(2):
        for item, amount in example["updates"](site, 3000):
            counts[item] += amount
    assert done.returncode == 0 and f"second moment {counts @ counts:.0f} " in done.stdout
