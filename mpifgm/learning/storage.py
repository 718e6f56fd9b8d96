"""The final model as safetensors."""

from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save, save_file
from torch import nn

from mpifgm.compression.segments import Layout, common_segments, digest
from mpifgm.records.files import replacing
from mpifgm.tensors.module import plain_name

MODEL_FILE = "model.safetensors"
CALIBRATION = "calibration"
LEFT_OUT = "left_out"  # In a file's metadata, this is the digest of the tensors that it lacks.
_METADATA = {"format": "pt"}


def site_model_file(site: int | str) -> str:
    """In a folder that all sites share, this has a site's model with its local tensors."""
    return f"model-site-{site}.safetensors"


def left_out(module: nn.Module, saved: Collection[str]) -> dict[str, torch.Tensor]:
    """Sparse buffers are never saved, so they do not count."""
    own = {plain_name(name): value for name, value in module.state_dict(keep_vars=True).items()}
    return {
        name: value
        for name, value in own.items()
        if name not in saved and isinstance(value, torch.Tensor) and value.layout == torch.strided
    }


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
