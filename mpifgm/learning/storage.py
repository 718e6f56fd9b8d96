"""A model as safetensors: writing one, and starting from the one that `model.init` names, though the data has grown."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save, save_file
from torch import nn

from mpifgm.compression.segments import Layout, Rules, common_segments, digest
from mpifgm.data.base import Column, Schema, key_of
from mpifgm.data.table.spread import widest
from mpifgm.errors import Refusal
from mpifgm.records.files import replacing
from mpifgm.tensors.module import is_sharded, plain_name

MODEL_FILE = "model.safetensors"
CALIBRATION = "calibration"
LEFT_OUT = "left_out"  # In a file's metadata, this is the digest of the tensors that it lacks.
_METADATA = {"format": "pt"}
NEW = -1


def site_model_file(site: int | str) -> str:
    """In a folder that all sites share, this has a site's model with its local tensors."""
    return f"model-site-{site}.safetensors"


def left_out(module: nn.Module, saved: Collection[str]) -> dict[str, torch.Tensor]:
    """Sparse buffers are never saved, so they do not count."""
    own = {plain_name(name): value for name, value in module.state_dict(keep_vars=True).items()}
    dense = (name for name, value in own.items() if isinstance(value, torch.Tensor) and value.layout == torch.strided)
    return {name: own[name] for name in dense if name not in saved}


def digest_of_tensors(tensors: Mapping[str, torch.Tensor]) -> str:
    return digest(tensors[name].detach().cpu().flatten().view(torch.uint8).numpy() for name in sorted(tensors)).hex()


def write_model(state: dict[str, torch.Tensor], path: Path, **metadata: str) -> None:
    with replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        try:
            save_file(_unshared(state), draft, _METADATA | metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write the model to {path.parent}: {error}") from error
        draft.chmod(mode)  # safetensors leaves its file readable by its owner alone


def write_state(layout: Layout, state: Mapping[int, torch.Tensor], path: Path, schema: str | None = None) -> None:
    """For whoever has the shared model's tensors, and no module."""
    tensors = {}
    for index in state.keys() & common_segments(layout):
        segment = layout[index]
        for name in (segment.name, *segment.aliases):
            tensors[plain_name(name)] = state[index].to(getattr(torch, segment.dtype))
    write_model(tensors, path, **({"schema": schema} if schema else {}))


def model_bytes(state: dict[str, torch.Tensor]) -> bytes:
    return save(_unshared(state), _METADATA)


def _unshared(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A tied tensor is stored under each of its names, so that a strict `load_state_dict` takes the file."""
    tensors, stored = {}, set()
    for name, value in state.items():
        tensor = value.cpu().contiguous()
        memory = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if memory in stored else tensor
        stored.add(memory)
    return tensors


def saved_schema(init: str) -> Schema | None:
    """None for a model that no run of the command line has saved."""
    try:
        with safe_open(_file(init), "pt") as opened:
            described = (opened.metadata() or {}).get("schema")
    except (OSError, SafetensorError) as error:
        raise Refusal(
            f"model.init: {_file(init)} is not a readable model. Name a finished run's folder, or a .safetensors file."
        ) from error
    return Schema.stored(described) if described else None


@torch.no_grad()
def load_into(module: nn.Module, init: str, rules: Rules, site: int, schema: Schema | None = None) -> None:
    """A table's new inputs start with no effect, and a new class starts as the least likely one.

    Local tensors come from the site's own file, where the folder has one.
    """
    if Path(init, site_model_file(site)).exists():
        init = str(Path(init, site_model_file(site)))
    old, saved = saved_schema(init), load_file(_file(init))
    own = {plain_name(name): value for name, value in module.state_dict(keep_vars=True).items()}
    for name, tensor in own.items():
        if is_sharded(tensor):
            raise Refusal("model.init cannot fill a sharded model. Load the weights before you call fully_shard.")
        if name not in saved:
            if getattr(tensor, "requires_grad", False) and not rules.is_local(name):
                raise Refusal(f"model.init: {_file(init)} has no tensor {name}. Build the model as it was built then.")
            continue
        values = _grown(saved[name], tensor, old, schema) if old and schema else saved[name]
        if values.shape != tensor.shape:
            raise Refusal(
                f"model.init: {name} has the shape {list(values.shape)} in {_file(init)}, and {list(tensor.shape)} in "
                "this model. Build the model as it was built then."
            )
        tensor.copy_(values)


def _grown(values: torch.Tensor, like: torch.Tensor, old: Schema, new: Schema) -> torch.Tensor:
    if values.shape == like.shape or values.ndim != like.ndim:
        return values
    if old.columns and (values.shape[-1], like.shape[-1]) == (old.shape[0], new.shape[0]):
        sources = torch.from_numpy(old_inputs(old, new))
        values = values[..., sources] * (sources != NEW)
    if len(values) == len(old.classes) < len(new.classes) == len(like):
        start = values.min() if values.ndim == 1 else values.mean(0)
        values = torch.cat([values, start.expand(len(like) - len(values), *values.shape[1:])])
    return values


def _file(init: str) -> Path:
    return Path(init, MODEL_FILE) if Path(init).is_dir() else Path(init)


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
    new = old.model_copy(update={"columns": columns, "classes": classes})
    new.split_by, new.target_bounds = now.split_by, now.target_bounds
    new.class_counts = [counts.get(key_of(name), 1) for name in classes] if counts else []
    new.shape = [sum(column.width for column in columns)] if columns else old.shape
    return new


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
