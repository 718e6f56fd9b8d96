"""The final model as safetensors."""

import torch
from safetensors.torch import save
from torch import nn

MODEL_FILE = "model.safetensors"


def model_bytes(module: nn.Module, **metadata: str) -> bytes:
    """A tied tensor is stored under each of its names, so that a strict `load_state_dict` takes the file."""
    tensors, stored = {}, set()
    for name, value in module.state_dict().items():
        if isinstance(value, torch.Tensor):
            tensor = value.cpu().contiguous()
            memory = tensor.untyped_storage().data_ptr()
            tensors[name] = tensor.clone() if memory in stored else tensor
            stored.add(memory)
    return save(tensors, {"format": "pt"} | metadata)
