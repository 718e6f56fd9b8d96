"""One schema for a table, from each site's summary of its own rows."""

from collections import Counter
from typing import Any

from mpifgm.data.base import Column, Schema, Summary, class_counts, class_names, key_of
from mpifgm.data.config import DataConfig
from mpifgm.data.table.spread import Moments, widest
from mpifgm.data.table.values import DAY, NAMED_LIKE_AN_ID
from mpifgm.errors import Refusal

MAX_CATEGORIES = 1_000
MAX_INPUTS = 100_000
_MOST_NUMBERED_CLASSES = 12  # More whole-number labels than this could as well be a quantity.
_MOST_OF_A_YEAR = 330 * DAY
_KIND_NAMES = {"word": "text", "number": "numbers", "time": "dates"}


def agreed_schema(parts: list[Summary], config: DataConfig, is_new: bool) -> Schema:
    first, *others = parts
    for other in others:
        _check_same_columns(first, other)
    keyed = [{key_of(name): value for name, value in part["columns"].items()} for part in parts]
    names = sorted(first["columns"], key=key_of) if first["header"] else first["columns"]
    agreed = {name: _agree_column(name, [part[key_of(name)] for part in keyed], parts, config) for name in names}
    counters = [name for name in names if any(part[key_of(name)].get("identifies") for part in keyed)]
    if any(column for name, column in agreed.items() if name not in counters):  # Otherwise it is all that there is.
        agreed |= dict.fromkeys(counters)
    columns, dropped = [c for c in agreed.values() if c], [name for name, column in agreed.items() if not column]
    if is_new:
        _ask_about_doubts(parts, [n for n in dropped if any(p[key_of(n)].get("may_be_dates") for p in keyed)], config)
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
    described = {key: first[key] for key in ("label", "header", "decimal")} | _agree_label(parts)
    described["unhashed"] = [name for name in dropped if name in counters or NAMED_LIKE_AN_ID.search(name)]
    return Schema(shape=[width], columns=columns, dropped=dropped, split_by=config.split_by, **described)


def _ask_about_doubts(parts: list[Summary], unread_dates: list[str], config: DataConfig) -> None:
    path, labels = parts[0]["path"], {name for part in parts for name in part["classes"] or ()}
    if unread_dates:
        raise Refusal(
            f"{path}: column {unread_dates[0]!r} seems to hold dates, in a form that is ambiguous or not known. Write "
            "them like 2024-01-31, or list the column in data.ignore."
        )
    are_numbers = all(part["classes"] for part in parts) and all(name.lstrip("+-").isdecimal() for name in labels)
    if config.task == "auto" and are_numbers and len(labels) > _MOST_NUMBERED_CLASSES:
        raise Refusal(
            f"{path}: the label column {parts[0]['label']!r} holds {len(labels)} whole numbers, which could be classes "
            'or a quantity. Set data.task to "regression" or "classification".'
        )


def _agree_label(parts: list[Summary]) -> dict[str, Any]:
    where = f"{parts[0]['path']}: column {parts[0]['label']!r}"
    if any(part["classes"] is None for part in parts):
        try:
            told = [part["target"] or _as_numbers(part["classes"]) for part in parts]
        except ValueError:
            fault = "holds text at one site but numbers at another"
            raise Refusal(f"{where} {fault}. Correct it, or set data.task.") from None
        return {f"target_{name}": value for name, value in _scaling(told).items()}
    classes = class_names(name for part in parts for name in part["classes"])
    if len(classes) < 2:
        raise Refusal(f"{where} holds a single class. Name the label's column in data.label.")
    return {"classes": classes, "class_counts": class_counts(classes, parts)}


def _as_numbers(counts: dict[str, int]) -> Summary:
    moments = Moments.of([(count, float(name), 0.0) for name, count in counts.items()])
    return {"moments": tuple(vars(moments).values()), "bounds": (min(map(float, counts)), max(map(float, counts)))}


def _scaling(found: list[Summary]) -> dict[str, Any]:
    moments = Moments.of([own["moments"] for own in found])
    return {"mean": moments.mean, "scale": moments.scale, "bounds": widest([own["bounds"] for own in found])}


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
    pairs = zip(found, parts, strict=True)
    filled = [(own, part) for own, part in pairs if own["kind"] != "number" or own["moments"][0]]
    kinds = {own["kind"]: part["path"] for own, part in filled}
    if len(kinds) > 1:
        first, second = (f"{_KIND_NAMES[kind]} in {path}" for kind, path in list(kinds.items())[:2])
        raise Refusal(f"Column {name!r} holds {first} but {second}. Correct it, or list it in data.categorical.")
    found = [own for own, _ in filled]
    if "word" in kinds:
        return _agree_words(name, found)
    if "time" in kinds:
        return _agree_times(name, found, config)
    return Column(name=name, **_scaling(found))


def _agree_words(name: str, found: list[Summary]) -> Column | None:
    counts = sum((Counter(own["counts"]) for own in found), Counter[str]())
    kept = sorted(counts, key=lambda word: (-counts[word], word))[:MAX_CATEGORIES]
    rows = counts.total() + sum(own["rest"] for own in found)
    covered = sum(counts[word] for word in kept)
    return Column(name=name, categories=sorted(kept), pooled=1 - covered / rows) if kept else None


def _agree_times(name: str, found: list[Summary], config: DataConfig) -> Column:
    orders = {order for own in found for order in own["orders"]}
    undecided = any(tuple(own["orders"]) == (None,) for own in found)
    day_first = True in orders if config.day_first is None else config.day_first
    if undecided and config.day_first is None and len(orders - {None}) != 1:
        raise Refusal(
            f"In column {name!r}, a date such as 03/04/2024 could be in March or April. Set data.day_first to true "
            "or false."
        )
    scaling = _scaling([own["by_order"][day_first] for own in found])
    has_seasons = scaling["bounds"][1] - scaling["bounds"][0] > _MOST_OF_A_YEAR
    time = [part for part in ("days", "clock") if any(own[part] for own in found)] or ["clock"]
    return Column(name=name, time=time, day_first=day_first, has_seasons=has_seasons, **scaling)
