"""The data sets that come with mpifgm: scikit-learn's two tables, and MNIST."""

import contextlib
import functools
import gzip
import os
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
from filelock import FileLock

from mpifgm.data.base import Arrays, Reader, Schema, Summary
from mpifgm.data.config import DataConfig
from mpifgm.errors import Refusal

MNIST_FILES = "train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"


class Embedded(Reader):
    def __init__(self, x: np.ndarray, labels: np.ndarray, classes: list[str], **scaling: list[float]) -> None:
        self.x, self.labels, self.classes, self._scaling = x, labels.astype(np.int64), classes, scaling

    def summarize(self, rows: np.ndarray) -> Summary:
        return {"shape": self.x.shape[1:], "classes": self.classes, **self._scaling}

    def load(self, rows: np.ndarray, schema: Schema) -> Arrays:
        indices = np.array([schema.classes.index(name) for name in self.classes])
        return Arrays(self.x[rows], indices[self.labels[rows]])


@functools.cache  # simulated sites share one reading
def digits() -> Embedded:
    from sklearn.datasets import load_digits

    data = load_digits()
    return Embedded((data.images[:, None] / 16).astype(np.float32), data.target, list("0123456789"), input_scale=[16])


@functools.cache
def breast_cancer() -> Embedded:
    from sklearn.datasets import load_breast_cancer

    data = load_breast_cancer()
    mean, scale, classes = data.data.mean(0), data.data.std(0), data.target_names.tolist()
    x = ((data.data - mean) / scale).astype(np.float32)
    return Embedded(x, data.target, classes, input_mean=mean.tolist(), input_scale=scale.tolist())


def mnist(config: DataConfig, part: str) -> Embedded:
    folder = _mnist_folder(config)
    images, labels = (_read_idx(_find(folder, name)) for name in MNIST_FILES if name.startswith(part))
    if images.ndim != 3 or labels.shape != images.shape[:1] or labels.max(initial=0) > 9:
        raise Refusal(f"The images and labels in {folder} do not match. Delete the folder to fetch it again.")
    return Embedded(images[:, None], labels, list("0123456789"))


def fetch_mnist(config: DataConfig) -> None:
    """Download what is missing. Each file appears whole or not at all, so readers need no lock.

    Rank 0 calls this before any site does. What a site then lacks is on its own host's disk.
    """
    folder = _mnist_folder(config)
    if _missing(folder):
        with FileLock(Path(tempfile.gettempdir(), f"mpifgm-{os.getuid()}-download.lock")):
            if missing := _missing(folder):
                _download(folder, missing)


def _missing(folder: Path) -> list[str]:
    return [name for name in MNIST_FILES if not _find(folder, name).exists()]


def _download(folder: Path, missing: list[str]) -> None:
    from torchvision.datasets import MNIST

    existing = next(parent for parent in (folder, *folder.resolve().parents) if parent.is_dir())
    try:
        with tempfile.TemporaryDirectory(dir=existing) as scratch, contextlib.redirect_stdout(sys.stderr):
            MNIST(scratch, download=True)
            folder.mkdir(parents=True, exist_ok=True)
            for name in missing:
                (Path(scratch, "MNIST", "raw", f"{name}.gz")).replace(folder / f"{name}.gz")
    except (OSError, RuntimeError) as error:
        raise Refusal(
            f"{folder / missing[0]}.gz is missing and could not be downloaded ({str(error).splitlines()[0]}) "
            "Set data.path to a folder that holds MNIST/raw."
        ) from error


def _mnist_folder(config: DataConfig) -> Path:
    root = Path(config.path or Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "mpifgm"))
    found = (folder for folder in (root, root / "raw") if _find(folder, MNIST_FILES[0]).exists())
    return next(found, root / "MNIST" / "raw")


def _find(folder: Path, name: str) -> Path:
    return folder / name if (folder / name).exists() else folder / f"{name}.gz"


@functools.lru_cache(maxsize=4)  # simulated sites share one reading
def _read_idx(path: Path) -> np.ndarray:
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(data, ">u4", data[3], 4)
        return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, zlib.error, ValueError, IndexError) as error:
        raise Refusal(f"{path} is truncated or damaged ({error}). Delete it to fetch it again.") from error


def forget_files() -> None:
    """Drop whole data sets from memory once every shard has been cut from them."""
    _read_idx.cache_clear()
