"""What every source of examples offers, the schema that all ranks agree on, and the rules for classes' names."""

import difflib
import json
import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
import torch
from pydantic import BaseModel

from mpifgm.data.config import DataConfig
from mpifgm.errors import Refusal
from mpifgm.escaping import some_of
from mpifgm.migrations.metadata import upgraded_schema

MAX_CLASSES = 10_000
_MOST_NAMED = 30

Batch = tuple[torch.Tensor, torch.Tensor]
Summary = dict[str, Any]
_STRAY = " .,;:'\"`´“”‘’"
_JOINERS = re.compile(r"(?<=[^\W\d_])[ _-]+(?=[^\W\d_])")
_MOST_COMPARED, _ALIKE, _FEW = 200, 0.85, 0.05


class Column(BaseModel):
    """A table's input column: standardised if numeric, one-hot if it has categories."""

    name: str
    mean: float = 0.0
    scale: float = 1.0
    categories: list[str] | None = None
    pooled: float = 0.0  # the share of rows with rarer words, which have one more input between them
    time: list[str] = []  # what a date tells beside its trend: "days" of the year and week, and the "clock"
    day_first: bool = False
    bounds: tuple[float, float] | None = None  # Values are clipped to these. See `table/spread.py`.
    has_seasons: bool = True  # Its dates span enough of a year for the cycle of the year to be learnt.

    @property
    def is_unused(self) -> bool:
        return bool(self.bounds and self.bounds[0] == self.bounds[1] and not self.time)

    @property
    def widths(self) -> list[int | None]:
        """For each value that is stored of a cell, its one-hot width, or None for a number."""
        if self.categories is not None:
            return [len(self.categories) + bool(self.pooled)]
        widths: list[int | None] = [None] * (1 + 2 * len(self.time))  # Each period has a sine and a cosine.
        if "days" in self.time:
            widths.append(7)
        return widths

    @property
    def width(self) -> int:
        return sum(1 if width is None else width for width in self.widths)


class Schema(BaseModel):
    """How raw data becomes tensors. Saved with the model, so that predictions are prepared alike."""

    shape: list[int]
    classes: list[str] = []  # none for regression
    vocabulary: int = 0  # for text, whose targets are tokens
    targets: int = 1
    target_mean: float = 0.0
    target_scale: float = 1.0
    target_bounds: tuple[float, float] | None = None
    columns: list[Column] = []
    dropped: list[str] = []  # columns that identify their rows
    unhashed: list[str] = []  # These columns do not count in a row's key, as an export may number its rows anew.
    class_counts: list[int] = []
    decimal: str | None = None
    ranges: dict[str, tuple[float, float]] = {}  # of images with more than 8 bits: black and white, by their kind
    label: str | None = None
    header: bool = False
    integer_inputs: bool = False
    input_mean: list[float] = [0.0]  # what an embedded data set's raw values were standardised by
    input_scale: list[float] = [1.0]
    split_by: Literal["content", "position"] = "content"
    # The run held out the rows whose lots lie below this, or 0 if it did not go by lots. See `keys.py`.
    held_out_share: float = 0.0
    unseen_share: float = 1.0  # That was the share of the run that this one starts from, if there is one.

    @classmethod
    def stored(cls, text: str) -> "Schema":
        return cls.model_validate(upgraded_schema(json.loads(text)))

    def as_text(self) -> str:
        return json.dumps(self.model_dump(exclude_defaults=True) | {"unhashed": self.unhashed}, separators=(",", ":"))

    def continued_by(self, now: "Schema") -> "Schema":
        """This schema, if the data that a resumed run has found still fits it."""
        names = [{*map(key_of, (*schema.dropped, *(c.name for c in schema.columns)))} for schema in (self, now)]
        new = (names[0] ^ names[1]) or {*map(key_of, now.classes)} - {*map(key_of, self.classes)}
        if new or (not self.columns and self.shape != now.shape):
            raise Refusal(
                "The data's columns, classes or shape have changed since this run began "
                f"({min(new, default=now.shape)}). "
                "Restore the data, or start a new --out from this run's model, with model.init."
            )
        return self

    def remarks(self) -> list[str]:
        """How each column was read."""
        numeric = [column for column in self.columns if column.categories is None and not column.time]
        empty = [column.name for column in numeric if column.is_unused]
        found = {
            "read as numbers": [column.name for column in numeric if not column.is_unused],
            "read as categories": [column.name for column in self.columns if column.categories is not None],
            "without effect, as they were empty or all but constant": empty,
            "left out, as they identify their rows": self.dropped,
            "rare values are pooled in": [column.name for column in self.columns if column.pooled],
            "read as dates or times": [column.name for column in self.columns if column.time],
        }
        return [f"{what}: {some_of(list(map(repr, names)), _MOST_NAMED)}" for what, names in found.items() if names]

    @property
    def outputs(self) -> int:
        return len(self.classes) or self.vocabulary or self.targets


class Examples(Protocol):
    def __len__(self) -> int: ...
    def take(self, rows: np.ndarray) -> Batch: ...


@dataclass
class Arrays:
    """Examples held in memory. Bytes are pixels, and stay bytes until they are used."""

    x: np.ndarray
    y: np.ndarray

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: np.ndarray) -> Batch:
        x = torch.from_numpy(self.x[rows])
        return x / 255 if x.dtype == torch.uint8 else x, torch.from_numpy(self.y[rows])


@dataclass
class Subset:
    whole: Examples
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: np.ndarray) -> Batch:
        return self.whole.take(self.rows[rows])


def labels_of(examples: Examples) -> np.ndarray:
    if isinstance(examples, Subset):
        return labels_of(examples.whole)[examples.rows]
    labels = getattr(examples, "y", None)
    return examples.take(np.arange(len(examples)))[1].numpy() if labels is None else labels


class Reader(ABC):
    """One file or folder. Opening it reads only the labels; `load` reads only the rows asked for."""

    labels: np.ndarray  # one a row, equal for rows of one class
    is_private = False
    usual_holdout, usual_validation = 0.2, 0.0  # These shares of the rows are set aside, unless the config says.

    def lots(self) -> np.ndarray | None:
        """Each row's lot, if the rows have keys that outlast changes to the others."""
        return None

    def follow(self, schema: Schema) -> bool:
        """Takes over how the run makes its keys. Returns whether that has changed the lots."""
        return False

    def digest(self) -> str | None:
        """It changes when the examples do."""
        return None

    def remarks(self) -> list[str]:
        """What to tell the user at the site about what was read."""
        return []

    @abstractmethod
    def summarize(self, rows: np.ndarray) -> Summary:
        """What other ranks need in order to agree on a schema."""

    @abstractmethod
    def load(self, rows: np.ndarray, schema: Schema) -> Examples: ...

    @staticmethod
    def agree(summaries: dict[int, Summary], config: DataConfig, is_new: bool = True) -> Schema:
        """One schema from each site's summary. Only a new run asks about what is ambiguous."""
        first, shape = next((site, summary["shape"]) for site, summary in summaries.items())
        for site, summary in summaries.items():
            if tuple(summary["shape"]) != tuple(shape):
                raise Refusal(
                    f"Examples have shape {tuple(shape)} at site {first} but {tuple(summary['shape'])} "
                    f"at site {site}. Give every site examples of one shape."
                )
        classes = class_names(name for summary in summaries.values() for name in summary["classes"])
        return Schema.model_validate(summaries[first] | {"classes": classes, "split_by": config.split_by})


def key_of(text: str) -> str:
    """Names and labels that differ only in case, spacing or Unicode form are the same."""
    return " ".join(unicodedata.normalize("NFKC", text).split()).casefold()


def class_counts(classes: Iterable[str], summaries: Iterable[Summary]) -> list[int]:
    """Over all sites, however each spells a class."""
    counts = Counter[str]()
    for summary in summaries:
        counts.update({key_of(name): count for name, count in summary["classes"].items()})
    return [counts[key_of(name)] for name in classes]


def class_names(labels: Iterable[str]) -> list[str]:
    """The distinct labels, each in the spelling met first, with numbers in numeric order."""
    spellings: dict[str, str] = {}
    for label in labels:
        spellings.setdefault(key_of(label), " ".join(label.split()))
    check_class_count(len(spellings))
    numeric = all(key.removeprefix("-").isdecimal() and len(key) < 100 for key in spellings)
    return [spellings[key] for key in sorted(spellings, key=lambda key: (int(key) if numeric else 0, key))]


def check_class_count(count: int) -> None:
    if count > MAX_CLASSES:
        raise Refusal(
            f"The labels make {count:,} classes; the limit is {MAX_CLASSES:,}. "
            'Check which column holds the label, or set data.task = "regression".'
        )


def class_indices(labels: Iterable[str], schema: Schema, where: object) -> np.ndarray:
    index = {key_of(name): i for i, name in enumerate(schema.classes)}
    try:
        return np.array([index[key_of(label)] for label in labels], np.int64)
    except KeyError as error:
        raise Refusal(
            f"{where} has the label {error}, which the training data lacks. Correct or remove those examples."
        ) from None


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


def doubts_of_classes(counts: Mapping[str, int]) -> list[str]:
    """A class with few rows and nearly another's name may be a slip of the keyboard."""
    words = {name: count for name, count in counts.items() if not re.search(r"\d", name)}
    found = []
    for name, count in words.items() if len(words) <= _MOST_COMPARED else ():
        larger = [other for other, more in words.items() if count < _FEW * more]
        for other in difflib.get_close_matches(name, larger, 1, _ALIKE):
            found.append(f"warning: the label {name!r} has {count:,} rows, and may be a slip for {other!r}")
    return found


def common_classes(counts: Mapping[str, int], least: int, where: object) -> dict[str, int]:
    """Refuses a label whose values are mostly rare, as an identifier's or a free text's are."""
    common = {name: count for name, count in counts.items() if count >= least}
    if 2 * sum(common.values()) < sum(counts.values()):
        raise Refusal(
            f"{where}: most rows have a label that fewer than {least} share, as if it were an identifier or free text, "
            "so none has been sent. Name the right column in data.label, set data.task, or lower data.common."
        )
    return common
