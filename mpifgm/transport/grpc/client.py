"""A site's end. It dials until it gets through, and again whenever the stream breaks."""

import os
import queue
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from mpifgm.errors import ProtocolError, Refusal, RunError
from mpifgm.messages import COORDINATOR
from mpifgm.transport.grpc.conduit import METHOD, OPTIONS, Conduit, End, header_of
from mpifgm.transport.invitations import Invitation

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_MENDING_SECONDS = 1.0
_WORTH_SAYING = 5.0  # seconds without the coordinator
_REMEDIES = {
    grpc.StatusCode.UNAUTHENTICATED: "Ask for a new one.",
    grpc.StatusCode.ALREADY_EXISTS: "Each site needs its own; if that one has just died, try again in a minute.",
}


_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")


def _cause_of(error: Any) -> str:
    """A proxy's address may hold a password, so only its variable is named."""
    cause = re.sub(r"^failed to connect to all addresses; last error: (\w+: )?", "", error.details() or "")
    cause = "".join(filter(str.isprintable, cause))[:200] or error.code().name.lower()
    if proxy := next((name for name in _PROXY_VARIABLES if os.environ.get(name)), None):
        return f"{cause}; gRPC goes through the proxy in {proxy}, unless no_proxy lists the coordinator's host"
    return cause


class Client(End):
    def __init__(self, invitation: Invitation, say: Callable[[str], None]) -> None:
        super().__init__(invitation.site, invitation.site + 1)
        self.patience: Callable[[], float] = lambda: float("inf")  # seconds without the coordinator
        self._invitation, self._say = invitation, say
        self._server_name, self._cause = invitation.server_name, "it does not answer"
        self._fault: Exception | None = None
        self._closed, self._is_closing = threading.Event(), False
        self._call: Any = None
        self._begin_session()
        self._conduits[COORDINATOR] = self._conduit
        self._thread = threading.Thread(target=self._keep_dialling, name="mpifgm-dial", daemon=True)
        self._thread.start()

    def receive(self) -> tuple[int, bytearray] | None:
        arrival = super().receive()
        if not arrival and (fault := self._fault):
            self._fault = None
            self.lost.add(COORDINATOR)
            raise fault
        return arrival

    def close(self) -> None:
        self._is_closing = True
        self.flush(60, _MENDING_SECONDS if self._resumes else 0.0)
        self._closed.set()
        if self._call:
            self._call.cancel()
        self._thread.join(_LONGEST_PAUSE)

    def _begin_session(self) -> None:
        self._session, self._conduit, self._resumes = secrets.token_hex(8), Conduit(), False

    def _keep_dialling(self) -> None:
        pause, said, address = 0.0, False, self._invitation.dialled
        while not (self._fault or self._closed.wait(pause)):
            pieces = self.pieces_from[COORDINATOR]
            try:
                self._talk()
            except grpc.RpcError as error:
                self._learn_from(error)
            except ProtocolError as error:
                self._fault = error
            got_through = pieces != self.pieces_from[COORDINATOR]
            pause, said = (_SHORTEST_PAUSE, False) if got_through else (min(_LONGEST_PAUSE, 2 * pause + 0.01), said)
            gone = time.monotonic() - (self._conduit.broken_at or time.monotonic())
            if gone > self.patience():
                silence = f"nothing has answered at {address} for {gone:.0f} s ({self._cause})"
                self._fault = RunError(f"{silence}. Start it again later.")
            elif gone > _WORTH_SAYING and not said:
                said = True
                self._say(f"waiting for the coordinator at {address} ({self._cause})")

    def _learn_from(self, error: Any) -> None:
        address, self._cause = self._invitation.dialled, _cause_of(error)
        if error.code() is grpc.StatusCode.ABORTED and self._is_closing:
            self._closed.set()
        elif error.code() is grpc.StatusCode.ABORTED:
            self._begin_session()
            self._arrived(COORDINATOR, self._conduit, bytearray())
        elif error.code() in _REMEDIES:
            self._fault = Refusal(f"{address} refuses this site: {error.details()[:200]}. {_REMEDIES[error.code()]}")
        elif "CERTIFICATE_VERIFY_FAILED" in (error.details() or ""):
            self._fault = Refusal(
                f"The coordinator at {address} does not have the certificate in this invitation. "
                "It is another run, or an impostor: check the address, or ask for a new invitation."
            )

    def _talk(self) -> None:
        invitation, conduit = self._invitation, self._conduit
        claims = {"site": invitation.site, "token": invitation.token, "session": self._session}
        claims |= {"received": conduit.received, "resumes": "yes" * self._resumes}
        trust = grpc.ssl_channel_credentials(invitation.certificate.encode())
        options = OPTIONS | {"grpc.ssl_target_name_override": self._server_name, "grpc.use_local_subchannel_pool": 1}
        attached: queue.SimpleQueue[int] = queue.SimpleQueue()
        stream = -1

        def packets() -> Iterator[bytes]:
            yield from conduit.packets(attached.get())  # the coordinator's first packet says where to go on from

        with grpc.secure_channel(invitation.dialled, trust, list(options.items())) as channel:
            self._call = channel.stream_stream(METHOD)(packets(), metadata=[(k, str(v)) for k, v in claims.items()])
            try:
                for packet in self._call:
                    if stream < 0:
                        stream, self._resumes = conduit.attach(header_of(packet)[1]), True
                        attached.put(stream)
                    self.pieces_from[COORDINATOR] += 1
                    if frame := conduit.take(packet, stream):
                        self._arrived(COORDINATOR, conduit, frame)
            finally:
                conduit.detach(stream)
                attached.put(-1)
