"""Train one model on many machines while sending almost nothing.

The names in `__all__` are the public interface. They load on first use, so that importing this package
starts neither MPI nor torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mpifgm.errors import Refusal
from mpifgm.version import VERSION as __version__

if TYPE_CHECKING:
    from mpifgm.api.monitor import MpiMonitor, SimulatedMonitor
    from mpifgm.api.process import coordinate, init
    from mpifgm.api.site import join
    from mpifgm.api.trained import load
    from mpifgm.privacy.randomness import secret_generator
    from mpifgm.records.reader import Run, read_runs

__all__ = [
    "MpiMonitor", "Refusal", "Run", "SimulatedMonitor", "__version__",
    "coordinate", "init", "join", "load", "read_runs", "secret_generator",
]  # fmt: skip

_HOMES = {
    "records.reader": ("Run", "read_runs"),
    "api.process": ("coordinate", "init"),
    "api.site": ("join",),
    "api.monitor": ("MpiMonitor", "SimulatedMonitor"),
    "api.trained": ("load",),
    "privacy.randomness": ("secret_generator",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"mpifgm.{module}"), name)
    raise AttributeError(f"module 'mpifgm' has no attribute {name!r}")
