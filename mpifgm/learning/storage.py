"""The final model as safetensors."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save, save_file

MODEL_FILE = "model.safetensors"
_METADATA = {"format": "pt"}


def site_model_file(site: int) -> str:
    """In a folder that all sites share, this has a site's model with its local tensors."""
    return f"model-site-{site}.safetensors"


def write_model(state: dict[str, torch.Tensor], path: Path, **metadata: str) -> None:
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(_unshared(state), path, _METADATA | metadata)
    except SafetensorError as error:
        raise OSError(f"cannot write the model to {path.parent}: {error}") from error
    path.chmod(mode)  # safetensors leaves its file readable by its owner alone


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
