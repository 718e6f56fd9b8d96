"""The one gate that every message from a site passes.

It sends no field that is not listed here, and a dry run prints the same list, so the two cannot differ. It keeps a
record of what has gone. Under differential privacy it lets nothing about the data through, other than what follows
from the noisy updates.
"""

import dataclasses
import functools
import json
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from mpifgm.compression.update import Update
from mpifgm.data.base import Summary
from mpifgm.errors import ProtocolError
from mpifgm.learning.score import Score
from mpifgm.messages import Message
from mpifgm.records.files import write_whole
from mpifgm.runtime import messages as m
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


class Category(NamedTuple):
    words: str
    fields: str  # They are written Message.field,field, and a message with no field by its name alone.
    under_privacy: bool = True  # Otherwise a private site sends the fields empty.
    record: Callable[[Any], Any] | None = None  # It picks from the message what is noted in place of the words.

    def names(self) -> Iterator[str]:
        for message, dot, fields in (each.partition(".") for each in self.fields.split()):
            yield from (message + dot + field for field in fields.split(","))


BEFORE_TRAINING = {
    "host_name": Category("This computer's name.", "Arrival.host", record=lambda message: message.host),
    "cores": Category("Its number of cores.", "Arrival.cores", record=lambda message: len(message.cores)),
    "gpu": Category("Under mpirun, which GPU it has.", "Ready.gpu"),
    "model_tensors": Category(
        "The names, shapes and types of the model's tensors.", "Ready.layout", record=lambda ready: len(ready.layout)
    ),
    "settings": Category(
        "A digest of its config, its number of ranks, and which checkpoints it has. A script tells its whole config.",
        "Ready.fingerprint,checkpoints,config,out,restoring,validates,ranks,number,total_steps",
    ),
    "training_examples": Category(
        "The number of examples that it trains on.", "Ready.examples", False, lambda message: message.examples
    ),
    "data": Category("This summary of its data:", "Offer.summary", False, lambda message: message.summary),
}
IN_TRAINING = {
    "progress": Category(
        "The number of batches trained, its time in all, and when it pauses, saves or ends.",
        "Progress.batches,round,peer_bytes,peer_control_bytes Digest.keeps_state,shares_folder,attempt,round,batches "
        "Heartbeat.batches,pieces Report.sent_to,trained,ready Resting.resting,done Request.reason,interrupt "
        "Saved.number,rows Drift.round,batches Violation.round,batches Increment.round,subround Zeta.round,subround "
        "Push.version,last Mix.epoch,stage Assessed.batches,validation Trouble.exit_status,site_says_why "
        "Overdue.round Probe.round Wake.epoch Reached.epoch Paused.sent Digests.seconds Leaving.means_to_return "
        "Given.place,passes Agreed Farewell Gone",
    ),
    # A private batch has a secret size, which its time would show.
    "pace": Category("The time that its latest batches took.", "Progress.batch_seconds Progress.overheads", False),
    "updates": Category(
        "Updates of the model, and of statistics such as BatchNorm's. Without privacy.epsilon, these may reveal "
        "something of examples.",
        "Drift.update Violation.update Push.update Update.tensors Update.sparse Update.is_loaded Mix.values",
    ),
    "drift": Category(
        "How far its model has drifted, and in which rough direction, such as the signs of a few hundred values.",
        "Drift.norm2 Violation.norm2 Probe.norm2 Probe.summary Increment.amount Zeta.value Update.gauges",
    ),
    "optimiser_moments": Category(
        "Summaries of Adam's second moments, or of a like optimiser's: the mean of each row and column of a tensor.",
        "Update.moments",
    ),
    "batch_norm_gradients": Category(
        "Where sites' data differs, two means of the gradient in each channel of BatchNorm.", "Update.gradient_means"
    ),
    "weights": Category(
        "Digests of its model's tensors and, when asked, the tensors themselves. Those listed in local stay here.",
        "Digest.checksums Digests.digests Adopted.digest Adopted.unregistered Adopted.has_hooks Weights.state "
        "Snapshot.state ModelSaved.file Gained.buffers Added.segments Added.values",
    ),
    "growth": Category("For an ELM that grows, how many inputs and classes it has met.", "Wider.features,classes"),
    "training_scores": Category(
        "The loss and accuracy of its batches, summed between reports.", "Progress.own Progress.shared", False
    ),
    "held_out_scores": Category(
        "The shared model's loss and accuracy, summed over its validation rows and over its held-out rows.",
        "Assessed.score Adopted.validation Scored.score",
        False,
    ),
    "final_scores": Category(
        "The final model's scores on the held-out rows, also for each class that it has named. With evaluation.alone, "
        "the same scores for a model that it trains alone, which is not sent.",
        "Scored.results",
        False,
        lambda message: message.results,
    ),
    "score_histograms": Category("Counts of those held-out rows, by class and by score.", "Scored.tally", False),
    "logged_values": Category(
        "Whatever a script gives to site.log, and under mpifgm launch its loss.",
        "Progress.metrics",
        False,
        lambda message: sorted(message.metrics),
    ),
    "means": Category("Whatever a script gives to site.mean.", "Share.values Share.weight", False),
    "collectives": Category(
        "Under mpifgm launch, whatever the script gives to torch.distributed. It goes on to the other sites.",
        "Given.operation Given.parts",
        False,
    ),
    "first_batch": Category(
        "Three bytes of a digest of a script's first batch, to notice sites that have the same data.",
        "FirstBatch.digest",
        False,
    ),
    "epsilon": Category(
        "Its limit for epsilon, if it has one.", "Scored.epsilon", record=lambda message: message.epsilon
    ),
    "last_words": Category(
        "That it has left or failed. A message that could quote its data stays here.",
        "Trouble.text Leaving.why",
        record=lambda message: getattr(message, "text", None) or message.why,
    ),
}
CATEGORIES = BEFORE_TRAINING | IN_TRAINING
CATEGORY_OF = {field: name for name, category in CATEGORIES.items() for field in category.names()}


class Gate:
    def __init__(self, site: int, hides_paths: bool) -> None:
        self._site, self.hides_paths = site, hides_paths
        self.epsilon: float | None = None
        self.told: dict[str, Any] = {}
        self._file: Path | None = None
        self._lock = threading.Lock()  # Heartbeats pass on another thread.

    @property
    def is_private(self) -> bool:
        return bool(self.epsilon)

    def __call__(self, message: Message) -> Message:
        """Returns what may be sent of the message."""
        categories = _categories_of(cast(Any, type(message)))
        if isinstance(message, m.Offer):
            message = m.Offer(self._allowed(message.summary))
        elif self.is_private:
            secret = [field for field, name in categories if not CATEGORIES[name].under_privacy]
            changes: dict[str, Any] = {field: _emptied(getattr(message, field)) for field in secret}
            if isinstance(message, m.Scored):  # The exact figure would give the number of examples away.
                changes["epsilon"] = self.epsilon
            message = dataclasses.replace(message, **changes)  # type: ignore[type-var]
        for field, name in categories:
            if (record := CATEGORIES[name].record) or name not in self.told:
                self._note(name, message, getattr(message, field), record)
        return message

    def keep_record_in(self, file: Path) -> None:
        with self._lock:
            self._file = file
            self._write()

    def _allowed(self, summary: Summary) -> Summary:
        if self.is_private:
            is_text = "vocabulary" in summary
            return {key: summary[key] for key in _SET_BY_THE_CONFIG} | {"classes": []} if is_text else {}
        return summary | {"path": f"site {self._site}'s data"} if self.hides_paths and "path" in summary else summary

    def _note(self, name: str, message: Message, value: Any, record: Callable[[Any], Any] | None) -> None:
        """The record is written before the message goes."""
        if not (isinstance(value, np.ndarray) or value or isinstance(message, m.Offer)):
            return
        told = record(message) if record else CATEGORIES[name].words
        if name == "logged_values":
            told = sorted({*self.told.get(name, ()), *told})
        if self.told.get(name) != told:
            with self._lock:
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
        record = earlier | told | ({"told_earlier": history} if history else {})
        write_whole(self._file, json.dumps(record, indent=2, ensure_ascii=False))


@functools.cache
def _categories_of(kind: Any) -> list[tuple[str, str]]:
    """Each field with its category. An update may still be on a GPU, so it counts as telling all that one can."""
    hints = hints_of(kind)
    fields = [(field, f"{kind.__name__}.{field}") for field in kind.__match_args__]
    fields += [(field, f"Update.{part}") for field, _ in fields if hints[field] is Update for part in Update._fields]
    for name in [name for _, name in fields] or [kind.__name__]:
        if name not in CATEGORY_OF:
            raise ProtocolError(f"it may not send {name}, which no dry run would have shown")
    return [(field, CATEGORY_OF[name]) for field, name in fields]


def _emptied(value: Any) -> Any:
    return None if value is None or isinstance(value, Score) else type(value)()


def in_words(summary: Summary, epsilon: float | None) -> Iterator[str]:
    """All that a site with this summary would tell, for someone who has to approve it."""
    yield "This site would tell the coordinator the following, and nothing else. No row would be sent."
    for heading, categories in (("Before training", BEFORE_TRAINING), ("During training and at its end", IN_TRAINING)):
        yield f"\n{heading}"
        for name, category in categories.items():
            if category.under_privacy or not epsilon:
                yield f"  {category.words}"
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
