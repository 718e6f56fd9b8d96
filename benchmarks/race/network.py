"""Two hosts made of network namespaces, and a link between them that has a rate and a delay. It needs root.

The kernel limits the rate in each direction. Not every kernel has netem, so threads here hold each packet back. A fast
link has large packets, which keeps those threads from taking a core away from the training.
"""

import contextlib
import fcntl
import os
import queue
import select
import struct
import subprocess
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

ADDRESSES, DEVICE = ("10.0.0.1", "10.0.0.2"), "wan"
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_SMALLEST_PACKET, _LARGEST_PACKET = 1500, 60_000


class Link(NamedTuple):
    megabits: float  # It carries this many a second in each direction, and zero means that it has no limit.
    round_trip: float = 0.0

    def __str__(self) -> str:
        return f"{self.megabits:g} Mbit/s" if self.megabits else "no limit"

    @property
    def packet(self) -> int:
        """The bytes that it carries in a millisecond, within what IP allows."""
        return int(min(_LARGEST_PACKET, max(_SMALLEST_PACKET, self.megabits * 125))) if self.megabits else 60_000


UNLIMITED = Link(0)


class Hosts:
    def __init__(self) -> None:
        self.names = [f"race-{os.getpid()}-{number}" for number in range(2)]

    def on(self, host: int) -> list[str]:
        """The words that come before a command that is to run there."""
        return ["ip", "netns", "exec", self.names[host]]

    def limit(self, link: Link) -> None:
        for name in self.names:
            bucket = f"rate {link.megabits}mbit burst {3 * link.packet} limit 64mb"
            _run(f"tc -n {name} qdisc replace dev {DEVICE} root tbf {bucket}")

    def bytes_sent(self) -> int:
        """By the host that has sent more, with headers."""
        counter = f"/sys/class/net/{DEVICE}/statistics/tx_bytes"
        return max(int(subprocess.check_output([*self.on(host), "cat", counter])) for host in range(2))


@contextlib.contextmanager
def two_hosts(link: Link) -> Iterator[Hosts]:
    hosts = Hosts()
    with contextlib.ExitStack() as exits:
        for name in hosts.names:
            _run(f"ip netns add {name}")
            exits.callback(_run, f"ip netns delete {name}")
        if link.megabits:
            ends = [exits.enter_context(_tunnel(name)) for name in hosts.names]
            exits.enter_context(_delayed(*ends, link.round_trip / 2))
            exits.enter_context(_delayed(*reversed(ends), link.round_trip / 2))
            hosts.limit(link)
        else:
            _run(f"ip link add {DEVICE} netns {hosts.names[0]} type veth peer {DEVICE} netns {hosts.names[1]}")
        for name, address in zip(hosts.names, ADDRESSES, strict=True):
            _run(f"ip -n {name} address add {address}/24 dev {DEVICE}")
            _run(f"ip -n {name} link set dev {DEVICE} mtu {link.packet} up")
            _run(f"ip -n {name} link set dev lo up")
        yield hosts


@contextlib.contextmanager
def _tunnel(host: str) -> Iterator[int]:
    with open("/dev/net/tun", "r+b", buffering=0) as end:  # noqa: PTH123
        fcntl.ioctl(end, _TUNSETIFF, struct.pack("16sH", host.encode(), _TUN_WITHOUT_HEADER))
        _run(f"ip link set dev {host} netns {host} name {DEVICE} txqueuelen 10000")
        yield end.fileno()


@contextlib.contextmanager
def _delayed(source: int, sink: int, seconds: float) -> Iterator[None]:
    packets: queue.SimpleQueue[tuple[float, bytes] | None] = queue.SimpleQueue()
    is_over = threading.Event()

    def take() -> None:
        while not is_over.is_set():
            if select.select([source], [], [], 0.2)[0]:
                packets.put((time.monotonic() + seconds, os.read(source, _LARGEST_PACKET)))
        packets.put(None)

    def give() -> None:
        for due, packet in iter(packets.get, None):
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            with contextlib.suppress(OSError):  # The other end is not up yet.
                os.write(sink, packet)

    threads = [threading.Thread(target=job) for job in (take, give)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        is_over.set()
        for thread in threads:
            thread.join()


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)
