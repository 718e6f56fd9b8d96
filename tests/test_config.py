import subprocess
import sys
import tomllib

import pytest
from support import ROOT

from mpifgm import Refusal, cli
from mpifgm import config as configs
from mpifgm.protocols import PROTOCOLS
from mpifgm.settings import flatten

HUNDRED = ",".join(map(str, range(1, 101)))


def test_numbers_are_numbers(tmp_path):
    (tmp_path / "a.toml").write_text("[protocol]\nthreshold = 8e-4\n[stop]\nbatches = 1e3")
    assert configs.load(str(tmp_path / "a.toml")).protocol.threshold == 8e-4
    config = configs.load(
        "demo", ["protocol.threshold=8e-4", "optimizer.lr=.5", "stop.batches=1e3", "protocol.name=DMS"]
    )
    assert (config.protocol.threshold, config.optimizer.lr, config.stop.batches) == (8e-4, 0.5, 1000)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("optimizer.lr=fast", "optimizer.lr should be a valid number, not 'fast'"),
        ("protocol.threshold=-1", "protocol.threshold should be 'auto' or greater than 0"),
        ("protocol.threshold=nan", "protocol.threshold should be"),
        ("seed=true", "seed should be a valid integer"),
        ("protocol.treshold=1", "Did you mean protocol.threshold"),
        ("optimiser.lr=1", "Did you mean optimizer.lr"),
        ("lr=1", "Did you mean optimizer.lr"),
        ("protocol.period=3", "belongs to periodic, async, consensus, not to fgm"),
        ("protocol=dms", "Write protocol.name=dms"),
        ("model=mlp", "model is a table"),
        ("protocol.name=sgd", "should be one of fgm"),
        ("data.name=cifar", "data.name should be digits"),
        ("data.name=table", "needs data.path"),
        ("sync.budget=lots", "a size such as"),
        ("sync.budget=1MB protocol.name=dms", "cannot steer dms"),
        ("network.delay=3", "lockstep"),
        ("model.name=elm sync.bits=4", "break an ELM's K"),
        ("data.drift=virtual", "adds features"),
        ("data.drift=relabel data.validation=0.1", "from before data.drift"),
        ("format=5", "newer mpifgm"),
        ("threshold", "not an override"),
    ],
)
def test_a_bad_key_or_value_is_named(words, message):
    with pytest.raises(Refusal, match=message):
        configs.load("demo", words.split())


def test_a_budget_needs_a_known_length(tmp_path):
    (tmp_path / "a.toml").write_text('sync.budget = "1MB"\nstop.seconds = 5')
    with pytest.raises(Refusal, match="known length"):
        configs.load(str(tmp_path / "a.toml"))


def test_changing_the_protocol_carries_shared_keys_over():
    assert configs.load("paper-cnn", ["protocol.name=dms"]).protocol.threshold == 8e-2
    assert configs.load("paper-cnn", ["protocol.name=periodic"]).protocol.period == 32
    assert configs.load("mnist", ["optimizer.name=RMSprop"]).optimizer.args == {}


@pytest.mark.parametrize("preset", configs.preset_names())
def test_a_saved_config_is_complete_and_means_the_same(preset):
    config = configs.load(preset, ["data.path=book.txt"] * (preset == "gpt")).settled()
    assert configs.validate(tomllib.loads(config.toml())) == config


def test_paths_follow_the_config_file_as_windows_saves_it(tmp_path):
    text = '\ufeff[data]\r\nname = "Table"\r\npath = "in/{site}.csv"\r\n[model]\r\nname = "net.py:build"\r\n'
    (tmp_path / "a.toml").write_text(text, newline="")
    config = configs.load(str(tmp_path / "a.toml"))
    assert (config.data.path, config.model.name) == (
        f"{tmp_path}/in/{{site}}.csv",
        f"{tmp_path}/net.py:build",
    )


def test_every_key_is_documented():
    keys = {key for key, _ in flatten(configs._blank(configs.RunConfig))}
    keys |= {f"protocol.{key}" for protocol in PROTOCOLS for key in configs.protocol_keys(protocol)}
    page = (ROOT / "docs/config.md").read_text()
    assert [key for key in sorted(keys) if f"`{key}`" not in page] == []


def test_importing_help_and_analysis_load_neither_mpi_nor_torch():
    script = """
import sys, mpifgm, mpifgm.cli, mpifgm.report.page, mpifgm.cli.run
mpifgm.Run, mpifgm.SimulatedMonitor, mpifgm.cli.main(["run", "demo", "--dry-run"])
assert not {"torch", "mpi4py"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run demo --sites 100000 --simulate", "4,096"),
        ("run demo model.hidden=1000000000 --sites 1 --simulate", "model.hidden"),
        ("run gpt data.path=deep.toml model.hidden=1048576 data.context=8 --sites 1 --simulate", "this host has"),
        ("run deep.toml --sites 1 --simulate", "deep"),
        (f"sweep demo seed={HUNDRED} stop.batches={HUNDRED} model.hidden={HUNDRED} --simulate", "10,000"),
    ],
    ids=["sites", "width", "memory", "nesting", "cells"],
)
def test_what_is_past_a_limit_is_refused_with_one_line(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "deep.toml").write_text("seed = " + "[" * 5000 + "]" * 5000)
    assert cli.main(words.split()) == 2
    (said,) = capsys.readouterr().err.splitlines()
    assert message in said
