"""A run's model: loading a finished one, with its preprocessing and class names, and exporting the newest one.

For an export a live run is asked, and a stopped one has the model in a checkpoint.
"""

import os
import shutil
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import nn

from mpifgm import config as configs
from mpifgm import serial
from mpifgm.compression.segments import Layout, Segment, common_segments
from mpifgm.config import RunConfig
from mpifgm.data.base import Arrays, Examples, Schema
from mpifgm.data.config import FILES
from mpifgm.data.hdf5 import Hdf5File
from mpifgm.data.images import ImageFolder, find_images
from mpifgm.data.stream import with_hog
from mpifgm.data.table.reader import Unlabelled
from mpifgm.errors import Refusal
from mpifgm.escaping import some_of
from mpifgm.learning import storage
from mpifgm.learning.scoring import Calibration, fit_input
from mpifgm.learning.storage import CALIBRATION, LEFT_OUT, MODEL_FILE, site_model_file
from mpifgm.records import live
from mpifgm.records.checkpoints import Checkpoints
from mpifgm.records.files import CONFIG_FILE, about, last_log, last_row, open_log, replacing
from mpifgm.records.live import say
from mpifgm.runtime.shared_model import initial_module
from mpifgm.runtime.site.checkpointing import read_tensors
from mpifgm.tensors.module import plain_name

_BATCH = 256


class Trained:
    """`model` is the torch module, in evaluation mode; `classes` names its outputs, or is empty for regression."""

    def __init__(self, model: nn.Module, schema: Schema, config: RunConfig, calibration: Calibration | None) -> None:
        self._calibration = calibration
        self.model, self.classes = model, schema.classes
        self._schema, self._config = schema, config

    @torch.no_grad()
    def predict(self, data: Any, id_column: str | None = None) -> pd.DataFrame:
        """One row an example. `data` is a path like the run's own data, or an array of raw inputs.

        A table's `id_column` is carried through, as it was written.
        """
        schema, table = self._schema, None
        if self._config.data.name == "table" and isinstance(data, str | os.PathLike) and Path(data).exists():
            table = Unlabelled(Path(data), self._config.data, schema, id_column)
            for doubt in table.doubts:
                warnings.warn(doubt, stacklevel=3)
        elif id_column is not None:
            raise Refusal("Only a table has a column to carry through. Leave out --id, or check the path.")
        examples = table.examples if table else self._examples(data)
        if not len(examples):
            raise Refusal("There are no examples to predict. Check the path.")
        hog = self._config.data.drift in ("virtual", "hybrid")
        parts = np.array_split(np.arange(len(examples)), -(-len(examples) // _BATCH))  # No row is left on its own.
        batches = (examples.take(rows)[0] for rows in parts)
        inputs = (fit_input(self.model, with_hog(x) if hog else x) for x in batches)
        outputs = torch.cat([self.model(x).float().cpu() for x in inputs])
        if len(wild := (~outputs.reshape(len(outputs), -1).isfinite().all(1)).nonzero()):
            where = table.file.place(int(wild[0])) if table else f"Example {int(wild[0]) + 1}"
            raise Refusal(f"{where} gives no finite prediction. Correct its values, which are missing or too large.")
        outputs = self._calibration(outputs) if self._calibration else outputs
        if not self.classes:
            values = outputs.reshape(len(outputs), -1).double().numpy() * schema.target_scale + schema.target_mean
            names = [f"prediction_{i + 1}" for i in range(values.shape[1])] if values.shape[1] > 1 else ["prediction"]
            frame = pd.DataFrame(values, columns=names)
        else:
            frame = pd.DataFrame({"prediction": [self.classes[index] for index in outputs.argmax(1).tolist()]})
            if self._config.model.is_network:
                frame["probability"] = outputs.softmax(1).amax(1).double().numpy().round(6)
        if self._config.data.name == "images" and isinstance(data, str | os.PathLike):
            frame["file"] = [str(file) for file in find_images(Path(data))]
        if table and id_column is not None:
            frame.insert(0, table.file.names[table.file.position(id_column, "--id")], table.ids, allow_duplicates=True)
        return frame

    def _examples(self, data: Any) -> Examples:
        name, shape = self._config.data.name, self._schema.shape
        if name == "text":
            raise Refusal("A language model has no table of predictions. Call mpifgm.load(DIR).model on token ids.")
        if isinstance(data, str | os.PathLike):
            path = Path(data)
            if not path.exists():
                raise Refusal(f"{path} does not exist. Check the path.")
            if name in FILES:
                reader = ImageFolder if name == "images" else Hdf5File
                return reader.inputs(path, self._config.data, self._schema)
            try:
                data = np.load(path)
            except (OSError, ValueError, EOFError) as error:
                raise Refusal(
                    f'A model of data.name = "{name}" takes its inputs as a .npy file, '
                    f"with examples of shape {tuple(shape)}; {path} is not one."
                ) from error
        x = np.asarray(data)
        if x.dtype.kind not in "biuf" or x.ndim < 2 or x[:1].size != np.prod(shape):
            raise Refusal(
                f"The model takes numbers of shape (examples, {str(shape)[1:-1]}), not {x.dtype} of {x.shape}."
            )
        if self._schema.integer_inputs:
            x = x.astype(np.int64)
        elif name == "mnist":
            x = (x / 255).astype(np.float32)
        elif x.dtype != np.uint8 or name == "digits":
            x = ((x.reshape(len(x), -1) - self._schema.input_mean) / self._schema.input_scale).astype(np.float32)
        return Arrays(x.reshape(len(x), *shape), np.zeros(len(x)))


def load(folder: str | os.PathLike[str], site: int | None = None) -> Trained:
    """The model of a finished run. If its config names a function of yours, that code is run.

    `site` counts from 1, and says whose `local` tensors and calibration the model is to have.
    """
    file = Path(folder, MODEL_FILE)
    if site is not None and Path(folder, site_model_file(site)).exists():
        file = Path(folder, site_model_file(site))
    elif site is not None and any(Path(folder).glob(site_model_file("*"))):
        raise Refusal(f"{folder} has no model of site {site}. Name a site of the run, counting from 1.")
    try:
        with safe_open(file, "pt") as opened:
            notes = opened.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise Refusal(f"{folder} has no readable {MODEL_FILE}. Name the --out folder of a finished run.") from error
    if "schema" not in notes:
        raise Refusal(f"{file} comes from your own loop. Load it into your model with safetensors.torch.load_file.")
    config, schema = configs.load(str(Path(folder, CONFIG_FILE))), Schema.stored(notes["schema"])
    with torch.random.fork_rng(devices=[]):
        model = initial_module(config, schema)
    saved = load_file(file)
    _check_the_rest(model, saved.keys(), config, schema, notes.get(LEFT_OUT), file)
    try:
        built = model.state_dict()
        names = {plain_name(name): name for name in built}
        model.load_state_dict(built | {names.get(name, name): value for name, value in saved.items()})
    except RuntimeError as error:
        raise Refusal(f"{config.model.name} no longer builds the model in {file}: {error}") from error
    calibration = Calibration.model_validate_json(notes[CALIBRATION]) if CALIBRATION in notes else None
    return Trained(model.eval(), schema, config, calibration)


def _check_the_rest(
    model: nn.Module, saved: Collection[str], config: RunConfig, schema: Schema, digest: str | None, file: Path
) -> None:
    """A file may leave out frozen parameters, which must then be built just as they were in training."""
    rules, missing = config.rules, storage.left_out(model, saved)
    if any(map(rules.is_local, missing)):
        raise Refusal(
            f"Each site of {file.parent} has its own {', '.join(config.local)}. Name a site of the run with --site or "
            "site=, counting from 1, or use the folder of a site that dialled in."
        )
    if missing and digest is None and config.model.init:  # Such a file does not say where its frozen part is from.
        storage.load_into(model, config.model.init, rules, 0, schema)
    are_frozen = all(isinstance(tensor, nn.Parameter) and not tensor.requires_grad for tensor in missing.values())
    if missing and (not are_frozen or digest not in (None, storage.digest_of_tensors(missing))):
        raise Refusal(
            f"{file} lacks {some_of(list(missing))}, and {config.model.name} no longer builds that as it did in "
            "training. Restore the function, and any file that it reads."
        )


def export(folder: Path, file: Path) -> None:
    if not file.parent.is_dir() or file.is_dir():
        raise Refusal(f"Cannot write {file}. Name a file in a folder that exists.")
    if not (own := last_log(folder)):
        raise Refusal(f"{folder} holds no run that has begun to train. Name the --out folder of one.")
    if not (live.read_status(folder) or {}).get("saves", True):
        raise Refusal(f"{folder} is of a site of mpifgm launch, which saves nothing. Name the coordinator's folder.")
    was_live = live.ask(folder, live.EXPORT)
    with open_log(own) as log:
        noted, has_finished = about(log), last_row(log, "outcome").get("status") == "finished"
    written = folder / (MODEL_FILE if has_finished else live.EXPORTED_FILE)
    if written.exists():
        with replacing(file) as draft:
            shutil.copyfile(written, draft)
    else:
        layout, tensors = _from_checkpoints(folder, noted)
        storage.write_state(layout, tensors, file, noted.get("schema"))
        if missing := [layout[index].name for index in common_segments(layout) if index not in tensors]:
            say(f"the file lacks the frozen {some_of(missing)}, which only the sites have")
    if was_live and file.resolve() != (folder / live.EXPORTED_FILE).resolve():  # It would soon be out of date.
        (folder / live.EXPORTED_FILE).unlink(missing_ok=True)


def _from_checkpoints(folder: Path, noted: dict[str, Any]) -> tuple[Layout, dict[int, torch.Tensor]]:
    """Rank 0's has the model if rank 0 was given it. Otherwise a site's has."""
    layout, at_rank_0 = None, Checkpoints(folder, 0)
    if state := at_rank_0.newest:
        layout, anchor = serial.as_type(tuple[Segment, ...], state["layout"]), state["merger"]["anchor"]
        if anchor and configs.validate(noted["config"]).definition.keeps_anchor:
            return layout, {index: torch.tensor(values) for index, values in anchor.items()}
    for site in [noted["site"]] if "site" in noted else range(1, noted["sites"] + 1):
        files = Checkpoints(folder, site)
        for number in files.intact[:1]:
            state = files.load(number, read_tensors)
            tensors = state["replica"]["weights"] | state["replica"]["anchor"]
            layout = serial.as_type(tuple[Segment, ...], state["layout"]) if "layout" in state else layout
            if layout and all(tensors[i].shape == each.shape for i, each in enumerate(layout) if each.is_trained):
                return layout, tensors
    raise Refusal(
        f"{folder} has no checkpoint with the whole shared model. Start the run again, and export it while it is live."
    )
