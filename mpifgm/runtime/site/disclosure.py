"""The one gate that every message from a site passes.

It keeps a record of all that the site tells about its data, other than the model's updates. Under differential
privacy it lets none of that through.
"""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpifgm.data.base import Summary
from mpifgm.messages import Message
from mpifgm.records.files import replacing
from mpifgm.runtime import messages as m

_SET_BY_THE_CONFIG = ("shape", "vocabulary", "integer_inputs")  # A text's summary has only these.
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
        match message:
            case m.Arrival(host, cores):
                self._note(host_name=host, cores=len(cores))
            case m.Offer(summary):
                message = m.Offer(self._allowed(summary))
                self._note(data=message.summary)
            case m.Ready():
                message = dataclasses.replace(message, examples=0) if self.is_private else message
                self._note(training_examples=message.examples or None, model_tensors=len(message.layout))
            case m.Progress() if self.is_private:
                return dataclasses.replace(message, own=(), shared=(), metrics={})
            case m.Progress():
                if message.own:
                    self._note(training_scores="the loss and accuracy of its batches, summed between reports")
                if message.metrics:
                    self._note(logged_values=sorted({*self.told.get("logged_values", ()), *message.metrics}))
            case m.Validated() | m.LastValidated() if self.is_private:
                return dataclasses.replace(message, examples=0, loss=0.0)
            case m.Validated() | m.LastValidated():
                self._note(validation_scores="the shared model's loss, summed over the rows set aside for validation")
            case m.Assessed() if self.is_private:
                return dataclasses.replace(message, score=())
            case m.Assessed():
                self._note(held_out_scores="the shared model's loss and accuracy, summed over the held-out rows")
            case m.Scored():
                message = m.Scored((), (), {}, self.epsilon) if self.is_private else message
                histograms = "counts of the held-out rows by class and by score" if message.tally else None
                self._note(final_scores=message.results or None, score_histograms=histograms, epsilon=message.epsilon)
            case m.Share():
                self._note(means="the values and weights that the script gave to site.mean")
            case m.Trouble(_, text) | m.Leaving(text):
                self._note(last_words=text)
        return message

    def keep_record_in(self, file: Path) -> None:
        self._file = file
        self._write()

    def _allowed(self, summary: Summary) -> Summary:
        if self.is_private:
            is_text = "vocabulary" in summary
            return {key: summary[key] for key in _SET_BY_THE_CONFIG} | {"classes": []} if is_text else {}
        return summary | {"path": f"site {self._site}'s data"} if self._hides_paths and "path" in summary else summary

    def _note(self, **told: Any) -> None:
        """The record is written before the message goes."""
        if new := {key: value for key, value in told.items() if value is not None and self.told.get(key) != value}:
            self.told |= new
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


def in_words(summary: Summary, epsilon: float | None, trains_alone: bool) -> Iterator[str]:
    """All that a site with this summary would tell, for someone who has to approve it."""
    yield "This site would tell the coordinator the following, and nothing else about its data. No row would be sent."
    yield "\nBefore training"
    yield "  This computer's name and number of cores, and the names and shapes of the model's tensors."
    if epsilon:
        yield "  Nothing about the data: no column, category, class or count."
    else:
        yield "  The number of examples that it trains on."
        yield from (f"  {line}" for line in _summary_in_words(summary))
    yield "\nDuring training and at its end"
    yield "  The number of batches trained, the time that they took, and the status with which the site ends."
    if epsilon:
        yield f"  Updates of the model, with noise that keeps each example private at epsilon = {epsilon:g}."
        yield "  The epsilon spent so far. Losses and scores stay in this site's own folder."
        return
    yield "  Updates of the model, and their sizes. Without privacy.epsilon, these may reveal something of examples."
    yield "  The model's loss and accuracy, summed over training, validation and held-out rows."
    yield "  The final model's scores on the held-out rows, and counts of those rows by class and by score."
    if trains_alone:
        yield "  The same scores for a model that this site trains alone. That model is not sent."


def _summary_in_words(summary: Summary) -> Iterator[str]:
    if "shape" in summary:
        yield f"The shape of an example: {list(summary['shape'])}."
    if "decimal" in summary:
        header = "a" if summary["header"] else "no"
        yield f"That the file has {header} header, and the decimal mark {summary['decimal']!r}."
    for name, column in summary.get("columns", {}).items():
        yield f"The column {name!r} holds {_TYPES[column['kind']]}: {_column_in_words(column)}."
    if "label" in summary:
        yield f"The label is the column {summary['label']!r}."
    if summary.get("target"):
        yield f"Of the label: {_moments_in_words(summary['target'])}."
    if classes := summary.get("classes"):
        yield f"The classes: {_counts_in_words(classes) if isinstance(classes, dict) else ', '.join(classes)}."
    if "held_out_share" in summary:
        yield f"That it holds out about {summary['held_out_share']:.0%} of its rows."
    if summary.get("ranges"):
        yield f"The darkest and brightest levels of its images: {summary['ranges']}."


def _column_in_words(column: Summary) -> str:
    if column["kind"] == "word":
        named = _counts_in_words(column["counts"]) or "none is common enough to be named"
        return f"{named}; {column['rest']:,} rows have others, which are not named"
    if column["kind"] == "time":
        return f"{_moments_in_words(max(column['moments']))}, in seconds since 1970; and how they are written"
    return _moments_in_words(column["moments"])


def _moments_in_words(moments: tuple[int, float, float]) -> str:
    count, mean, squares = moments
    if not count:
        return "too few to be described"
    return f"{count:,} values, with the mean {mean:.6g} and the standard deviation {(squares / count) ** 0.5:.6g}"


def _counts_in_words(counts: dict[str, int]) -> str:
    return ", ".join(f"{name!r} in {count:,} rows" for name, count in counts.items())
