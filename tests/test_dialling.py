"""The gRPC transport and its invitations, in one process."""

import contextlib
import os
import socket
import stat
import time

import contract
import grpc
import pytest
from relay import Relay, free_port
from support import TESTS, wait_until

import mpifgm
from mpifgm.messages import Send
from mpifgm.runtime import messages
from mpifgm.runtime.site.dialling import DiallingNode
from mpifgm.transport.base import instant_network
from mpifgm.transport.grpc.client import Client
from mpifgm.transport.grpc.conduit import METHOD
from mpifgm.transport.grpc.server import Server
from mpifgm.transport.invitations import CERTIFIED_NAME, Invitation, Invitations
from mpifgm.transport.wire import Wire


class Run:
    def __init__(self, out, exits, cut_every=None):
        self.port, self.invitations, self._exits = free_port(), Invitations(out), exits
        self.relay = cut_every and Relay(self.port, cut_every)
        address = f"127.0.0.1:{self.relay.port if self.relay else self.port}"
        self.given = [self.invitations.give(name, address) for name in "ab"]
        self.server = Server(self.invitations, f"127.0.0.1:{self.port}")
        exits.callback(self.server.close)

    def dial(self, invitation):
        client = Client(invitation, print)
        self._exits.callback(client.close)
        return client

    def admitted(self, invitation):
        client = self.dial(invitation)
        assert wait_until(self.server.receive) == (invitation.site, b"")
        return client


@pytest.fixture
def serving(tmp_path):
    with contextlib.ExitStack() as exits:
        yield lambda name="run", **options: Run(tmp_path / name, exits, **options)


@pytest.mark.parametrize("cut_every", [None, 150_000], ids=["steady", "with connections that break"])
def test_the_transport_contract(serving, cut_every):
    run = serving(cut_every=cut_every)
    clients, wire = [run.dial(invitation) for invitation in run.given], Wire(run.server, messages.ALL)
    heard = []
    wait_until(lambda: heard.extend(wire.receive()) or len(heard) == 2)
    parts = [contract.everyone_sends_at_once(client, [0]) for client in clients]
    parts.append(contract.everyone_sends_at_once(run.server, [1, 2], wire))
    while parts:
        parts = [part for part in parts if next(part, "done") != "done"]
        time.sleep(0.005)
    assert not cut_every or run.relay.cuts > 8


def refusal_of(client):
    with pytest.raises(mpifgm.Refusal) as refusal:
        wait_until(client.receive, 20)
    return str(refusal.value)


def test_unregistered_are_refused_and_the_site_that_is_there_is_undisturbed(serving):
    run, other = serving(), serving("other")
    first, second = run.given
    client = run.admitted(first)
    run.invitations.revoke("B")
    assert "revoked" in refusal_of(run.dial(second))
    assert "not known" in refusal_of(run.dial(first.model_copy(update={"token": "guess"})))
    assert "in use by another site" in refusal_of(run.dial(first))
    assert "another run, or an impostor" in refusal_of(
        run.dial(other.given[0].model_copy(update={"address": first.address}))
    )
    trust = grpc.ssl_channel_credentials(first.certificate.encode())
    options = [("grpc.ssl_target_name_override", CERTIFIED_NAME)]
    with grpc.secure_channel(first.address, trust, options) as channel, pytest.raises(grpc.RpcError, match="UNAUTH"):
        next(channel.stream_stream(METHOD)(iter([b"hello"])))
    with grpc.insecure_channel(first.address) as channel, pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        next(channel.stream_stream(METHOD)(iter([b"hello"]), metadata=[("site", "1"), ("token", first.token)]))
    with socket.create_connection(("127.0.0.1", run.port)), socket.create_connection(("127.0.0.1", run.port)) as noisy:
        noisy.sendall(os.urandom(5000))
        client.send(0, bytearray(b"still here"))
        assert wait_until(run.server.receive) == (1, b"still here") and not run.server.trouble(1, 0)


def test_a_frame_above_the_limit_is_not_taken_in(serving):
    run = serving()
    client = run.admitted(run.given[0])
    run.server.limit_frames(100_000)
    client.send(0, bytearray(200_000))
    assert "above the 100,000 bytes" in wait_until(lambda: run.server.trouble(1, 60)).why and not run.server.receive()
    run.server.hang_up(1)
    assert wait_until(client.receive) == (0, b"")


def test_secrets_are_their_owners_alone_and_the_run_keeps_no_credential(out):
    invitation = Invitations(out).give("a", "localhost:1")
    for path in (out / "invitations", *(out / "invitations").iterdir()):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077
        assert path.is_dir() or invitation.token not in path.read_text()
    assert invitation.token not in repr(invitation) and "PRIVATE" not in invitation.toml()


def test_an_invitation_survives_a_mail_program_and_a_damaged_one_is_named(out, tmp_path):
    invitation, path = Invitations(out).give("a", "localhost:1"), tmp_path / "a.invite"
    path.write_bytes(("\ufeff" + invitation.toml() + "\n").replace("\n", "\r\n").encode())
    assert Invitation.read(path) == invitation
    path.write_text(invitation.toml()[:-200])
    with pytest.raises(mpifgm.Refusal, match="not a whole invitation") as refusal:
        Invitation.read(path)
    assert invitation.token not in str(refusal.value)


def test_a_name_is_invited_once_and_gets_its_number_back_after_a_revocation(out):
    invitations = Invitations(out)
    old = [invitations.give(name, "localhost:1") for name in "ab"][0]
    with pytest.raises(mpifgm.Refusal, match="has an invitation already"):
        invitations.give("A", "localhost:1")
    invitations.revoke("a")
    new = invitations.give("a", "localhost:1")
    assert new.site == 1 and invitations.admits(1, new.token) and not invitations.admits(1, old.token)


def test_an_invitation_of_format_1_still_opens():
    invitation = Invitation.read(TESTS / "samples/invitations/format-1.invite")
    assert (invitation.name, invitation.site, invitation.address) == ("north", 1, "127.0.0.1:7700")


def test_a_coordinator_cannot_choose_the_folder_of_a_site_that_dials_in():
    hub, site = instant_network(2)
    Wire(hub, messages.ALL).send([Send(1, messages.Placement(0, 1, None, "/etc", 1, ""))])
    with pytest.raises(StopIteration) as arrived:
        next(DiallingNode(site, "a run").arrive())
    assert arrived.value.value.default_out == "runs/site"
