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
def test_f15_the_contract(options):
    transport = MpiTransport(**options)
    for _ in contract.everyone_sends_at_once(transport):
        transport.wait(0.01)
    transport.close()


def test_f15_a_frame_of_over_2_gib():
    transport, size = MpiTransport(), 2**31 + 4096
    if transport.rank == 1:
        frame = bytearray(size)
        np.frombuffer(frame, "i8")[::512] = np.arange(size // 4096)
        transport.send(2, frame)
    elif transport.rank == 2:
        assert np.array_equal(np.frombuffer(receive(transport)[1], "i8")[::512], np.arange(size // 4096))
    transport.close()


def test_f3_waiting_does_not_spin_and_the_users_messages_are_left_alone():
    transport, world = MpiTransport(), MPI.COMM_WORLD
    request = world.Isend(b"mine", (transport.rank + 1) % transport.size, 0)
    used = time.process_time()
    transport.wait(10)
    assert time.process_time() - used < 1.0 and transport.receive() is None
    world.Recv(mine := bytearray(4), tag=0)
    request.Wait()
    assert mine == b"mine"
    transport.close()
