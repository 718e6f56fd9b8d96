"""The configs, the logs' notes and the schemas of formats 1 to 3, as today's have them."""

import json
import re
from typing import Any

FORMAT = 4
REMOVED = ("sync.recipe", "data.literal")
# Formats 1 and 2 had other defaults for these, and a run of format 3 that continued one has a fixed recipe.
_CHANGED_DEFAULTS = ("statistics", "sync.guard", "data.rates", "data.split_by", "evaluation.alone")

Table = dict[str, Any]
_NAMED_LIKE_AN_ID = re.compile(r"(?i:^(.*[ _.-])?id$)|[a-z]I[dD]$")


def upgraded_config(table: Table) -> Table:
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


def upgraded_about(about: dict[str, Any]) -> dict[str, Any]:
    """What the logs of formats 1 to 3 say about their run, as today's say it."""
    config = about["config"]
    if config["format"] >= 4:
        return about
    if about.get("schema"):  # Formats 1 and 2 held rows out by their position, and had no key for that.
        split_by = config["data"].get("split_by", "position")
        about["schema"] = json.dumps(json.loads(about["schema"]) | {"split_by": split_by})
    if config["data"]["name"] == "table":  # Its digest went by another hash of the rows.
        about.pop("data", None)
    if sync := about.get("sync"):
        is_sparse = sync.get("density") or sync.get("share")
        sync.setdefault("codec", "sparse" if is_sparse else "low_rank" if sync.get("low_rank") else "dense")
        sync["round_length"] = 8 if sync.get("steered") else 0
    return about


def upgraded_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """A row's key left out its label, its dates, and every column that was named like an id."""
    if "unhashed" in schema or not schema.get("label"):
        return schema
    names = (*(column["name"] for column in schema["columns"]), *schema.get("dropped", ()))
    dated = [column["name"] for column in schema["columns"] if column.get("time")]
    return schema | {"unhashed": [schema["label"], *dated, *filter(_NAMED_LIKE_AN_ID.search, names)]}
