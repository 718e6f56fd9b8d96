"""Run by tests/test_mpi.py, on three ranks."""

import time

import contract
import numpy as np
import pytest
from mpi4py import MPI

from mpifgm.transport.mpi import MpiTransport

pytestmark = pytest.mark.mpi(min_size=3)


def receive(transport):
    while not (arrival := transport.receive()):
        transport.wait(1)
    return arrival


@pytest.mark.parametrize("options", [{}, {"chunk": 1000}, {"synchronous": True}])
def test_frames_arrive_whole_and_in_order(options):
    transport = MpiTransport(**options)
    for _ in contract.everyone_sends_at_once(transport):
        transport.wait(0.01)
    transport.close()


def test_a_frame_of_over_2_gib_arrives_intact():
    transport, size = MpiTransport(), 2**31 + 4096
    if transport.rank == 1:
        frame = bytearray(size)
        np.frombuffer(frame, "i8")[::512] = np.arange(size // 4096)
        transport.send(2, frame)
    elif transport.rank == 2:
        assert np.array_equal(np.frombuffer(receive(transport)[1], "i8")[::512], np.arange(size // 4096))
    transport.close()


def test_waiting_does_not_spin_and_the_users_messages_are_left_alone():
    transport, world = MpiTransport(), MPI.COMM_WORLD
    request = world.Isend(b"mine", (transport.rank + 1) % transport.size, 0)
    used = time.process_time()
    transport.wait(3)
    assert time.process_time() - used < 0.3 and transport.receive() is None
    world.Recv(mine := bytearray(4), tag=0)
    request.Wait()
    assert mine == b"mine"
    transport.close()


def test_a_large_frame_shows_progress_before_it_is_whole():
    transport = MpiTransport()
    if transport.rank == 1:
        transport.send(2, bytearray(4 << 20))
    elif transport.rank == 2:
        assert len(receive(transport)[1]) == 4 << 20 and transport.pieces_from[1] >= 16
    transport.close()


def test_the_buffer_of_a_send_to_a_lost_peer_is_kept_while_mpi_holds_it():
    transport, world = MpiTransport(synchronous=True), MPI.COMM_WORLD
    if transport.rank == 1:
        transport.send(2, frame := bytearray(b"late"))
        transport.lost.add(2)
        assert not transport.pump()
        with pytest.raises(BufferError):
            frame.clear()
    world.Barrier()
    if transport.rank == 2:
        assert receive(transport) == (1, b"late")
    world.Barrier()
    transport.lost.clear()
    transport.close()
