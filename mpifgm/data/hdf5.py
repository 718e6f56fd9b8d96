"""An HDF5 file with one example a row in the data set `x`, and its label in `y` or in `data.label`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from mpifgm.compression.segments import checksum
from mpifgm.data import keys
from mpifgm.data.base import Arrays, Reader, Schema, Summary, check_class_count, class_indices
from mpifgm.data.config import DataConfig
from mpifgm.errors import Refusal

_SLAB_BYTES = 1 << 22


class Hdf5File(Reader):
    def __init__(self, path: Path, config: DataConfig) -> None:
        self.path, label = path, str(config.label or "y")
        with _dataset(path, "x") as x, _dataset(path, label) as y:
            if len(x) != len(y):
                raise Refusal(f"{path} has {len(x)} rows in x but {len(y)} in {label}. Give each example one label.")
            self.shape = _example_shape(x)
            self.y = np.asarray(y.asstr()[:] if h5py.check_string_dtype(y.dtype) else y[:]).reshape(len(y), -1)
        floats = self.y.dtype.kind == "f"
        if floats and not np.isfinite(self.y).all():
            raise Refusal(f"{path}: {label} holds NaN or infinity. Correct or remove those examples.")
        self.regression = config.task == "regression" or (config.task == "auto" and floats and bool((self.y % 1).any()))
        if not self.regression and self.y.shape[1] > 1:
            raise Refusal(
                f'{path}: {label} has several columns. Store one class an example, or set data.task = "regression".'
            )
        values, self.labels = np.unique(self.y[:, 0], return_inverse=True)
        if not self.regression:
            check_class_count(len(values))
        self.classes = [] if self.regression else [f"{value:.15g}" if floats else str(value) for value in values]

    @classmethod
    def inputs(cls, path: Path, config: DataConfig, schema: Schema) -> Arrays:
        x = _read(path, None, schema)
        return Arrays(x, np.zeros(len(x)))

    def lots(self) -> np.ndarray:
        """An HDF5 data set grows at its end, so a row's number serves as its key."""
        return keys.lots(keys.mixed(np.arange(len(self.labels))))

    def digest(self) -> str:
        return checksum(self.labels, np.array(self.shape)).hex()

    def summarize(self, rows: np.ndarray) -> Summary:
        counts = dict(zip(self.classes, np.bincount(self.labels).tolist(), strict=False))
        return {"shape": self.shape, "classes": counts, "targets": self.y.shape[1]}

    def load(self, rows: np.ndarray, schema: Schema) -> Arrays:
        if self.regression:
            return Arrays(_read(self.path, rows, schema), self.y[rows].astype(np.float32))
        return Arrays(_read(self.path, rows, schema), class_indices(self.classes, schema, self.path)[self.labels[rows]])


@contextmanager
def _dataset(path: Path, name: str) -> Iterator[h5py.Dataset]:
    try:
        with h5py.File(path, "r", locking=False) as file:
            if not isinstance(file.get(name), h5py.Dataset) or not file[name].shape:
                raise Refusal(
                    f"{path} has no data set {name!r}, only {list(file)}. "
                    "Name the inputs x, and the labels y or data.label."
                )
            yield file[name]
    except OSError as error:
        raise Refusal(f"{path} is not a readable HDF5 file ({error}). Write it again.") from error


def _example_shape(x: h5py.Dataset) -> tuple[int, ...]:
    """A two-dimensional example is an image with one channel."""
    return (1, *x.shape[1:]) if x.ndim in (1, 3) else x.shape[1:]


def _read(path: Path, rows: np.ndarray | None, schema: Schema) -> np.ndarray:
    with _dataset(path, "x") as x:
        if list(_example_shape(x)) != schema.shape or x.dtype.kind not in "biuf":
            raise Refusal(
                f"{path}: x holds {x.dtype} of shape {x.shape[1:]}. It needs numbers of shape {tuple(schema.shape)}."
            )
        rows = np.arange(len(x)) if rows is None else rows
        values = np.empty((len(rows), *x.shape[1:]), np.uint8 if x.dtype == np.uint8 else np.float32)
        slab = max(1, _SLAB_BYTES * len(x) // max(1, x.nbytes))
        for start in range(0, len(x), slab):
            low, high = np.searchsorted(rows, (start, start + slab))
            values[low:high] = x[start : start + slab][rows[low:high] - start]
            if not np.isfinite(values[low:high]).all():
                raise Refusal(f"{path}: x holds NaN or infinity between rows {start} and {start + slab}. Correct them.")
    return values.reshape(len(rows), *schema.shape)
