"""Configs of formats 1 to 3, as format 4 has them."""

from typing import Any

FORMAT = 4
REMOVED = ("sync.recipe", "data.literal")
# Formats 1 and 2 had other defaults for these, and a run of format 3 that continued one has a fixed recipe.
_CHANGED_DEFAULTS = ("statistics", "sync.guard", "data.rates", "data.split_by", "evaluation.alone")

Table = dict[str, Any]


def upgraded(table: Table) -> Table:
    if table.get("format") not in (1, 2, 3):
        return table
    table = table | {"format": FORMAT}
    for section, _, name in (key.partition(".") for key in REMOVED):
        if isinstance(table.get(section), dict):
            table[section] = {key: value for key, value in table[section].items() if key != name}
    return table


def free_to_differ(logged: Table) -> tuple[str, ...]:
    """The keys that the same config file, or command, sets otherwise today than when this run logged it."""
    is_old = logged["format"] < 3 or logged.get("sync", {}).get("recipe", "steered") != "steered"
    return _CHANGED_DEFAULTS if is_old else ()
