"""Starting from a saved model, which `model.init` names."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import nn

from mpifgm.compression.segments import Rule
from mpifgm.data.base import Schema
from mpifgm.data.continuation import NEW, old_inputs
from mpifgm.errors import Refusal
from mpifgm.learning.storage import MODEL_FILE, site_model_file
from mpifgm.tensors.module import is_sharded, plain_name
from mpifgm.tensors.rules import Rules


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
            if getattr(tensor, "requires_grad", False) and rules.of(name, tensor, False) != Rule.LOCAL:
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
