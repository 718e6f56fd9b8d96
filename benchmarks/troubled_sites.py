"""Built-in models that misbehave at one site."""

import itertools
import signal
import time

from mpi4py import MPI

from mpifgm.learning.config import ModelConfig
from mpifgm.learning.models.small import MLP, LeNet

SLOWDOWN = 10


def slow_lenet() -> LeNet:
    """Takes ten times as long over each batch at site 4."""
    model, woke = LeNet(), []

    def dawdle(*_: object) -> None:
        if woke:
            time.sleep((SLOWDOWN - 1) * min(0.2, time.monotonic() - woke.pop()))  # the cap leaves out waits
        woke.append(time.monotonic())

    if MPI.COMM_WORLD.Get_rank() == 4:
        model.register_forward_pre_hook(dawdle)
    return model


def doomed_mlp(inputs: int, outputs: int, batch: int) -> MLP:
    """Kills site 2 as it begins that batch."""
    model, begun = MLP(inputs, ModelConfig(name="mlp").width, outputs), itertools.count(1)

    def die(*_: object) -> None:
        if next(begun) == batch:
            signal.raise_signal(signal.SIGKILL)

    if MPI.COMM_WORLD.Get_rank() == 2:
        model.register_forward_pre_hook(die)
    return model
