"""Which GPU, and how many cores, each rank gets.

CUDA reads CUDA_VISIBLE_DEVICES once, when its driver starts. A CUDA-aware MPI starts the driver in MPI_Init, and
`torch.cuda.is_available()` does too. A later change to the variable does nothing, except to mislead torch's count.
"""

import ctypes
import functools
import os
import socket
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import threadpoolctl
import torch

from mpifgm.errors import Refusal
from mpifgm.records.live import say
from mpifgm.runtime.messages import Arrival

_LOCAL_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
_SUCCESS = 0
_DEVICES = Path("/dev")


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
    if wanted != "cpu" and (warning := doubt_of_the_driver()):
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


def hide_others(rank: int, ranks_per_site: int) -> None:
    """This is for libraries that take the first GPU that they see, or all of them. Call it before MPI starts."""
    local_rank = next((int(os.environ[name]) for name in _LOCAL_RANKS if name in os.environ), None)
    if not rank or local_rank is None or torch.cuda.device_count() < 2 or driver_has_started():
        return
    position = local_rank - 1 if rank == local_rank else local_rank  # On the first host, rank 0 takes no GPU.
    show_only(position - position % ranks_per_site, ranks_per_site)


def count_gpus() -> int:
    """Unlike torch's own count, it never falls back on starting CUDA."""
    return torch.cuda.device_count() if torch.version.hip else max(0, torch.cuda._device_count_nvml())


def show_only(first: int, wanted: int) -> None:
    """The numbers go round the GPUs that are visible now."""
    present = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(present)))).split(",")
    own = (visible[(first + number) % present] for number in range(min(wanted, present)))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(own)


def doubt_of_the_driver() -> str | None:
    """A warning, if this host has an NVIDIA GPU that nobody has hidden, and torch cannot use it."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or "SLURM_JOB_ID" in os.environ
    if is_hidden or not any(_DEVICES.glob("nvidia[0-9]*")) or torch.cuda.is_available():
        return None
    return (
        f"warning: {socket.gethostname()} has a GPU that torch cannot use, so it trains on its CPU. Run nvidia-smi "
        "there, and check that torch was built for its driver"
    )


def driver_has_started() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return torch.cuda.is_initialized()
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _SUCCESS


def uuid_of(device: torch.device) -> str:
    """It is empty for anything but a GPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def sharers(uuids: Mapping[int, str]) -> list[list[int]]:
    """The groups of ranks that are on one GPU."""
    groups: dict[str, list[int]] = {}
    for rank, uuid in sorted(uuids.items()):
        groups.setdefault(uuid, []).append(rank)
    return [ranks for uuid, ranks in groups.items() if uuid and len(ranks) > 1]
