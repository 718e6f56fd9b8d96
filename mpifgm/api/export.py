"""The newest shared model in a run's folder. A live run is asked for it, and a stopped one has it in a checkpoint."""

import shutil
from pathlib import Path
from typing import Any

import torch

from mpifgm import config as configs
from mpifgm import serial
from mpifgm.compression.segments import Layout, Segment, common_segments
from mpifgm.errors import Refusal
from mpifgm.learning.storage import MODEL_FILE, write_state
from mpifgm.records import requests, status
from mpifgm.records.checkpoints import Checkpoints
from mpifgm.records.files import about, find_logs, last_row, open_log, replacing
from mpifgm.runtime.node import say
from mpifgm.runtime.site.checkpointing import read_tensors
from mpifgm.tensors.rules import some_of


def export(folder: Path, file: Path) -> None:
    if not file.parent.is_dir() or file.is_dir():
        raise Refusal(f"Cannot write {file}. Name a file in a folder that exists.")
    if not (logs := find_logs(folder)):
        raise Refusal(f"{folder} holds no run that has begun to train. Name the --out folder of one.")
    if not (status.read(folder) or {}).get("saves", True):
        raise Refusal(f"{folder} is of a site of mpifgm launch, which saves nothing. Name the coordinator's folder.")
    was_live = requests.ask(folder, requests.EXPORT)
    own = logs[min(logs)]
    with open_log(own[max(own)]) as log:
        noted, has_finished = about(log), last_row(log, "outcome").get("status") == "finished"
    written = folder / (MODEL_FILE if has_finished else requests.EXPORTED_FILE)
    with replacing(file) as draft:
        if written.exists():
            shutil.copyfile(written, draft)
        else:
            layout, tensors = _from_checkpoints(folder, noted)
            write_state(layout, tensors, draft, noted.get("schema"))
            if missing := [layout[index].name for index in common_segments(layout) if index not in tensors]:
                say(f"the file lacks the frozen {some_of(missing)}, which only the sites have")
    if was_live and file.resolve() != (folder / requests.EXPORTED_FILE).resolve():  # It would soon be out of date.
        (folder / requests.EXPORTED_FILE).unlink(missing_ok=True)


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
