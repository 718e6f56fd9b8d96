"""Finding out whether a cluster is fit: where each rank is, how fast its link is, and whether each codec trains."""

import contextlib
import io
import operator
import platform
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch

from mpifgm import config as configs
from mpifgm import serial
from mpifgm.messages import COORDINATOR
from mpifgm.records.reader import Run
from mpifgm.runtime import placement
from mpifgm.runtime.drivers.grouping import Values
from mpifgm.runtime.drivers.rank import run_rank
from mpifgm.runtime.messages import Arrival
from mpifgm.transport.mpi import library
from mpifgm.version import VERSION

Report = dict[str, Any]

_CODECS = {"sparse": "sync.codec=sparse", "low_rank": "sync.low_rank=8", "dense": "sync.codec=dense"}
_BATCHES_A_SITE, _LEAST_ACCURACY = 60, 0.8
_LINK_SECONDS, _FIRST_BYTES, _MOST_BYTES = 0.2, 1 << 13, 1 << 24
_SLOW, _FAST, _FAR_SECONDS = 10e6, 1e9, 0.5  # The first two are bits a second.


def check() -> Report | None:
    """Every rank calls it. Rank 0 gets the report."""
    values = Values()
    ranks = _survey(values, arrivals) if (arrivals := values.gather_arrivals()) else _answer(values)
    values.close()
    codecs = [_train(name, values.rank, values.size - 1) for name in _CODECS]
    if values.rank != COORDINATOR:
        return None
    return {"mpi": library(), "ranks": ranks, "codecs": codecs, "problems": problems(ranks, codecs)}


def problems(ranks: list[Report], codecs: list[Report]) -> list[str]:
    sites, found = ranks[1:], []
    for sharing in placement.sharers({site["rank"]: site["uuid"] for site in sites}):
        neighbours = [site for site in sites if site["host"] == ranks[sharing[0]]["host"]]
        if len({site["uuid"] for site in neighbours}) < max(rank["gpus"] for rank in [*neighbours, ranks[sharing[0]]]):
            problem = "share a GPU while another on their host is idle. Check CUDA_VISIBLE_DEVICES."
        else:
            problem = "share a GPU. Ask for one for each site, or start fewer ranks on that host."
        found.append(f"Ranks {sharing} {problem}")
    if any(site["uuid"] for site in sites) and (without := [site["rank"] for site in sites if not site["uuid"]]):
        found.append(f"Ranks {without} see no GPU, though others do. Ask for a GPU for each site.")
    if len({rank["mpifgm"] for rank in ranks}) > 1:
        found.append("The ranks run different releases of mpifgm. Install the same one everywhere.")
    usual = median(site["bits_a_second"] for site in sites)
    for site in sites:
        if site["bits_a_second"] < max(_SLOW, min(_FAST, usual / 10)) or site["round_trip_seconds"] > _FAR_SECONDS:
            found.append(
                f"The link to rank {site['rank']} is slow: {site['bits_a_second'] / 1e6:,.1f} Mbit/s, with a "
                f"round trip of {1000 * site['round_trip_seconds']:,.0f} ms. mpifgm plan says what is needed."
            )
    return found + [f"The {codec['codec']} codec failed: {codec['fault']}" for codec in codecs if codec["fault"]]


def _survey(values: Values, arrivals: dict[int, Arrival]) -> list[Report]:
    sites, places = range(1, values.size), placement.share_hosts(arrivals)
    for rank in sites:
        values.tell(rank, places[rank][0])
    described = [values.hear(rank) for rank in sites]
    links = [_measure_link(values, rank) for rank in sites]
    for rank in sites:
        values.tell(rank, None)
    return [_describe(COORDINATOR, torch.device("cpu")), *map(operator.or_, described, links)]


def _answer(values: Values) -> list[Report]:
    values.tell(COORDINATOR, _describe(values.rank, placement.choose_device("auto", values.hear(COORDINATOR))))
    while values.hear(COORDINATOR) is not None:
        values.tell(COORDINATOR, True)
    return []


def _describe(rank: int, device: torch.device) -> Report:
    here = placement.arrival()
    return {
        "rank": rank,
        "host": here.host,
        "cores": len(here.cores),
        "device": str(device),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "uuid": placement.uuid_of(device),
        "gpus": torch.cuda.device_count(),
        "machine": platform.machine(),
        "torch": str(torch.__version__),
        "mpifgm": VERSION,
    }


def _measure_link(values: Values, rank: int) -> Report:
    def echo(size: int) -> float:
        frame, start = serial.dumps(bytes(size)), time.monotonic()
        values.send(rank, frame)
        values.hear(rank)
        return time.monotonic() - start

    round_trip, size = min(echo(0) for _ in range(5)), _FIRST_BYTES
    while (seconds := echo(size) - round_trip) < _LINK_SECONDS and size < _MOST_BYTES:
        size *= 4
    seconds = min(seconds, max(1e-6, echo(size) - round_trip))
    return {"round_trip_seconds": round_trip, "bits_a_second": 8 * size / seconds}


def _train(codec: str, rank: int, sites: int) -> Report:
    """A run ends by comparing digests of every rank's copy of the model, so devices that round otherwise fail it."""
    keys = [_CODECS[codec], f"stop.batches={_BATCHES_A_SITE * sites}", "checkpoint.every=0", "site_timeout=60"]
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stderr(io.StringIO()) as said:
        status = run_rank(lambda: configs.load("demo", keys), Path(out))
        summary = Run(out).summary() if rank == COORDINATOR and not status else {}
    fault = said.getvalue().rpartition("mpifgm: ")[2].strip() if status else None
    if summary and summary["accuracy"] < _LEAST_ACCURACY:
        fault = f"its accuracy is only {summary['accuracy']:.0%}. Please report this."
    accuracy, seconds = summary.get("accuracy"), summary.get("train_seconds")
    return {"codec": codec, "accuracy": accuracy, "seconds": seconds, "fault": fault}
