"""What the logs of formats 1 to 3 say about their run, as today's say it."""

import json
from typing import Any


def upgraded(about: dict[str, Any]) -> dict[str, Any]:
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
