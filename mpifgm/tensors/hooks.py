"""Hooks on a user's model."""

from collections.abc import Callable
from typing import Any


class Uncopied:
    """A hook that stays with its model: a deep copy or a pickle gets one that does nothing, and needs no mpifgm."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self._hook = hook

    def __call__(self, *arguments: Any) -> Any:
        return self._hook(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (None, "__init__")
