"""The part of rank 0's log that a site which dialled in is given at the end, so that its own folder is a run's.

It has the run's course and its pooled results, and of the results by site only that site's own.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mpifgm.records.files import TABLES, Log

Excerpt = dict[str, bytes]

_ROWS = 40
_EVENTS = (b"joined", b"lost", b"kept", b"validation", b"waiting", b"starved", b"fed")


def excerpt_for(site: int, table: Callable[[str], np.ndarray]) -> Excerpt:
    progress, events, metrics, by_site = map(table, ("progress", "events", "metrics", "by_site"))
    savings = np.cumsum(events["kind"] == b"saving")
    is_saving = (events["kind"] == b"saving") & (savings % max(1, savings.max(initial=0) // _ROWS) == 0)
    rows = {
        "progress": progress[:: -max(1, len(progress) // _ROWS)][::-1],
        "evaluations": table("evaluations")[-_ROWS:],
        "events": events[is_saving | np.isin(events["kind"], _EVENTS) | np.char.startswith(events["kind"], b"by ")],
        "metrics": metrics[metrics["site"] == 0],
        "by_site": by_site[by_site["site"] == site],
    }
    return {name: part.astype(TABLES[name]).tobytes() for name, part in rows.items()}


def write(folder: Path, excerpt: Excerpt, about: dict[str, Any], own: dict[str, list[Any]], reason: str) -> None:
    """`own` has rows that the site adds itself, such as scores that it has kept private."""
    log = Log(folder, 0, 0, about)
    for name, dtype in TABLES.items():
        for row in (*np.frombuffer(excerpt.get(name, b""), dtype).tolist(), *own.get(name, ())):
            log.add(name, *row)
    log.close(0.0, "finished", reason)
