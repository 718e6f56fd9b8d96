"""Safe functions: concave, positive at the anchor E, and non-negative only where no exchange is needed."""

import inspect
import math
from collections.abc import Callable
from typing import Protocol

import numpy as np

from mpifgm.errors import RunError
from mpifgm.settings import load_function

BUILT_IN = ("ball", "quadratic")

Vectors = Callable[[], tuple[np.ndarray, np.ndarray]]


class SafeFunction(Protocol):
    def __call__(self, threshold: float, scale: float, norm2: Callable[[], float], vectors: Vectors) -> float:
        """ζ(E + scale·Δ). `norm2` gives ‖Δ‖², and `vectors` gives E and Δ, which costs a copy."""


def ball(threshold: float, scale: float, norm2: Callable[[], float], vectors: Vectors) -> float:
    return math.sqrt(threshold) - (scale * math.sqrt(norm2()) if scale else 0.0)


def quadratic(threshold: float, scale: float, norm2: Callable[[], float], vectors: Vectors) -> float:
    return threshold - (scale**2 * norm2() if scale else 0.0)


def from_user(function: Callable[..., float]) -> SafeFunction:
    """Adapts `function(x, e)` or `function(x, e, threshold)`."""
    parameters = inspect.signature(function).parameters.values()
    takes_threshold = sum(each.name == "threshold" or each.default is each.empty for each in parameters) > 2

    def zeta(threshold: float, scale: float, norm2: Callable[[], float], vectors: Vectors) -> float:
        anchor, drift = vectors()
        point = anchor + scale * drift
        value = float(function(point, anchor, threshold) if takes_threshold else function(point, anchor))
        if not math.isfinite(value):
            raise RunError(f"The safe function returned {value}. It must return a finite number.")
        return value

    return zeta


def named(name: str) -> SafeFunction:
    if name in BUILT_IN:
        return ball if name == "ball" else quadratic
    return from_user(load_function(name, "protocol.safe_function"))
