"""Which GPU, and how many cores, each rank gets."""

import functools
import os
import socket
from collections import Counter

import threadpoolctl
import torch

from mpifgm.errors import Refusal
from mpifgm.runtime import gpus
from mpifgm.runtime.messages import Arrival
from mpifgm.runtime.node import say


def arrival() -> Arrival:
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return Arrival(socket.gethostname(), tuple(sorted(cores)))


def share_hosts(arrivals: dict[int, Arrival]) -> dict[int, tuple[int, int]]:
    """Each rank's number on its host, and its share of the cores that it may use.

    Rank 0 mostly waits, so it claims no cores, and it comes last on its host so that it costs no site a GPU.
    """
    users = Counter((at.host, core) for rank, at in arrivals.items() if rank for core in at.cores)
    seen: Counter[str] = Counter()
    places = {}
    for rank in sorted(arrivals, key=lambda rank: (rank == 0, rank)):
        host, cores = arrivals[rank].host, arrivals[rank].cores
        places[rank] = seen[host], max(1, int(sum(1 / max(1, users[host, core]) for core in cores) + 1e-9))
        seen[host] += 1
    return places


def choose_device(wanted: str, local_rank: int) -> torch.device:
    count = 0 if wanted == "cpu" else torch.cuda.device_count()
    if count and torch.cuda.is_available():
        device = torch.device("cuda", local_rank % count)
        torch.cuda.set_device(device)
        return device
    if wanted == "cuda":
        raise Refusal(
            f'device = "cuda", but torch sees no GPU on {socket.gethostname()} (CUDA_VISIBLE_DEVICES is '
            f'{os.environ.get("CUDA_VISIBLE_DEVICES", "not set")!r}). Ask for a GPU, or set device = "cpu".'
        )
    if wanted != "cpu" and (warning := gpus.doubt_of_the_driver()):
        say(warning)
    return torch.device("cpu")


def use_threads(configured: int | None, share: int) -> int:
    """An explicit setting wins over OMP_NUM_THREADS, which wins over the rank's share."""
    from_environment = os.environ.get("OMP_NUM_THREADS", "")
    threads = configured or (int(from_environment) if from_environment.isdecimal() else 0) or share
    torch.set_num_threads(threads)
    _pools().limit(limits=threads, user_api="blas")
    return threads


@functools.cache
def _pools() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController()
