"""The one gate that every message from a site passes.

It lets through only what `topics.py` lists, and keeps a record of what has gone. Under differential privacy it lets
nothing about the data through, other than what follows from the noisy updates.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np

from mpifgm.compression.update import Update
from mpifgm.data.base import Summary
from mpifgm.errors import ProtocolError
from mpifgm.learning.score import Score
from mpifgm.messages import Message
from mpifgm.records.files import replacing
from mpifgm.runtime import messages as m
from mpifgm.runtime.site.topics import BEFORE_TRAINING, IN_TRAINING, TOPIC_OF, TOPICS
from mpifgm.serial import hints_of

_SET_BY_THE_CONFIG = ("shape", "vocabulary", "integer_inputs")  # A text's summary has only these.
_SENTENCES = {
    "path": "That its data is called {!r}.",
    "shape": "The shape of an example: {}.",
    "header": "Whether the file has a header: {}.",
    "decimal": "That the file has the decimal mark {!r}.",
    "label": "The label is the column {!r}.",
    "held_out_share": "That it holds out about {:.0%} of its rows.",
    "ranges": "The darkest and brightest levels of its images: {}.",
}
_TYPES = {"number": "numbers", "word": "categories", "time": "dates or times"}


class Gate:
    def __init__(self, site: int, hides_paths: bool) -> None:
        self._site, self._hides_paths = site, hides_paths
        self.epsilon: float | None = None
        self.told: dict[str, Any] = {}
        self._file: Path | None = None

    @property
    def is_private(self) -> bool:
        return bool(self.epsilon)

    def __call__(self, message: Message) -> Message:
        """Returns what may be sent of the message."""
        topics = _topics_of(cast(Any, type(message)))
        if isinstance(message, m.Offer):
            message = m.Offer(self._allowed(message.summary))
        elif self.is_private:
            secret = [field for field, name in topics if not TOPICS[name].under_privacy]
            changes: dict[str, Any] = {field: _emptied(getattr(message, field)) for field in secret}
            if isinstance(message, m.Scored):  # The exact figure would give the number of examples away.
                changes["epsilon"] = self.epsilon
            message = dataclasses.replace(message, **changes)  # type: ignore[type-var]
        for field, name in topics:
            if (record := TOPICS[name].record) or name not in self.told:
                self._note(name, message, getattr(message, field), record)
        return message

    def keep_record_in(self, file: Path) -> None:
        self._file = file
        self._write()

    def _allowed(self, summary: Summary) -> Summary:
        if self.is_private:
            is_text = "vocabulary" in summary
            return {key: summary[key] for key in _SET_BY_THE_CONFIG} | {"classes": []} if is_text else {}
        return summary | {"path": f"site {self._site}'s data"} if self._hides_paths and "path" in summary else summary

    def _note(self, name: str, message: Message, value: Any, record: Callable[[Any], Any] | None) -> None:
        """The record is written before the message goes."""
        if not (isinstance(value, np.ndarray) or value or isinstance(message, m.Offer)):
            return
        told = record(message) if record else TOPICS[name].words
        if name == "logged_values":
            told = sorted({*self.told.get(name, ()), *told})
        if self.told.get(name) != told:
            self.told[name] = told
            self._write()

    def _write(self) -> None:
        if not self._file:
            return
        self._file.parent.mkdir(parents=True, exist_ok=True)
        try:
            earlier = json.loads(self._file.read_text("utf-8"))
        except (OSError, ValueError):
            earlier = {}
        told = json.loads(json.dumps(self.told))
        # What an earlier start told stays told.
        replaced = [{key: earlier[key]} for key in told if earlier.get(key, told[key]) != told[key]]
        history = [*earlier.get("told_earlier", []), *replaced]
        with replacing(self._file) as draft:
            record = earlier | told | ({"told_earlier": history} if history else {})
            draft.write_text(json.dumps(record, indent=2, ensure_ascii=False), "utf-8")


@functools.cache
def _topics_of(kind: Any) -> list[tuple[str, str]]:
    """Each field with its topic. An update may still be on a GPU, so it counts as telling all that one can."""
    hints = hints_of(kind)
    fields = [(field, f"{kind.__name__}.{field}") for field in kind.__match_args__]
    fields += [(field, f"Update.{part}") for field, _ in fields if hints[field] is Update for part in Update._fields]
    for name in [name for _, name in fields] or [kind.__name__]:
        if name not in TOPIC_OF:
            raise ProtocolError(f"it may not send {name}, which no dry run would have shown")
    return [(field, TOPIC_OF[name]) for field, name in fields]


def _emptied(value: Any) -> Any:
    return None if value is None or isinstance(value, Score) else type(value)()


def in_words(summary: Summary, epsilon: float | None) -> Iterator[str]:
    """All that a site with this summary would tell, for someone who has to approve it."""
    yield "This site would tell the coordinator the following, and nothing else. No row would be sent."
    for heading, topics in (("Before training", BEFORE_TRAINING), ("During training and at its end", IN_TRAINING)):
        yield f"\n{heading}"
        for name, topic in topics.items():
            if topic.under_privacy or not epsilon:
                yield f"  {topic.words}"
                yield from (f"    {line}" for line in _summary_in_words(summary) if name == "data")
    if epsilon:
        yield f"\nAll updates have noise that keeps each example private at epsilon = {epsilon:g}."
        yield "Nothing about the data is told: no column, category, class, count, loss or score."


def _summary_in_words(summary: Summary) -> Iterator[str]:
    """A key that has no sentence of its own is shown as it is sent."""
    for key, value in summary.items():
        if key == "columns":
            for name, column in value.items():
                yield f"The column {name!r} holds {_TYPES[column['kind']]}: {_column_in_words(column)}."
        elif key == "target" and value:
            yield f"Of the label: {_moments_in_words(value)}."
        elif key == "classes" and value:
            yield f"The classes: {_counts_in_words(value) if isinstance(value, dict) else ', '.join(value)}."
        elif value not in (None, [], {}):
            yield _SENTENCES.get(key, f"{key}: {{!r}}.").format(value)


def _column_in_words(column: Summary) -> str:
    if column["kind"] == "word":
        named = _counts_in_words(column["counts"]) or "none is common enough to be named"
        doubt = ", and look like dates" * column["may_be_dates"]
        return f"{named}; {column['rest']:,} rows have others, which are not named{doubt}"
    if column["kind"] == "time":
        moments = _moments_in_words(column["by_order"][True in column["orders"]])
        return f"{moments}, in seconds since 1970; and how they are written"
    return _moments_in_words(column) + "; and that it only numbers the rows" * column["identifies"]


def _moments_in_words(spread: Summary) -> str:
    count, mean, squares = spread["moments"]
    if not count:
        return "too few to be described"
    return (
        f"{count:,} values, with the mean {mean:.6g} and the standard deviation {(squares / count) ** 0.5:.6g}, "
        "nearly all between the rounded bounds {:.6g} and {:.6g}".format(*spread["bounds"])
    )


def _counts_in_words(counts: dict[str, int]) -> str:
    return ", ".join(f"{name!r} in {count:,} rows" for name, count in counts.items())
