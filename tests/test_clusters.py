"""What a first day on a cluster meets: `check`, `plan`, GPUs, proxies and tunnels."""

import json
import socket
import time

import pytest
import torch
from relay import Relay, free_port
from support import SMALL, cli
from test_serving import cluster  # noqa: F401
from torch import nn

import mpifgm
from mpifgm.api import hooks, site
from mpifgm.api.loop import Alone
from mpifgm.cli import main
from mpifgm.config import StopConfig
from mpifgm.runtime import placement
from mpifgm.runtime.drivers.checkup import problems
from mpifgm.runtime.site.group.collectives import backend_for
from mpifgm.transport.grpc import client
from mpifgm.transport.invitations import Invitations, checked_address


@pytest.mark.slow
def test_check_lists_the_ranks_and_trains_with_each_codec():
    done = cli("check", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["problems"], len(report["ranks"])) == (0, [], 3), done.stderr
    assert [codec["accuracy"] > 0.8 for codec in report["codecs"]] == [True] * 3


def test_check_names_a_shared_gpu_a_slow_link_and_copies_that_differ():
    def rank(number, uuid, bits=1e10):
        own = {"rank": number, "host": "a", "uuid": uuid, "gpus": 4, "mpifgm": "1"}
        return own | {"bits_a_second": bits, "round_trip_seconds": 1e-4}

    assert problems([rank(0, ""), rank(1, "x"), rank(2, "y")], []) == []
    ranks = [rank(0, ""), rank(1, "x"), rank(2, "x"), rank(3, "y", 1e8)]
    shared, slow, differing = problems(ranks, [{"codec": "dense", "fault": "the copies differ"}])
    assert "[1, 2] share a GPU while another" in shared and "rank 3 is slow" in slow and "copies differ" in differing


def test_plan_follows_the_keys(capsys):
    def plan(*keys):
        assert main(["plan", "--parameters", "1B", "--sites", "8", "--step-seconds", "1", "--json", *keys]) == 0
        return json.loads(capsys.readouterr().out)

    assert plan("sync.saving=1000")["saving"] == pytest.approx(1000, rel=0.1)
    assert plan("sync.link=10Mbit")["site_link_bits_a_second"] <= 10e6 < plan()["site_link_bits_a_second"]
    assert plan("stop.batches=800", "--link", "1Gbit")["step_seconds"]["ddp"] == pytest.approx(1 + 28)
    assert cli("plan", "--parameters", "many", "--sites", 2, "--step-seconds", 1).returncode == 2


PLANNED = """
import os, pathlib, time, torch
{begin}
model = torch.nn.Sequential(torch.nn.Linear(100, 100).requires_grad_(False), torch.nn.Linear(100, 10 * sites))
optimizer = torch.optim.Adam(model[1].parameters())
print("the script's own")
try:
    with {block}:
        while True:
            for _ in range(2):
                {model}(torch.randn(4, 100)).sum().backward()
                time.sleep(0.02)
            optimizer.step()
finally:
    pathlib.Path("overwritten").touch()
"""
FOR_TORCHRUN = 'torch.distributed.init_process_group("gloo"); sites = torch.distributed.get_world_size()'


@pytest.mark.parametrize(
    ("begin", "block", "model"),
    [
        (
            FOR_TORCHRUN,
            "torch.enable_grad(), (ddp := torch.nn.parallel.DistributedDataParallel(model)).no_sync()",
            "ddp",
        ),
        ("import mpifgm; sites = mpifgm.init().count", "mpifgm.join(model, optimizer)", "model"),
    ],
)
def test_plan_rehearses_a_script_as_one_of_its_sites(tmp_path, begin, block, model):
    (tmp_path / "train.py").write_text(PLANNED.format(begin=begin, block=block, model=model))
    done = cli("plan", "--json", "--sites", 3, "--steps", 100, "--link", "1Mbit", "train.py", "--json", cwd=tmp_path)
    plan = json.loads(done.stdout)
    step = plan["step_seconds"]
    assert plan["parameters"] == 3030 and 0.04 <= step["batch"] < step["mpifgm"] and "script's own" in done.stderr
    assert step["ddp"] == pytest.approx(step["batch"] + 3030 * 16 * 4 / 3 / 1e6)
    assert plan["time"]["one_site_seconds"] == pytest.approx(plan["start_seconds"] + 300 * step["batch"])
    assert [file.name for file in tmp_path.iterdir()] == ["train.py"]


def test_plan_does_not_give_a_very_short_run_a_denser_message_than_there_is():
    plan = json.loads(cli("plan", "--json", "--parameters", "80M", "--step-seconds", 1, "--steps", 6).stdout)
    assert plan["message_bytes"] < plan["last_message_bytes"] < 3 * 80e6 / 8


def test_plan_refuses_a_script_that_does_not_train(tmp_path):
    (tmp_path / "train.py").write_text("raise SystemExit(3)")
    done = cli("plan", "train.py", cwd=tmp_path)
    assert done.returncode == 2 and "failed with status 3" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("rank", "local_rank", "ranks", "has_started", "visible"),
    [
        (1, 1, 1, False, "4"),
        (4, 4, 1, False, "7"),
        (5, 0, 1, False, "4"),
        (3, 3, 2, False, "6,7"),
        (1, 1, 1, True, "4,5,6,7"),
    ],
)
def test_other_gpus_are_hidden_unless_it_is_too_late(monkeypatch, rank, local_rank, ranks, has_started, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_RANK", str(local_rank))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(placement, "driver_has_started", lambda: has_started)
    placement.hide_others(rank, ranks)
    assert placement.os.environ["CUDA_VISIBLE_DEVICES"] == visible


@pytest.mark.parametrize(("other", "backend"), [("b", "cpu:gloo,cuda:nccl"), ("a", "gloo")])
def test_ranks_that_each_see_one_gpu_use_nccl_unless_it_is_the_same_one(monkeypatch, capsys, other, backend):
    monkeypatch.setattr(placement, "uuid_of", lambda device: "a")
    (store := torch.distributed.HashStore()).set("mpifgm-gpu-1", other)
    assert backend_for(0, 2, torch.device("cuda"), store) == backend
    assert ("Gloo" in capsys.readouterr().err) == (backend == "gloo")


def test_deepspeed_and_a_replayed_step_are_refused(monkeypatch):
    with pytest.raises(mpifgm.Refusal, match="DeepSpeed"):
        site.unwrapped(type("DeepSpeedEngine", (nn.Module,), {})(), None)
    model = nn.Linear(2, 2)
    with pytest.raises(mpifgm.Refusal, match="second copy"):
        hooks.refuse_second_copies([type("DeepSpeedZeroOptimizer", (), {})()])
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    succession = hooks.Succession([torch.optim.Adam(model.parameters(), capturable=True)])
    with hooks.Hooks(Alone(StopConfig()), model, succession), pytest.raises(mpifgm.Refusal, match="site.step"):
        for _ in range(20):
            torch.cuda.CUDAGraph.replay(None)


def test_a_site_dials_through_a_tunnel(cluster):  # noqa: F811
    cluster.invite("a", port=free_port())
    site = cluster.connect("a", f"--via 127.0.0.1:{Relay(cluster.port).port}")
    assert cluster.finish(cluster.serve(f"demo {SMALL}"), site).summary()["batches"] == 120
    assert "Held-out accuracy" in cluster.said("a")


def test_the_tls_name_is_the_coordinators_own(tmp_path):
    assert checked_address("unix1.example.org:7700")
    with socket.create_server(("127.0.0.1", 0)) as ingress:
        invitation = Invitations(tmp_path).give("a", "hub.example.org:7700")
        end = client.Client(invitation.via(f"127.0.0.1:{ingress.getsockname()[1]}"), print)
        with ingress.accept()[0] as connection:
            assert b"hub.example.org" in connection.recv(4096)
        end.close()


def test_a_site_that_waits_says_why_and_names_the_proxy(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_WORTH_SAYING", 0.0)
    monkeypatch.setenv("grpc_proxy", f"http://user:secret@127.0.0.1:{free_port()}")
    said, deadline = [], time.monotonic() + 30
    end = client.Client(Invitations(tmp_path).give("a", f"127.0.0.1:{free_port()}"), said.append)
    while not said and time.monotonic() < deadline:
        time.sleep(0.05)
    end.close()
    assert "refused" in said[0] and "grpc_proxy" in said[0] and "secret" not in said[0]
