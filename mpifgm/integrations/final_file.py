"""Keeping a run's file true to the model, which a framework's last hooks may change, as by making its pruning final."""

from pathlib import Path

import torch
from safetensors import safe_open
from torch import nn

from mpifgm.learning.storage import digest_of_tensors, left_out, write_model
from mpifgm.records.files import replacing
from mpifgm.tensors.module import is_sharded


class FinalFile:
    def __init__(self, path: Path, model: nn.Module) -> None:
        self._path, self._model = path, model
        self._left_out, self._digest = set[str](), ""
        if path.exists() and not any(map(is_sharded, model.parameters())):
            with safe_open(path, "pt") as file:
                self._left_out = set(left_out(model, file.keys()))
            self._digest = digest_of_tensors(self._tensors())

    def update(self) -> None:
        if self._digest and self._digest != digest_of_tensors(tensors := self._tensors()):
            with replacing(self._path) as draft:
                write_model(tensors, draft)

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor.detach() for name, tensor in left_out(self._model, self._left_out).items()}
