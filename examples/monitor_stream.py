"""Keep the second frequency moment of a distributed stream within ±10%, at all times.

Each site counts the items in a sliding window of its own stream, whose popular items change as it goes.

    python examples/monitor_stream.py                # simulated, and checked after every update
    mpirun -n 5 python examples/monitor_stream.py --mpi
"""

import argparse
from collections.abc import Iterator

import numpy as np

import mpifgm

ITEMS, WINDOW, ERROR = 100, 2_000, 0.1
BYTES_TO_FORWARD = 4  # for each update: an item's number and a sign


def zeta(x: np.ndarray, e: np.ndarray) -> float:
    """Concave, and non-negative only while ‖x‖² is within ERROR of ‖e‖²."""
    length = np.sqrt(e @ e)
    return min(x @ e / length - np.sqrt(1 - ERROR) * length, np.sqrt(1 + ERROR) * length - np.sqrt(x @ x))


def updates(site: int, count: int) -> Iterator[tuple[int, int]]:
    """An item enters the window (+1) or leaves it (-1)."""
    random = np.random.default_rng(site)
    shifted = random.random(count) < np.linspace(0, 2, count)
    items = ((random.zipf(1.5, count) + 7 * shifted) % ITEMS).tolist()
    for position, item in enumerate(items):
        yield item, 1
        if position >= WINDOW:
            yield items[position - WINDOW], -1


def simulate(sites: int, count: int, method: str) -> tuple[float, float]:
    """The largest relative error after any update, and the bytes sent as a share of forwarding."""
    monitor = mpifgm.SimulatedMonitor(zeta, ITEMS, sites, method)
    mean, worst, seen = np.zeros(ITEMS), 0.0, 0
    for arrivals in zip(*(updates(site, count) for site in range(sites)), strict=True):
        for site, (item, amount) in enumerate(arrivals):
            monitor.update(site, item, amount)
            mean[item] += amount / sites
            estimate, seen = monitor.estimate, seen + 1
            worst = max(worst, abs((mean @ mean) / (estimate @ estimate) - 1))
    return worst, monitor.bytes_total / (seen * BYTES_TO_FORWARD)


def run_under_mpi(count: int, method: str) -> None:
    monitor = mpifgm.MpiMonitor(zeta, ITEMS, method)
    if monitor.rank:
        for item, amount in updates(monitor.rank - 1, count):
            monitor.update(item, amount)
        monitor.close()
    else:
        moments = [monitor.sites**2 * (estimate @ estimate) for estimate in monitor.estimates()]
        print(f"second moment {moments[-1]:.0f} after {monitor.rounds} rounds and {monitor.bytes_total:,} bytes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mpi", action="store_true")
    parser.add_argument("--items", type=int, default=300_000, help="in each site's stream")
    parser.add_argument("--method", choices=["fgm", "fgm-rebalance", "gm"], default="fgm")
    options = parser.parse_args()
    if options.mpi:
        run_under_mpi(options.items, options.method)
    else:
        error, share = simulate(4, options.items, options.method)
        print(f"largest error {error:.2%}; bytes sent: {share:.2%} of forwarding the stream")
