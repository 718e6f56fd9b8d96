"""Configs of formats 1 and 2, as format 3 writes them: with a key for each default that has changed since."""

from typing import Any

FORMAT = 3

_FORMAT_2: dict[str, Any] = {
    "statistics": ["*"],
    "sync.recipe": "fixed-2",
    "sync.guard": False,
    "data.rates": "uniform",
    "data.split_by": "position",
    "evaluation.alone": False,
}
_OLD_DEFAULTS = {1: _FORMAT_2 | {"sync.recipe": "fixed-1", "data.literal": True}, 2: _FORMAT_2}

# A resumed run takes these from its folder, unless its config sets them.
INHERITED = tuple(_OLD_DEFAULTS[1])


def old_defaults(format: object) -> dict[str, Any]:
    """The keys that a config of this format means, where it does not set them. The current format has none."""
    return _OLD_DEFAULTS.get(format, {}) if type(format) is int else {}
