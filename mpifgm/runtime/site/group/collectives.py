"""A site's ranks, on torch.distributed. The default group is the user's; what we say goes over Gloo groups of ours."""

import contextlib
import copy
import os
import socket
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import psutil
import torch
from torch import distributed

from mpifgm import serial
from mpifgm.errors import FAILED, FINISHED, RunError
from mpifgm.records.live import say
from mpifgm.runtime import placement

_LONGEST_TEXT = 1000
_ANSWER_SECONDS = 2.0
LEADER = 0
_FOREVER = timedelta(days=365)  # a member waits for as long as its site does; the watchdog notices a death
_OPENING = 256  # bytes, in which most commands fit with their length
_MIRRORED_AT_ONCE = 32 << 20


class ExitNotice(NamedTuple):
    rank: int
    exit_status: int
    text: str | None  # None if the rank has died


class Watchdog:
    """How a site's ranks learn that one of them has failed or died, even while they are inside a collective.

    Each side of a pair waits, on a thread of its own, for the other's last word. A death closes the connection instead.
    """

    def __init__(self, group: Any) -> None:
        self._group = group
        self._peers = [0] if group.rank() else range(1, group.size())
        self._threads: list[threading.Thread] = []
        self.is_held = False
        self._heard = threading.Event()
        self._bad_news: ExitNotice | None = None
        self.on_bad_news: Callable[[ExitNotice], None] = lambda word: None

    def hold(self) -> None:
        """For one run."""
        if not self.is_held:
            self.is_held = True
            self._threads = [threading.Thread(target=self._listen, args=[peer], daemon=True) for peer in self._peers]
            for thread in self._threads:
                thread.start()

    def bad_news(self, seconds: float | None = 0) -> ExitNotice | None:
        self._heard.wait(seconds)
        return self._bad_news

    def let_go(self, exit_status: int = FINISHED, text: str = "") -> None:
        if not self.is_held:
            return
        self.is_held = False
        word = bytearray([exit_status]) + text.encode()[:_LONGEST_TEXT].ljust(_LONGEST_TEXT, b"\0")
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):  # that one has died
                distributed.send(torch.frombuffer(word, dtype=torch.uint8), peer, self._group)
        for thread in set(self._threads) - {threading.current_thread()}:  # one that wakes as Python exits aborts it
            thread.join(None if exit_status == FINISHED else _ANSWER_SECONDS)

    def _listen(self, peer: int) -> None:
        frame = bytearray(1 + _LONGEST_TEXT)
        try:
            distributed.recv(torch.frombuffer(frame, dtype=torch.uint8), peer, self._group)
            word = ExitNotice(peer, frame[0], frame[1:].rstrip(b"\0").decode(errors="replace"))
        except RuntimeError:
            word = ExitNotice(peer, FAILED, None)
        if word.exit_status != FINISHED:
            self._bad_news = self._bad_news or word
            self._heard.set()
            self.on_bad_news(word)


class RankInfo(NamedTuple):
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
    gpu: int  # This is its number among the GPUs that it sees.
    threads: int

    def dialling(self, site: int) -> "RankInfo":
        """Ranks at different sites know nothing of each other, so their logs are numbered by the site."""
        return self._replace(site=site, number=1000 * site + self.rank if self.rank else site)


class Agenda(NamedTuple):
    """Summed over the ranks during a batch, and read after it."""

    meet: float = 0
    stop: float = 0
    signal: float = 0
    drift_norm2: float = 0
    ended: float = 0  # This counts the ranks whose loops have ended.


def open_store(info: RankInfo, port: int = 0) -> tuple[distributed.Store, str, int]:
    """The leader's rendezvous, with its address."""
    host, listener = socket.gethostname(), None
    if info.local_ranks == info.ranks:  # Left to itself, torch listens on every interface, whatever the address.
        loopback = socket.create_server(("127.0.0.1", port))
        (host, port), listener = loopback.getsockname(), loopback.detach()
    store = distributed.TCPStore(host, port, info.ranks, True, wait_for_workers=False, master_listen_fd=listener)
    return store, host, store.port


def start_default_group(info: RankInfo, device: torch.device, host: str, port: int, store: Any = None) -> None:
    """As under torchrun, with the site for the world."""
    variables = {"MASTER_ADDR": host, "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": f"site-{info.site}"}
    variables |= {"RANK": info.rank, "WORLD_SIZE": info.ranks, "GROUP_RANK": info.rank // info.local_ranks}
    variables |= {"LOCAL_RANK": info.local_rank, "LOCAL_WORLD_SIZE": info.local_ranks}
    os.environ.update({name: str(value) for name, value in variables.items()})
    if info.local_ranks == info.ranks and "lo" in psutil.net_if_addrs():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    init_group(info, device, store or distributed.TCPStore(host, port, info.ranks))


def init_group(info: RankInfo, device: torch.device, store: Any) -> None:
    backend = backend_for(info.rank, info.ranks, device, store)
    distributed.init_process_group(backend, store=store, rank=info.rank, world_size=info.ranks)


def start_alone(site: int, device: torch.device) -> RankInfo:
    """A group of one, so that a script's DDP works unchanged."""
    info = RankInfo(site, site, 0, 1, 0, 1, site, 0, 1, 0, torch.get_num_threads())
    if not distributed.is_initialized():
        store, host, port = open_store(info)
        start_default_group(info, device, host, port, store)
    return info


def backend_for(rank: int, ranks: int, device: torch.device, store: Any) -> str:
    """NCCL refuses ranks that share a GPU. Under Slurm each may see only its own, so they compare UUIDs."""
    store.set(f"mpifgm-gpu-{rank}", placement.uuid_of(device) or "none")
    uuids = [store.get(f"mpifgm-gpu-{other}").decode() for other in range(ranks)]
    if "none" not in uuids and len(set(uuids)) == ranks:
        return "cpu:gloo,cuda:nccl"
    if set(uuids) != {"none"} and not rank:
        say("warning: a site lacks a GPU for each of its ranks, so its gradients go over Gloo, which is slow")
    return "gloo"


class SiteGroup:
    """Between two batches the ranks may *meet*: the members then do what the leader tells them, until it adjourns."""

    def __init__(self, info: RankInfo) -> None:
        self.info, self.rank, self.size = info, info.rank, info.ranks
        self._group: Any = distributed.new_group(backend="gloo", timeout=_FOREVER)
        self.watchdog = Watchdog(distributed.new_group(backend="gloo", timeout=_FOREVER))
        self.fast: Any = distributed.group.WORLD  # It is the default group, until `mpifgm launch` puts another there.
        self._agenda = Agenda(meet=1)
        self._summing: tuple[Any, torch.Tensor] | None = None

    def sibling(self) -> "SiteGroup":
        """The same ranks, for another thread to talk among."""
        sibling = copy.copy(self)
        sibling._group = distributed.new_group(backend="gloo", timeout=_FOREVER)
        return sibling

    @property
    def agenda(self) -> Agenda:
        """Its sum began a batch ago, so there is no waiting for it."""
        if self._finish_sum() and self._agenda.meet:
            self._call_the_roll(has_ended=False)
        return self._agenda

    def propose(self, agenda: Agenda) -> None:
        values = torch.tensor(agenda, dtype=torch.float64, device="cpu")
        self._summing = distributed.all_reduce(values, group=self._group, async_op=True), values

    def convene(self) -> None:
        """The loop has ended, or has yet to begin. Every rank knows that to be a meeting."""
        if self._finish_sum():
            self._call_the_roll(has_ended=True)
        self._agenda = self._agenda._replace(meet=1)

    def _finish_sum(self) -> bool:
        """False if none was under way."""
        if not self._summing:
            return False
        (work, values), self._summing = self._summing, None
        work.wait()
        self._agenda = Agenda(*values.tolist())
        return True

    def _call_the_roll(self, has_ended: bool) -> None:
        """A rank that goes on to another batch answers with its next proposal, which has the same shape."""
        ended = Agenda(*self.add(Agenda(ended=has_ended))).ended
        if 0 < ended < self.size:
            raise RunError(
                f"the loop has ended at {ended:.0f} of its site's {self.size} ranks, while the others have another "
                "batch. Give every rank of a site the same number, as DistributedSampler does."
            )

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
        found = []
        for member in range(1, self.size):
            distributed.recv(_tensor(length := bytearray(8)), member, self._group)
            distributed.recv(_tensor(frame := bytearray(int.from_bytes(length))), member, self._group)
            found.append(serial.loads(frame))
        return found

    def answer(self, value: Any) -> None:
        frame = serial.dumps(value)
        for part in (bytearray(len(frame).to_bytes(8)), frame):
            distributed.send(_tensor(part), LEADER, self._group)

    def mirror(self, tensors: list[torch.Tensor]) -> None:
        """Gives every rank the leader's values, over the site's fast link, as DDP does at its start."""
        if tensors:
            distributed._broadcast_coalesced(self.fast, tensors, _MIRRORED_AT_ONCE, LEADER)

    def _broadcast(self, frame: bytes | bytearray) -> bytearray:
        frame = frame if isinstance(frame, bytearray) else bytearray(frame)
        distributed.broadcast(_tensor(frame), LEADER, self._group)
        return frame


def _tensor(frame: bytearray) -> torch.Tensor:
    return torch.frombuffer(frame, dtype=torch.uint8)
