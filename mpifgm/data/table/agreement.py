"""One schema for a table, from each site's summary of its own rows."""

import math
from dataclasses import dataclass

import numpy as np

from mpifgm.data.base import (
    Column,
    Schema,
    Summary,
    class_names,
    key_of,
)
from mpifgm.errors import Refusal

MAX_CATEGORIES = 1_000
MAX_INPUTS = 100_000


@dataclass
class Moments:
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # of the deviations from the mean

    def absorb(self, other: "Moments") -> None:
        if total := self.count + other.count:
            gap = other.mean - self.mean
            self.squares += other.squares + gap**2 * self.count * other.count / total
            self.mean, self.count = self.mean + gap * other.count / total, total

    def add(self, values: np.ndarray) -> None:
        if len(values := values[~np.isnan(values)]):
            self.absorb(Moments(len(values), float(values.mean()), float(values.var() * len(values))))

    @property
    def scale(self) -> float:
        deviation = math.sqrt(self.squares / max(1, self.count))
        return deviation if deviation > 1e-12 * abs(self.mean) else 1.0


def agreed_schema(parts: list[Summary]) -> Schema:
    first, *others = parts
    for other in others:
        _check_same_columns(first, other)
    keyed = [{key_of(name): value for name, value in part["columns"].items()} for part in parts]
    names = sorted(first["columns"], key=key_of) if first["header"] else first["columns"]
    columns = [_agree_column(name, [part[key_of(name)] for part in keyed], parts) for name in names]
    width = sum(1 if column.categories is None else len(column.categories) for column in columns)
    if width > MAX_INPUTS:
        raise Refusal(
            f"{first['path']} makes {width:,} inputs; the limit is {MAX_INPUTS:,}. Add columns to data.ignore."
        )
    schema = Schema(shape=[width], columns=columns, label=first["label"], header=first["header"])
    if any(part["classes"] is None for part in parts):
        target = _agree_column(first["label"], [part["target"] or set() for part in parts], parts)
        return schema.model_copy(update={"target_mean": target.mean, "target_scale": target.scale})
    classes = class_names(name for part in parts for name in part["classes"])
    if len(classes) < 2:
        raise Refusal(
            f"{first['path']}: column {first['label']!r} holds a single class. Name the label's column in data.label."
        )
    return schema.model_copy(update={"classes": classes})


def _check_same_columns(first: Summary, other: Summary) -> None:
    ours, theirs = ({key_of(name) for name in (*part["columns"], part["label"])} for part in (first, other))
    if ours != theirs:
        name = min(ours ^ theirs)
        has, lacks = (first, other) if name in ours else (other, first)
        raise Refusal(
            f"{has['path']} has a column {name!r} that {lacks['path']} lacks. Give every site the same columns."
        )
    if key_of(first["label"]) != key_of(other["label"]):
        raise Refusal(
            f"The last column is {first['label']!r} in {first['path']} but {other['label']!r} in {other['path']}. "
            "Name the label's column in data.label."
        )


def _agree_column(name: str, found: list[set[str] | tuple[int, float, float]], parts: list[Summary]) -> Column:
    moments, categories = Moments(), set()
    for summary in found:
        if isinstance(summary, set):
            categories |= summary
        else:
            moments.absorb(Moments(*summary))
    worded = [part["path"] for part, summary in zip(parts, found, strict=True) if isinstance(summary, set)]
    if not worded:
        return Column(name=name, mean=moments.mean, scale=moments.scale)
    if moments.count:
        raise Refusal(
            f"Column {name!r} holds text in {worded[0]} but numbers at another site. "
            "Correct it, or list it in data.categorical."
        )
    if len(categories) > MAX_CATEGORIES:
        raise Refusal(
            f"Column {name!r} has over {MAX_CATEGORIES:,} categories in all, which is the limit. "
            "List it in data.ignore."
        )
    return Column(name=name, categories=sorted(categories))
