"""Keeping a rehearsed script's writes away from the user's files.

A write goes to a stand-in in a scratch folder, and a removal does nothing. Until the script trains, it may still make
new files where it likes, as it may be fetching its data. Caches are always left to it.
"""

import builtins
import bz2
import functools
import io
import os
import shutil
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import safetensors.torch
import torch

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CACHES = ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME")


class Sandbox:
    def __init__(self, scratch: Path) -> None:
        self._scratch, self.takes_new_files = scratch, False
        self._stand_ins: dict[Path, Path] = {}
        self._made: set[Path] = set()
        caches = [Path(os.environ[name]) for name in _CACHES if os.environ.get(name)]
        self._free = [
            path.resolve() for path in (scratch, Path("/dev"), Path("/proc"), Path.home() / ".cache", *caches)
        ]
        os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)
        self._divert(builtins, "open", 0, lambda path, mode="r", *_, **__: bool(set(mode) & set("wax+")))
        io.open = builtins.open
        vars(tarfile)["bltn_open"] = vars(bz2)["_builtin_open"] = builtins.open
        os.system = lambda command: 0  # There is no telling what a shell would do.
        self._divert(os, "open", 0, lambda path, flags, *_, **__: bool(flags & _WRITING))
        self._divert(h5py.File, "__init__", 1, lambda file, name, mode="r", *_, **__: mode != "r")
        # These write from native code.
        self._divert(torch._C, "PyTorchFileWriter", 0)
        self._divert(torch.jit.ScriptModule, "save", 1)
        self._divert(torch.jit.RecursiveScriptModule, "save", 1)
        self._divert(safetensors.torch, "serialize_file", 1)
        for owner, name in ((os, "remove"), (os, "unlink"), (os, "rmdir"), (os, "truncate"), (shutil, "rmtree")):
            self._skip(owner, name, slice(0, 1))
        for name in ("rename", "replace"):
            self._skip(os, name, slice(0, 2))
        for name in ("link", "symlink", "mkdir"):
            self._skip(os, name, slice(0, 1) if name == "mkdir" else slice(1, 2))

    def _is_kept(self, name: Any) -> bool:
        """Whether the script must not change this file."""
        if not isinstance(name, str | bytes | os.PathLike):
            return False
        path = Path(os.fsdecode(name)).resolve()
        if any(map(path.is_relative_to, self._free)):
            return False
        if not (self.takes_new_files or os.path.lexists(path)):
            self._made.add(path)
        return self.takes_new_files or path not in self._made

    def _divert(
        self, owner: Any, name: str, position: int, writes: Callable[..., bool] = lambda *_, **__: True
    ) -> None:
        original = getattr(owner, name)

        @functools.wraps(original, updated=())
        def diverted(*arguments: Any, **named: Any) -> Any:
            if len(arguments) <= position:  # The file is given by name.
                arguments = *arguments, named.pop(next(key for key in ("file", "path", "name", "f") if key in named))
            before, target, after = arguments[:position], arguments[position], arguments[position + 1 :]
            if isinstance(target, str | bytes | os.PathLike):
                path = Path(os.fsdecode(target)).absolute()
                if writes(*arguments, **named) and self._is_kept(path):
                    self._stand_ins.setdefault(path, self._scratch / f"stand-in-{len(self._stand_ins)}")
                target = str(self._stand_ins[path]) if path in self._stand_ins else target
            return original(*before, target, *after, **named)

        setattr(owner, name, diverted)

    def _skip(self, owner: Any, name: str, changed: slice) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def skipping(*arguments: Any, **named: Any) -> Any:
            # Only a walk through a folder that may be removed gives a descriptor.
            if named.get("dir_fd") is None and any(map(self._is_kept, (*arguments, *named.values())[changed])):
                return None
            return original(*arguments, **named)

        setattr(owner, name, skipping)
