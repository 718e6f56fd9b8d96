"""The schema of a run that starts from an earlier run's model, whose data has grown since."""

import numpy as np

from mpifgm.data.base import Column, Schema, key_of
from mpifgm.data.table.spread import widest
from mpifgm.errors import Refusal

NEW = -1


def extended(old: Schema, now: Schema) -> Schema:
    """Inputs are coded as the old weights expect. New categories and classes come after the old ones."""
    found = {key_of(column.name): column for column in now.columns}
    present = found.keys() | set(map(key_of, now.dropped))
    # A column that the model leaves out still helps to decide which rows are held out.
    counted = [*(column.name for column in old.columns), *old.dropped]
    missing = [name for name in counted if key_of(name) not in present]
    if missing or (not old.columns and old.shape != now.shape) or bool(old.classes) != bool(now.classes):
        what = f"lacks the column {missing[0]!r}" if missing else "has another shape, or another kind of label"
        raise Refusal(
            f"The data {what}, so it does not fit the model in model.init. Restore that, or remove model.init."
        )
    if old.label and key_of(old.label) != key_of(now.label or ""):
        raise Refusal(f"The model in model.init predicts {old.label!r}, not {now.label!r}. Set data.label.")
    if added := sorted(found.keys() - {key_of(name) for name in (*old.dropped, *(c.name for c in old.columns))}):
        raise Refusal(f"The model in model.init has no column {found[added[0]].name!r}. List it in data.ignore.")
    columns = [_with_new_categories(column, found.get(key_of(column.name))) for column in old.columns]
    known = set(map(key_of, old.classes))
    classes = [*old.classes, *(name for name in now.classes if key_of(name) not in known)]
    counts = dict(zip(map(key_of, now.classes), now.class_counts, strict=False))
    changes = {
        "columns": columns,
        "split_by": now.split_by,
        "target_bounds": now.target_bounds,
        "classes": classes,
        "class_counts": [counts.get(key_of(name), 1) for name in classes] if counts else [],
        "shape": [sum(column.width for column in columns)] if columns else old.shape,
    }
    return old.model_copy(update=changes)


def old_inputs(old: Schema, new: Schema) -> np.ndarray:
    """For each of a table's inputs, the old input whose weights it starts from, or `NEW`."""
    sources, start = list[int](), 0
    for before, after in zip(old.columns, new.columns, strict=True):
        kept = before.width if before.categories is None else len(before.categories)
        # A category that was too rare to have its own input has been trained as the pooled one.
        pooled = start + kept if before.pooled else NEW
        sources += [*range(start, start + kept), *[pooled] * (after.width - kept)]
        start += before.width
    return np.array(sources, np.int64)


def _with_new_categories(old: Column, now: Column | None) -> Column:
    if now is None:
        return old
    if (old.categories is None) != (now.categories is None) or bool(old.time) != bool(now.time):
        raise Refusal(f"Column {old.name!r} holds another kind of value than when the model in model.init was trained.")
    if old.categories is None or now.categories is None:
        # The weights of a column that has had no effect are untrained, so it must go on having none.
        grows = old.bounds and not old.is_unused
        return old.model_copy(update={"bounds": widest([old.bounds, now.bounds])}) if grows else old
    categories = [*old.categories, *sorted(set(now.categories) - set(old.categories))]
    return old.model_copy(update={"categories": categories, "pooled": old.pooled or now.pooled})
