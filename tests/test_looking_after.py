"""`mpifgm status`, `stop` and `export`, and the weights that need not be sent."""

import sys

import pytest
import torch
from safetensors.torch import load_file
from support import PACED, SMALL, cli, mpirun, python, simulate, wait_until, weights
from test_serving import OWN_STREAM, Cluster

import mpifgm

pytestmark = pytest.mark.slow

TIED = """
import sys, time, torch, mpifgm
me = mpifgm.init(device="cpu")
torch.manual_seed(0)
base, tied = torch.nn.Linear(300, 300).requires_grad_(False), torch.nn.Linear(4, 4)
model = torch.nn.ModuleDict({"base": base, "first": tied, "again": tied})
if me.index == 2:  # It comes late, and has built another base.
    torch.nn.init.zeros_(base.weight)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
with mpifgm.join(model, optimizer, out=sys.argv[1], save="trained") as site:
    for step in range(site.steps, int(sys.argv[2])):
        base.bias.requires_grad_(step >= 20)
        optimizer.zero_grad()
        (loss := (tied(base(torch.ones(300) * me.index)[:4]) - 1).square().mean()).backward()
        optimizer.step()
        site.log({"loss": loss})
        time.sleep(0.01)
torch.save(model.state_dict(), f"{me.index}.pt")
"""


def test_a_live_run_and_its_site_are_shown_exported_and_stopped(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.invite("a", "b")
        serve = cluster.serve(f"demo {SMALL} {PACED} stop.batches=100000")
        a, _ = (cluster.connect(name, OWN_STREAM) for name in "ab")
        wait_until(lambda: cluster.batches(1) and cluster.batches(2))
        for folder in ("run", "a"):
            shown = wait_until(lambda: "not known" not in (text := cli("status", tmp_path / folder).stdout) and text)  # noqa: B023
            assert "training" in shown and "time left: 0:" in shown
            assert cli("export", tmp_path / folder, tmp_path / f"{folder}.safetensors").returncode == 0
        assert "stopped: interrupted" in cli("stop", tmp_path / "a").stdout and a.wait(30) == 75
        assert "stopped: interrupted" in cli("stop", cluster.out).stdout and serve.wait(30) == 75
    assert cli("export", cluster.out, tmp_path / "stopped.safetensors").returncode == 0
    files = [load_file(tmp_path / f"{name}.safetensors") for name in ("run", "a", "stopped")]
    assert all(file.keys() == files[0].keys() and any(value.any() for value in file.values()) for file in files)


def test_a_finished_run_exports_its_final_model(out, tmp_path):
    simulate(out)
    assert cli("export", out, tmp_path / "model").returncode == 0
    assert (tmp_path / "model").read_bytes() == (out / "model.safetensors").read_bytes()
    assert "not running: finished" in cli("stop", out).stdout


@pytest.mark.parametrize("command", ["stop", "export"])
def test_a_folder_that_holds_no_run_is_refused(tmp_path, command):
    done = cli(command, tmp_path, *[tmp_path / "model"] * (command == "export"))
    assert done.returncode == 2 and "Name the --out folder" in done.stderr and not list(tmp_path.iterdir())


def test_a_stopped_script_exports_a_tied_tensor_under_each_name_from_its_sites_checkpoint(tmp_path):
    stopping = TIED.replace(
        "time.sleep(0.01)", "step == 40 and __import__('signal').raise_signal(10); time.sleep(0.01)"
    )
    assert mpirun(3, sys.executable, "-c", stopping, "run", 9999, cwd=tmp_path).returncode == 75
    assert cli("export", "run", "model", cwd=tmp_path).returncode == 0
    exported = load_file(tmp_path / "model")
    assert len(exported) == 6 and torch.equal(exported["first.weight"], exported["again.weight"])


def test_a_frozen_base_is_uploaded_only_for_a_newcomer_that_lacks_it(tmp_path):
    def site(name, steps):
        return cluster.start(name, python("-c", TIED, name, steps), MPIFGM_INVITE=f"{name}.invite")

    with Cluster(tmp_path) as cluster:
        cluster.invite("a", "b", "c")
        processes = [cluster.serve("--sites 2"), site("a", 600), site("b", 600)]
        wait_until(lambda: cluster.batches(1) > 40)
        assert wait_until(lambda: mpifgm.Run(cluster.out).summary()["bytes_total"]) < 300 * 300 * 4
        cluster.finish(*processes, site("c", 40))
    first, late = (torch.load(tmp_path / f"{index}.pt") for index in (0, 2))
    assert all(torch.equal(first[name], late[name]) for name in first)
    assert "base.bias" in weights(cluster.out) and "base.weight" not in weights(cluster.out)
