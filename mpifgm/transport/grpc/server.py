"""The coordinator's end. A stream is refused before any of it is read, unless it shows a valid invitation."""

import contextlib
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import grpc

from mpifgm.errors import FOLDER_MOVED, ProtocolError, Refusal, RunError
from mpifgm.transport.base import Fault
from mpifgm.transport.grpc.conduit import METHOD, OPTIONS, Conduit, End
from mpifgm.transport.invitations import MOST_SITES, Invitations

_OPENING_FRAME = 64 << 20  # until the model is known; a table's categories are the largest part
_MOST_WAITING = 64  # frames of one site that the rank has not taken; then its stream is left unread
_BACKLOG_FRAMES = 8  # of the largest size, which a site may leave unread
_CLOSING_SECONDS = 1.0  # in which a stream that has just broken is seen to have
_SERVER_OPTIONS = OPTIONS | {"grpc.so_reuseport": 0, "grpc.server_handshake_timeout_ms": 20_000}


@dataclass
class _Session:
    """One life of a site: from when it dials in until either side gives up."""

    name: str
    token: str
    conduit: Conduit
    fault: str | None = None
    over: bool = False


class Server(End):
    def __init__(self, invitations: Invitations, address: str) -> None:
        super().__init__(0, len(invitations.all()) + 1)
        self._invitations, self._sessions = invitations, dict[int, _Session]()
        self._largest_frame = _OPENING_FRAME
        self._entering = threading.Lock()
        service, method = METHOD[1:].split("/")
        talk = grpc.stream_stream_rpc_method_handler(self._talk)
        handler = grpc.method_handlers_generic_handler(service, {method: talk})
        threads = ThreadPoolExecutor(2 * MOST_SITES, "mpifgm-stream")
        self._server = grpc.server(threads, [handler], options=list(_SERVER_OPTIONS.items()))
        try:
            self.port = self._server.add_secure_port(address, grpc.ssl_server_credentials([invitations.identity()]))
        except RuntimeError as error:
            raise Refusal(
                f"Cannot listen on {address}. Give --listen an address of this host, and a free port."
            ) from error
        self._server.start()

    def names(self) -> dict[int, str]:
        self._check_the_folder()
        return {site: invitee.name for site, invitee in self._invitations.all().items()}

    def limit_frames(self, size: int) -> None:
        self._largest_frame = size
        for session in list(self._sessions.values()):
            session.conduit.largest_frame = size

    def trouble(self, site: int, patience: float) -> Fault | None:
        session = self._sessions.get(site)
        if not session or session.conduit is not self._conduits.get(site):
            return None
        broken_at = session.conduit.broken_at
        if not self._invitations.admits(site, session.token):
            self._check_the_folder()
            return Fault("has had its invitation revoked")
        if session.conduit.backlog > _BACKLOG_FRAMES * self._largest_frame:
            return Fault("does not keep up with what it is sent", may_return=True)
        if session.fault:
            return Fault(session.fault, is_its_fault=True)
        is_gone = broken_at and time.monotonic() - broken_at > patience
        return Fault("is disconnected", may_return=True) if is_gone else None

    def hang_up(self, site: int) -> None:
        """What has been sent still goes, if it can. The site may dial again, as a new session."""
        if conduit := self._conduits.pop(site, None):
            conduit.close()
            self._sessions[site].over |= self._sessions[site].conduit is conduit

    def close(self) -> None:
        self.flush(60)
        for site in list(self._conduits):
            self.hang_up(site)
        self._server.stop(_CLOSING_SECONDS).wait()

    def _check_the_folder(self) -> None:
        if not self._invitations.are_in_place:
            raise RunError(FOLDER_MOVED.format(self._invitations.out))

    def _talk(self, packets: Iterator[bytes], context: Any) -> Iterator[bytes]:
        site, session, stream = self._enter(dict(context.invocation_metadata()), context)
        if not context.add_callback(lambda: session.conduit.detach(stream)):
            session.conduit.detach(stream)
        threading.Thread(target=self._read, args=[site, session, stream, packets], daemon=True).start()
        yield from session.conduit.packets(stream)

    def _enter(self, claims: dict[str, str], context: Any) -> tuple[int, _Session, int]:
        site, received = (_number(claims.get(key, "")) for key in ("site", "received"))
        token, name = claims.get("token", ""), claims.get("session", "")
        if not self._invitations.are_in_place:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the coordinator's folder has been moved")
        if not self._invitations.admits(site, token):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "its invitation is not known, or has been revoked")
        if self._is_taken(site, name):
            time.sleep(_CLOSING_SECONDS)
        with self._entering:
            if self._is_taken(site, name):
                context.abort(grpc.StatusCode.ALREADY_EXISTS, "its invitation is in use by another site")
            session = self._sessions.get(site)
            if not session or session.name != name or session.over:
                if claims.get("resumes") or (session and session.name == name):
                    context.abort(grpc.StatusCode.ABORTED, "that session is over")
                session = self._sessions[site] = _Session(name, token, Conduit(self._largest_frame))
                self._arrived(site, session.conduit, bytearray())
            try:
                return site, session, session.conduit.attach(received)
            except ProtocolError as error:
                return context.abort(grpc.StatusCode.ABORTED, str(error))

    def _is_taken(self, site: int, name: str) -> bool:
        session = self._sessions.get(site)
        return bool(session and session.name != name and not (session.over or session.conduit.broken_at))

    def _read(self, site: int, session: _Session, stream: int, packets: Iterator[bytes]) -> None:
        with contextlib.suppress(grpc.RpcError):
            for packet in packets:
                self.pieces_from[site] += 1
                try:
                    frame = session.conduit.take(packet, stream)
                except ProtocolError as error:
                    session.fault = f"sent what cannot be taken ({error})"
                    return
                if frame:
                    self._arrived(site, session.conduit, frame)
                    with self._changed:
                        self._changed.wait_for(lambda: session.over or self._has_room(site, len(frame)))  # noqa: B023

    def _has_room(self, site: int, latest: int) -> bool:
        waiting = [len(frame) for sender, _, frame in self._inbox if sender == site]
        return len(waiting) < _MOST_WAITING and sum(waiting) - latest < self._largest_frame


def _number(text: str) -> int:
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 20 else 0
