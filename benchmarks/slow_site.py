"""A LeNet that takes ten times as long over each batch at site 4."""

import time

from mpi4py import MPI

from mpifgm.learning.models import LeNet

SLOWDOWN = 10


def lenet() -> LeNet:
    model, woke = LeNet(), []

    def dawdle(*_: object) -> None:
        if woke:
            time.sleep((SLOWDOWN - 1) * min(0.2, time.monotonic() - woke.pop()))  # the cap leaves out waits
        woke.append(time.monotonic())

    if MPI.COMM_WORLD.Get_rank() == 4:
        model.register_forward_pre_hook(dawdle)
    return model
