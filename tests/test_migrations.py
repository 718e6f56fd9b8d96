"""What formats 1 and 2 stored means today what it meant then. test_checkpoints.py resumes their runs."""

import json

import numpy as np
import pytest
from support import TESTS, configure, simulate, simulator

from mpifgm import config as configs
from mpifgm import serial
from mpifgm.migrations import ans


def test_payloads_that_constriction_coded_are_read_without_it():
    for blocks, positions, values in serial.loads(bytearray((TESTS / "samples/payloads/format-2.bin").read_bytes())):
        entries = ans.entries_of(blocks)
        assert np.array_equal(entries.positions, positions) and np.array_equal(entries.values, values)


@pytest.mark.parametrize("format", [1, 2])
def test_an_old_config_gets_a_key_for_each_default_that_has_changed(format):
    config = configure(f"format={format} statistics=[]")
    assert (config.format, config.sync.recipe, config.data.literal) == (3, f"fixed-{format}", format == 1)
    assert config.statistics == [] and configure(f"format={format}").statistics == ["*"]
    assert configs.validate(json.loads(json.dumps(config.table()))) == config


def test_a_config_that_names_no_format_resumes_an_old_run_as_it_was(out, capsys):
    simulate(out, "format=1")
    assert simulate(out, "stop.batches=150").config["sync"]["recipe"] == "fixed-1"
    assert simulator(out, "stop.batches=180 format=2").run() == 2 and "holds a run with" in capsys.readouterr().err
