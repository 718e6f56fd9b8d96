"""A TCP relay on this host, which can cut its connections."""

import contextlib
import socket
import threading


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Relay:
    """With `cut_every`, each connection breaks once it has carried that many bytes one way."""

    def __init__(self, to_port, cut_every=float("inf")):
        self._listener, self._to_port, self._cut_every = socket.create_server(("127.0.0.1", 0)), to_port, cut_every
        self.port, self.cuts = self._listener.getsockname()[1], 0
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            near = self._listener.accept()[0]
            try:
                far = socket.create_connection(("127.0.0.1", self._to_port))
            except OSError:
                near.close()
                continue
            for ends in ((near, far), (far, near)):
                ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target):
        carried = 0
        with contextlib.suppress(OSError):
            while carried < self._cut_every and (data := source.recv(1 << 14)):
                carried += len(data)
                target.sendall(data)
        self.cuts += carried >= self._cut_every
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
