"""Several runs in one launch. After each, rank 0 waits to hear whether the sites' script begins another."""

from collections.abc import Callable

from mpi4py import MPI

from mpifgm.errors import FAILED
from mpifgm.messages import COORDINATOR
from mpifgm.runtime.node import say
from mpifgm.transport.mpi import MpiTransport


class Series:
    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm, self._transport, self._ended = comm, MpiTransport(comm), False

    def another_is_wanted(self, lost: set[int]) -> bool:
        transport, wishes = self._transport, dict[int, bool]()
        while set(range(1, transport.size)) - lost - transport.lost - wishes.keys():
            transport.wait(1)
            if arrival := transport.receive():
                wishes[arrival[0]] = bool(arrival[1])
        if any(wishes.values()) and sum(wishes.values()) < transport.size - 1:
            say("only some sites began another mpifgm.join(). Every site must enter each block.")
            transport.abort(FAILED)
        return any(wishes.values())

    def ask_for_another(self) -> MPI.Intracomm:
        self._transport.send(COORDINATOR, bytearray(1))
        self._transport.flush(60)
        return self._comm

    def end(self) -> None:
        if not self._ended:
            self._ended = True
            self._transport.send(COORDINATOR, bytearray())
            self._transport.flush(60)

    def before_finalizing(self, function: Callable[[], None]) -> None:
        """For a script that calls MPI.Finalize itself, which first deletes the attributes of COMM_SELF."""
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: function()), None)
