"""Sites that dial in.

far         `mnist` with each site behind far_link.py; needs an otherwise idle machine
bytes       400 batches of `mnist` in lockstep on one counted link, under gRPC and under MPI
churn       `mnist` with one site of four killed at every tenth of the run, and the coordinator once
straggler   one site of four ten times slower, with and without a quorum
crowd       the coordinator's processor time and memory, with 4 and with 64 sites
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from dialling import Cluster
from harness import HERE, LINK, Ledger, Result, parser, script, train

import mpifgm
from mpifgm.records.files import open_log

LEDGER = Ledger("across")
SITES = range(1, 5)
FIELDS = ("accuracy", "batches", "rounds", "bytes_total", "train_seconds", "waiting_share")
IN_LOCKSTEP = "timing=lockstep threads=1 stop.batches=400"


def mnist(options: argparse.Namespace, words: str) -> tuple[str, str]:
    """What the coordinator is told, and the sites."""
    path = f"data.path={Path(options.data).resolve()}" if options.data else ""
    return f"mnist evaluation.every=0 {words} {path}", path


def kept(run: mpifgm.Run) -> Result:
    return {field: run.summary()[field] for field in FIELDS}


def far_away(options: argparse.Namespace, seed: int) -> Result:
    served, own = mnist(options, f"seed={seed}")
    with tempfile.TemporaryDirectory() as root, Cluster(Path(root), 4) as cluster:
        link = [sys.executable, str(HERE / "far_link.py"), cluster.address, sys.executable, "-m", "mpifgm"]
        commands = [[*link, *f"connect {site}.invite threads=1 {own} --out {site}".split()] for site in SITES]
        sites = [cluster.start(site, subprocess.call, command) for site, command in zip(SITES, commands, strict=True)]
        return kept(cluster.finish(cluster.serve(served), *sites))


def nearby(options: argparse.Namespace, words: str) -> Result:
    served, own = mnist(options, words)
    with tempfile.TemporaryDirectory() as root, Cluster(Path(root), 4) as cluster:
        return kept(cluster.finish(cluster.serve(served), *(cluster.connect(site, own) for site in SITES)))


def counted(options: argparse.Namespace) -> Result:
    words = __file__, "bytes", "--inside", *["--data", options.data] * bool(options.data)
    (printed,), link = script(1, *words, wrapper=f"{LINK} 10gbit")
    return printed | link


def churned(options: argparse.Namespace, seed: int) -> Result:
    served, own = mnist(options, f"seed={seed}")
    with tempfile.TemporaryDirectory() as root, Cluster(Path(root), 4) as cluster:
        serve, sites = cluster.serve(served), [cluster.connect(site, own) for site in SITES]
        for tenth in range(1, 10):
            while cluster.batches() < 200 * tenth and serve.is_alive():
                time.sleep(0.1)
            sites[-1].kill()
            sites[-1] = cluster.connect(4, own)
            if tenth == 5:
                serve.kill()
                serve.join()
                serve = cluster.serve(served)
        return kept(cluster.finish(serve, *sites[:-1])) | {"returns": cluster.said().count("has joined")}


def paced(site: int, pause: float, slow_pause: float | None = None) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """A stream whose batches take a set time, as on a GPU, and leave the cores free. Site 4 may be slower."""
    for number in itertools.count():
        y = torch.randint(10, (32,))
        if number > 64:  # the first are read ahead, to find the classes
            time.sleep(slow_pause if site == 4 and slow_pause else pause)
        yield torch.randn(32, 64) + 2 * torch.eye(64)[y], y


def streaming(sites: int, words: str, pauses: str) -> Result:
    stream = f"data.name={Path(__file__).resolve()}:paced {pauses}"
    with tempfile.TemporaryDirectory() as root, Cluster(Path(root), sites) as cluster:
        serve = cluster.serve(f"demo {stream} {words} threads=1")
        others, samples = [cluster.connect(site, stream) for site in range(1, sites + 1)], []
        process = psutil.Process(serve.pid)
        while serve.is_alive():
            if 70 * sites < (batches := cluster.batches()) < 190 * sites:
                samples.append((time.monotonic(), sum(process.cpu_times()[:2]), process.memory_info().rss, batches))
            serve.join(1)
        result = kept(cluster.finish(serve, *others))
        with open_log(Path(root, "1/rank-1.h5")) as log:
            rows = log["batches"][64:]
    spent = {name: rows[name][-1] - rows[name][0] for name in ("seconds", "wait_seconds")}
    costs = {"cores": (samples[-1][1] - samples[0][1]) / (samples[-1][0] - samples[0][0]), "memory": samples[-1][2]}
    return result | costs | {"a_fast_site_waits": spent["wait_seconds"] / spent["seconds"]}


def parts(options: argparse.Namespace) -> dict[str, dict]:
    straggling = "stop.seconds=30 stop.batches=2400", "data.args.pause=0.05 data.args.slow_pause=0.5"
    return {
        "far": {"far": lambda: far_away(options, 0)},
        "bytes": {
            "lockstep, gRPC": lambda: counted(options),
            "lockstep, MPI": lambda: train(f"{mnist(options, IN_LOCKSTEP)[0]} --sites 4", None, f"{LINK} 10gbit"),
        },
        "churn": {"churn": lambda: churned(options, 0)},
        "straggler": {
            f"straggler quorum={share}": lambda q=share: streaming(4, f"{straggling[0]} sync.quorum={q}", straggling[1])
            for share in (1, 0.75)
        },
        "crowd": {
            f"{sites} sites": lambda k=sites: streaming(k, f"stop.batches={200 * k}", "data.args.pause=0.2")
            for sites in (4, 64)
        },
    }


if __name__ == "__main__":
    command_line = parser(__doc__, parts(argparse.Namespace()))
    command_line.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    chosen = command_line.parse_args()
    if chosen.inside:
        sys.exit(print(json.dumps(nearby(chosen, IN_LOCKSTEP))))
    for part in chosen.parts:
        for name, method in parts(chosen)[part].items():
            LEDGER.measure(name, method)
