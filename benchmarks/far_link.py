"""far_link.py HOST:PORT COMMAND...: runs COMMAND in a network namespace of its own, far from that address.

Its only way out is a relay, which passes 10 Mbit/s each way and takes 50 ms. Needs root, and iproute2.
"""

import asyncio
import ctypes
import os
import subprocess
import sys
import threading
import time
from functools import partial
from socket import create_connection, create_server, socket

BYTES_A_SECOND, DELAY = 10e6 / 8 / 1.05, 0.05  # less the packets' headers
NEW_NETWORK = 0x40000000


async def carry(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    loop, free_at = asyncio.get_running_loop(), 0.0
    while data := await source.read(4096):
        free_at = max(free_at, time.monotonic()) + len(data) / BYTES_A_SECOND
        loop.call_at(free_at + DELAY, target.write, data)
    loop.call_at(max(free_at, time.monotonic()) + 2 * DELAY, target.close)


async def relay(listener: socket, address: tuple[str, int]) -> None:
    async def connected(*near: object) -> None:
        try:
            far = await asyncio.open_connection(sock=create_connection(address))
            await asyncio.gather(carry(near[0], far[1]), carry(far[0], near[1]))
        except OSError:
            near[1].close()

    await (await asyncio.start_server(connected, sock=listener)).serve_forever()


def main(address: tuple[str, int], command: list[str]) -> int:
    """A namespace belongs to a thread, so the relay's stays outside, with a socket that listens inside."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    if ctypes.CDLL(None, use_errno=True).unshare(NEW_NETWORK):
        sys.exit(f"Cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
    subprocess.run(["ip", "link", "set", "dev", "lo", "up"], check=True)
    loop.call_soon_threadsafe(partial(loop.create_task, relay(create_server(address), address)))
    return subprocess.call(command)


if __name__ == "__main__":
    host, port = sys.argv[1].split(":")
    sys.exit(main((host, int(port)), sys.argv[2:]))
