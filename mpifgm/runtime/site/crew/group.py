"""A site's ranks, on torch.distributed. The default group is the user's; what we say goes over Gloo groups of ours."""

import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import psutil
import torch
from torch import distributed

from mpifgm import serial
from mpifgm.runtime.site.crew.lifeline import Lifeline

SPEAKER = 0
_FOREVER = timedelta(days=365)  # a member waits for as long as its site does; the lifeline notices a death
_OPENING = 256  # bytes, in which most commands fit with their length
_MIRRORED_AT_ONCE = 32 << 20


class Post(NamedTuple):
    """Where a process stands."""

    site: int  # from 1
    sites: int
    rank: int  # within the site
    ranks: int
    shard: int  # among all that train
    shards: int
    number: int  # in the name of its log
    local_rank: int  # among the site's ranks on this host
    local_ranks: int
    gpu: int  # among all ranks on this host
    threads: int

    def dialling(self, site: int) -> "Post":
        """Ranks at different sites know nothing of each other, so their logs are numbered by the site."""
        return self._replace(site=site, number=1000 * site + self.rank if self.rank else site)


class Agenda(NamedTuple):
    """Summed over the ranks during a batch, and read after it."""

    meet: float = 0
    stop: float = 0
    signal: float = 0
    drift_norm2: float = 0


def open_store(post: Post) -> tuple[distributed.Store, str, int]:
    """The speaker's rendezvous, with its address."""
    host = "127.0.0.1" if post.local_ranks == post.ranks else socket.gethostname()
    store = distributed.TCPStore(host, 0, post.ranks, is_master=True, wait_for_workers=False)
    return store, host, store.port


def start_default_group(post: Post, device: torch.device, host: str, port: int, store: Any = None) -> None:
    """As under torchrun, with the site for the world."""
    variables = {
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
        "RANK": post.rank,
        "WORLD_SIZE": post.ranks,
        "LOCAL_RANK": post.local_rank,
        "LOCAL_WORLD_SIZE": post.local_ranks,
        "GROUP_RANK": post.rank // post.local_ranks,
        "TORCHELASTIC_RUN_ID": f"site-{post.site}",
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    if post.local_ranks == post.ranks and "lo" in psutil.net_if_addrs():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = store or distributed.TCPStore(host, port, post.ranks)
    distributed.init_process_group(backend_for(post, device), store=store, rank=post.rank, world_size=post.ranks)


def start_alone(site: int, device: torch.device) -> Post:
    """A group of one, so that a script's DDP works unchanged."""
    post = Post(site, site, 0, 1, 0, 1, site, 0, 1, 0, torch.get_num_threads())
    if not distributed.is_initialized():
        store, host, port = open_store(post)
        start_default_group(post, device, host, port, store)
    return post


def backend_for(post: Post, device: torch.device) -> str:
    """NCCL refuses ranks that share a GPU."""
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" and torch.cuda.device_count() >= post.local_ranks else "gloo"


class Crew:
    """Between two batches the ranks may *meet*: the members then do what the speaker tells them, until it adjourns."""

    def __init__(self, post: Post) -> None:
        self.post, self.rank, self.size = post, post.rank, post.ranks
        self._group: Any = distributed.new_group(backend="gloo", timeout=_FOREVER)
        self.lifeline = Lifeline(distributed.new_group(backend="gloo", timeout=_FOREVER))
        self._agenda = Agenda(meet=1)
        self._summing: tuple[Any, torch.Tensor] | None = None

    @property
    def agenda(self) -> Agenda:
        """Its sum began a batch ago, so there is no waiting for it."""
        if self._summing:
            (work, values), self._summing = self._summing, None
            work.wait()
            self._agenda = Agenda(*values.tolist())
        return self._agenda

    def propose(self, agenda: Agenda) -> None:
        values = torch.tensor(agenda, dtype=torch.float64, device="cpu")
        self._summing = distributed.all_reduce(values, group=self._group, async_op=True), values

    def convene(self) -> None:
        """For a point that every rank knows to be a meeting."""
        self._agenda = self.agenda._replace(meet=1)

    def add(self, values: Sequence[float]) -> list[float]:
        sums = torch.tensor(values, dtype=torch.float64, device="cpu")
        distributed.all_reduce(sums, group=self._group)
        return sums.tolist()

    def tell(self, *command: Any) -> None:
        frame = serial.dumps(command)
        self._broadcast((len(frame).to_bytes(8) + frame[: _OPENING - 8]).ljust(_OPENING, b"\0"))
        if len(frame) > _OPENING - 8:
            self._broadcast(frame)

    def hear(self) -> tuple[Any, ...]:
        opening = self._broadcast(bytearray(_OPENING))
        length = int.from_bytes(opening[:8])
        return serial.loads(self._broadcast(bytearray(length)) if length > _OPENING - 8 else opening[8 : 8 + length])

    def ask(self, *command: Any) -> list[Any]:
        """Each other member's answer."""
        self.tell(*command)
        return self.answers()

    def answers(self) -> list[Any]:
        frames = []
        for member in range(1, self.size):
            distributed.recv(_tensor(length := bytearray(8)), member, self._group)
            distributed.recv(_tensor(frame := bytearray(int.from_bytes(length))), member, self._group)
            frames.append(frame)
        return list(map(serial.loads, frames))

    def answer(self, value: Any) -> None:
        frame = serial.dumps(value)
        for part in (bytearray(len(frame).to_bytes(8)), frame):
            distributed.send(_tensor(part), SPEAKER, self._group)

    def mirror(self, tensors: list[torch.Tensor]) -> None:
        """Gives every rank the speaker's values, over the site's fast link, as DDP does at its start."""
        if tensors:
            default: Any = distributed.group.WORLD
            distributed._broadcast_coalesced(default, tensors, _MIRRORED_AT_ONCE, SPEAKER)

    def _broadcast(self, frame: bytes | bytearray) -> bytearray:
        frame = frame if isinstance(frame, bytearray) else bytearray(frame)
        distributed.broadcast(_tensor(frame), SPEAKER, self._group)
        return frame


def _tensor(frame: bytearray) -> torch.Tensor:
    return torch.frombuffer(frame, dtype=torch.uint8)
