"""Keeping users' text as text in the CSV that mpifgm writes."""

import re
from typing import Any

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_SIGN_OR_NUMBER = re.compile(r"[+-](\d+(\.\d+)?)?")


def inert(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    risky = isinstance(value, str) and _FORMULA.match(value) and not _SIGN_OR_NUMBER.fullmatch(value)
    return f"'{value}" if risky else value
