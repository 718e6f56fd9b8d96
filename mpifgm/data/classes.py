"""Which of a site's class names may be told, and which look like slips."""

import difflib
import re
from collections.abc import Collection, Mapping

from mpifgm.data.base import key_of
from mpifgm.errors import Refusal

_STRAY = " .,;:'\"`´“”‘’"
_JOINERS = re.compile(r"(?<=[^\W\d_])[ _-]+(?=[^\W\d_])")
_MOST_COMPARED, _ALIKE, _FEW = 200, 0.85, 0.05


def check_spellings(names: Collection[str]) -> None:
    """Refuses two classes that differ only by a stray mark, as they could be one class or two."""
    seen: dict[str, str] = {}
    for name in names:
        bare = _JOINERS.sub("", key_of(name).rstrip(_STRAY).lstrip(_STRAY.replace(".", "").replace(",", "")))
        other = seen.setdefault(bare, name)
        if bare and key_of(other) != key_of(name):
            raise Refusal(
                f"The labels {other!r} and {name!r} differ only in punctuation. Spell them alike if they are one "
                "class, or give them clearly different names."
            )


def doubts(counts: Mapping[str, int]) -> list[str]:
    """A class with few rows and nearly another's name may be a slip of the keyboard."""
    words = {name: count for name, count in counts.items() if not re.search(r"\d", name)}
    found = []
    for name, count in words.items() if len(words) <= _MOST_COMPARED else ():
        larger = [other for other, more in words.items() if count < _FEW * more]
        for other in difflib.get_close_matches(name, larger, 1, _ALIKE):
            found.append(f"warning: the label {name!r} has {count:,} rows, and may be a slip for {other!r}")
    return found


def common_ones(counts: Mapping[str, int], least: int, where: object) -> dict[str, int]:
    """Refuses a label whose values are mostly rare, as an identifier's or a free text's are."""
    common = {name: count for name, count in counts.items() if count >= least}
    if 2 * sum(common.values()) < sum(counts.values()):
        raise Refusal(
            f"{where}: most rows have a label that fewer than {least} share, as if it were an identifier or free text, "
            "so none has been sent. Name the right column in data.label, set data.task, or lower data.common."
        )
    return common
