"""A model is whole or it is refused, and a user's text stays text."""

import io
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import TOYS, simulate, simulator, weights
from test_consortium import patients, tables

import mpifgm
from mpifgm import cli
from mpifgm.escaping import write_csv
from mpifgm.runtime import messages as m
from mpifgm.runtime.site.disclosure import Gate

BODY = f"model.name={TOYS}:with_a_body"
FROZEN = f"{BODY} model.args.freeze=true save=trained"


def test_a_frozen_body_from_model_init_is_in_every_later_model(tmp_path):
    first = simulate(tmp_path / "0", BODY).path
    for number in (1, 2):
        simulate(tmp_path / str(number), f"{FROZEN} model.init={tmp_path / str(number - 1)} seed={number}")
    assert torch.equal(mpifgm.load(tmp_path / "2").model[1].weight, weights(first)["1.weight"])


def test_a_frozen_body_that_is_built_otherwise_than_in_training_is_refused(out):
    simulate(out, FROZEN)
    assert "1.weight" not in weights(out) and mpifgm.load(out)
    (out / "config.toml").write_text((out / "config.toml").read_text().replace("seed = 0", "seed = 1"))
    with pytest.raises(mpifgm.Refusal, match="lacks 1.weight, 1.bias"):
        mpifgm.load(out)


@pytest.mark.parametrize("site", [None, 0, 3])
def test_local_layers_need_a_site_of_the_run(tmp_path, out, site):
    simulate(out, f'{tables(tmp_path, patients(100, 1), patients(100, 2))} local=["fc2"] save=trained', 2)
    with pytest.raises(mpifgm.Refusal, match="Name a site"):
        mpifgm.load(out, site)


def test_no_escape_sequence_in_a_name_reaches_the_terminal(tmp_path, out, capsys):
    frame = patients(200, 1).replace({"yes": "\x1b[2Jyes\u202e"}).rename(columns={"ill": "\x9b2Jill"})
    words = tables(tmp_path, frame)
    simulate(out, words, 1)
    assert cli.main(["summary", str(out)]) == 0 and simulator(out / "no", f"{words} data.label=il", 1).run() == 2
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    write_csv([mpifgm.load(out).classes], terminal)
    said = "".join(capsys.readouterr()) + terminal.getvalue()
    assert "\\x1b[2Jyes" in said and not set("\x1b\x9b\u202e") & set(said)


def test_a_heartbeat_may_pass_the_gate_while_its_record_is_first_written(tmp_path, monkeypatch):
    gate, is_writing = Gate(1, hides_paths=False), threading.Event()
    monkeypatch.setattr(os, "fsync", lambda file: is_writing.is_set() or is_writing.set() or time.sleep(0.2))
    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(gate.keep_record_in, tmp_path / "disclosed.json")
        is_writing.wait()
        gate(m.Heartbeat(pieces=1))
        opening.result()
    assert "progress" in json.loads((tmp_path / "disclosed.json").read_text())
