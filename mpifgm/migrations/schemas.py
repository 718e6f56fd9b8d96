"""The schemas in the logs and models of formats 1 to 3, as format 4 has them."""

import re
from typing import Any

_NAMED_LIKE_AN_ID = re.compile(r"(?i:^(.*[ _.-])?id$)|[a-z]I[dD]$")


def upgraded(schema: dict[str, Any]) -> dict[str, Any]:
    """A row's key left out its label, its dates, and every column that was named like an id."""
    if "unhashed" in schema or not schema.get("label"):
        return schema
    names = (*(column["name"] for column in schema["columns"]), *schema.get("dropped", ()))
    dated = [column["name"] for column in schema["columns"] if column.get("time")]
    return schema | {"unhashed": [schema["label"], *dated, *filter(_NAMED_LIKE_AN_ID.search, names)]}
