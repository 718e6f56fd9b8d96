"""One schema for a table, from each site's summary of its own rows."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from mpifgm.data.base import Column, Schema, Summary, class_counts, class_names, key_of
from mpifgm.data.config import DataConfig
from mpifgm.errors import Refusal

MAX_CATEGORIES = 1_000
MAX_INPUTS = 100_000
_KIND_NAMES = {"word": "text", "number": "numbers", "time": "dates"}


@dataclass
class Moments:
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # of the deviations from the mean

    @classmethod
    def of(cls, parts: list[tuple[int, float, float]]) -> Self:
        moments = cls()
        for part in parts:
            moments.absorb(Moments(*part))
        return moments

    def absorb(self, other: "Moments") -> None:
        if total := self.count + other.count:
            gap = other.mean - self.mean
            self.squares += other.squares + gap**2 * self.count * other.count / total
            self.mean, self.count = self.mean + gap * other.count / total, total

    def add(self, values: np.ndarray) -> int:
        """Returns how many were numbers."""
        if len(values := values[~np.isnan(values)] if np.isnan(values.sum()) else values):
            self.absorb(Moments(len(values), float(values.mean()), float(values.var() * len(values))))
        return len(values)

    @property
    def scale(self) -> float:
        deviation = math.sqrt(self.squares / max(1, self.count))
        return deviation if deviation > 1e-12 * abs(self.mean) else 1.0


def agreed_schema(parts: list[Summary], config: DataConfig) -> Schema:
    first, *others = parts
    for other in others:
        _check_same_columns(first, other)
    keyed = [{key_of(name): value for name, value in part["columns"].items()} for part in parts]
    names = sorted(first["columns"], key=key_of) if first["header"] else first["columns"]
    agreed = {name: _agree_column(name, [part[key_of(name)] for part in keyed], parts, config) for name in names}
    columns = [column for column in agreed.values() if column]
    width = sum(column.width for column in columns)
    if not width:
        raise Refusal(
            f"{first['path']} has only columns that identify their rows, such as {names[0]!r}. "
            "Add others, or lower data.common."
        )
    if width > MAX_INPUTS:
        raise Refusal(
            f"{first['path']} makes {width:,} inputs; the limit is {MAX_INPUTS:,}. Add columns to data.ignore."
        )
    described = {key: first[key] for key in ("label", "header", "decimal")}
    dropped = [name for name, column in agreed.items() if not column]
    return Schema(shape=[width], columns=columns, dropped=dropped, **described, **_agree_label(parts))


def _agree_label(parts: list[Summary]) -> dict[str, Any]:
    where = f"{parts[0]['path']}: column {parts[0]['label']!r}"
    if any(part["classes"] is None for part in parts):
        try:
            told = [[part["target"]] if part["target"] else _as_moments(part["classes"]) for part in parts]
        except ValueError:
            fault = "holds text at one site but numbers at another"
            raise Refusal(f"{where} {fault}. Correct it, or set data.task.") from None
        target = Moments.of([moments for own in told for moments in own])
        return {"target_mean": target.mean, "target_scale": target.scale}
    classes = class_names(name for part in parts for name in part["classes"])
    if len(classes) < 2:
        raise Refusal(f"{where} holds a single class. Name the label's column in data.label.")
    return {"classes": classes, "class_counts": class_counts(classes, parts)}


def _as_moments(counts: dict[str, int]) -> list[tuple[int, float, float]]:
    return [(count, float(name), 0.0) for name, count in counts.items()]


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


def _agree_column(name: str, found: list[Summary], parts: list[Summary], config: DataConfig) -> Column | None:
    """None for one that only identifies its rows."""
    filled = [
        (own, part) for own, part in zip(found, parts, strict=True) if own["kind"] != "number" or own["moments"][0]
    ]
    kinds = {own["kind"]: part["path"] for own, part in filled}
    if len(kinds) > 1:
        first, second = (f"{_KIND_NAMES[kind]} in {path}" for kind, path in list(kinds.items())[:2])
        raise Refusal(f"Column {name!r} holds {first} but {second}. Correct it, or list it in data.categorical.")
    found = [own for own, _ in filled]
    if "word" in kinds:
        return _agree_words(name, found)
    if "time" in kinds:
        return _agree_times(name, found, config)
    moments = Moments.of([own["moments"] for own in found])
    identifies = found and all(own["identifies"] for own in found)
    return None if identifies else Column(name=name, mean=moments.mean, scale=moments.scale)


def _agree_words(name: str, found: list[Summary]) -> Column | None:
    counts = sum((Counter(own["counts"]) for own in found), Counter[str]())
    kept = sorted(counts, key=lambda word: (-counts[word], word))[:MAX_CATEGORIES]
    rows = counts.total() + sum(own["rest"] for own in found)
    return (
        Column(name=name, categories=sorted(kept), pooled=1 - sum(map(counts.__getitem__, kept)) / rows)
        if kept
        else None
    )


def _agree_times(name: str, found: list[Summary], config: DataConfig) -> Column:
    orders = {order for own in found for order in own["orders"]}
    undecided = any(tuple(own["orders"]) == (None,) for own in found)
    day_first = True in orders if config.day_first is None else config.day_first
    if undecided and config.day_first is None and len(orders - {None}) != 1:
        raise Refusal(
            f"In column {name!r}, a date such as 03/04/2024 could be in March or April. Set data.day_first to true "
            "or false."
        )
    moments = Moments.of([own["moments"][day_first] for own in found])
    time = [part for part in ("days", "clock") if any(own[part] for own in found)] or ["clock"]
    return Column(name=name, mean=moments.mean, scale=moments.scale, time=time, day_first=day_first)
