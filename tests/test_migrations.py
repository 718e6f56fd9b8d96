"""What earlier releases stored opens whole, and trains on under the algorithm of today."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from support import TESTS, configure, simulate
from test_checkpoints import batches_logged

import mpifgm
from mpifgm import cli, serial
from mpifgm import config as configs
from mpifgm.migrations import checkpoints
from mpifgm.records.checkpoints import Checkpoints
from mpifgm.runtime.site.checkpointing import read_tensors
from mpifgm.runtime.site.runner import SiteRunner
from mpifgm.tensors.module import Tensors

SAMPLES = sorted((TESTS / "samples").glob("format-*/*"))


def test_payloads_that_constriction_coded_are_read_without_it():
    for blocks, positions, values in serial.loads(bytearray((TESTS / "samples/payloads/format-2.bin").read_bytes())):
        entries = checkpoints.entries_of(blocks)
        assert np.array_equal(entries.positions, positions) and np.array_equal(entries.values, values)


@pytest.mark.parametrize("format", [1, 2, 3])
def test_an_old_config_loses_the_keys_that_have_gone(format):
    config = configure(f"format={format} sync.recipe=fixed-2 data.literal=true")
    assert config == configure() == configs.validate(json.loads(json.dumps(config.table())))
    with pytest.raises(mpifgm.Refusal, match="sync.recipe is no longer a config key"):
        configure("sync.recipe=fixed-2")


def stored(folder, rank):
    """The newest checkpoint as it was written, and not as it is read today."""
    files = Checkpoints(folder, rank)
    with mock.patch("mpifgm.records.checkpoints.upgraded", lambda state: state):
        return files.load(files.numbers()[0], read_tensors if rank else None)


def resume(out, batches):
    sites = mpifgm.Run(out).sites
    assert cli.main(f"run {out}/config.toml stop.batches={batches} --out {out} --sites {sites} --simulate".split()) == 0


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_what_earlier_releases_stored_opens_and_resumes_with_its_weights_and_optimisers(out, sample, monkeypatch):
    shutil.copytree(sample, out)
    run, begin, compared = mpifgm.Run(out), SiteRunner.begin, []
    assert len(run.table("batches")) == run.summary()["batches"] > 0
    assert not (out / "model.safetensors").exists() or mpifgm.load(out).classes

    def compare(runner, **how):
        old, workload = stored(sample, runner.node.rank), runner.workload
        for part in {"weights", "anchor"} & old["replica"].keys():
            torch.testing.assert_close(workload.replica.state_dict()[part], old["replica"][part], rtol=0, atol=0)
        for name, state in old["objects"].items():
            now = workload.objects[name].state_dict()
            torch.testing.assert_close(now.get("state", now), state.get("state", state), rtol=0, atol=0)
        compared.append(runner.node.rank)
        begin(runner, **how)

    monkeypatch.setattr(SiteRunner, "begin", compare)
    resume(out, 100)
    assert len(compared) == run.sites
    assert all(batches == list(range(1, 100 // run.sites + 1)) for batches in batches_logged(out).values())


def test_what_a_dense_codec_had_not_sent_reaches_the_model_under_the_sparse_one(out):
    shutil.copytree(sample := TESTS / "samples/format-2/residuals", out)
    sites, merger = [stored(sample, rank)["replica"] for rank in (1, 2)], stored(sample, 0)["merger"]
    resume(out, 50)
    assert mpifgm.Run(out).summary()["sync"]["codec"] == "sparse"
    for index, final in enumerate(mpifgm.load(out).model.parameters()):
        unsent = [site["weights"][index] - site["reference"][index] + site["residuals"][index] for site in sites]
        expected = sum(unsent) / 2 + torch.from_numpy(merger["anchor"][index] + merger["residuals"][index])
        assert sites[0]["residuals"][index].any() and torch.allclose(final, expected, rtol=0, atol=2e-7)


def test_a_run_of_format_1_keeps_its_held_out_rows_under_the_command_that_began_it(out, monkeypatch):
    shutil.copytree(TESTS / "samples/format-1/round-under-way", out)
    words = "model.hidden=56 stop.batches=100 timing=lockstep network.delay=2 evaluation.every=0"
    assert simulate(out, words, 2).summary()["accuracy"] > 0.85
    assert json.loads(mpifgm.Run(out).about()["schema"])["split_by"] == "position"


def test_a_script_of_format_1_keeps_its_layout_though_its_optimiser_has_a_parameter_outside_the_model():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD([*model.parameters(), torch.nn.Parameter(torch.ones(1))])
    names = Checkpoints(TESTS / "samples/format-1/fgm", 1).newest["names"]
    assert [segment.name for segment in Tensors(model, None, [optimizer], names).layout] == ["weight", "bias"]
