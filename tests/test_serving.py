"""Runs whose sites dial in, come and go: real processes, on this host."""

import contextlib
import json
import os
import shutil
import signal
import stat
import subprocess

import numpy as np
import pytest
import torch
from relay import Relay, free_port
from safetensors.torch import load_file
from support import PACED, SMALL, TESTS, TOYS, cli, python, same_model, simulate, wait_until, weights
from test_files import frame

import mpifgm
from mpifgm.compression.dense import raw
from mpifgm.compression.update import Update
from mpifgm.protocols.rounds import Collect, Drift
from mpifgm.runtime import messages as m
from mpifgm.runtime.drivers.launch import mpirun_command
from mpifgm.runtime.site import consent
from mpifgm.transport.invitations import Invitations

pytestmark = pytest.mark.slow

OWN_STREAM = f"data.name={TOYS}:stream data.args.pause=0.015"


class Cluster(contextlib.ExitStack):
    def __init__(self, root):
        super().__init__()
        self.root, self.out, self.port = root, root / "run", free_port()

    def invite(self, *names, port=None):
        for name in names:
            invitation = Invitations(self.out).give(name, f"127.0.0.1:{port or self.port}")
            (self.root / f"{name}.invite").write_text(invitation.toml())

    def start(self, name, command, **variables):
        environment = os.environ | {"PYTHONPATH": str(TESTS)} | variables
        with (self.root / f"{name}.said").open("a") as said:
            process = subprocess.Popen(command, cwd=self.root, env=environment, stdout=said, stderr=said)
        self.callback(process.kill)
        return process

    def serve(self, words):
        return self.start(
            "serve", python("-m", "mpifgm", *f"serve {words} --out run --listen 127.0.0.1:{self.port}".split())
        )

    def connect(self, name, words=""):
        return self.start(
            name, python("-m", "mpifgm", *f"connect {name}.invite threads=1 {words} --out {name}".split())
        )

    def said(self, name="serve"):
        return (self.root / f"{name}.said").read_text()

    def batches(self, site):
        with contextlib.suppress(OSError, IndexError):
            return json.loads((self.out / "status.json").read_text())["sites"][site - 1]["batches"]
        return 0

    def finish(self, *processes):
        statuses = []
        with contextlib.suppress(subprocess.TimeoutExpired):
            statuses += (process.wait(60) for process in processes)
        said = "\n".join(f"{path.name}: {path.read_text()[-2500:]}" for path in self.root.glob("*.said"))
        assert statuses == [0] * len(processes) and "Traceback" not in said, said
        return mpifgm.Run(self.out)


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.mark.parametrize("words", ["sync.density=0.2", "protocol.name=dms", "model.name=elm"])
def test_lockstep_gives_the_simulators_bits_though_connections_break(cluster, tmp_path, words):
    relay = Relay(cluster.port, cut_every=6000)
    cluster.invite("a", "b", port=relay.port)
    words = f"{words} timing=lockstep"
    served = cluster.finish(cluster.serve(f"demo {SMALL} {words}"), cluster.connect("a"), cluster.connect("b"))
    simulated = simulate(tmp_path / "simulated", words, 2)
    assert same_model(served.path, simulated.path) and relay.cuts > 1
    assert all(served.summary()[key] == simulated.summary()[key] for key in ("bytes_up", "bytes_down", "sites"))


def test_sites_come_late_die_leave_and_return_and_the_coordinator_is_killed(cluster):
    words = f"demo {SMALL} {PACED} sync.density=0.3 stop.batches=2600 --sites 2"
    cluster.invite("a", "b")
    serve, a, b = cluster.serve(words), cluster.connect("a", OWN_STREAM), cluster.connect("b", OWN_STREAM)
    wait_until(lambda: cluster.batches(2) > 130)
    cluster.invite("late")
    late = cluster.connect("late", OWN_STREAM)
    wait_until(lambda: cluster.batches(3))
    shown = cli("status", cluster.out).stdout
    assert "waits for" in shown and "late" in shown and "training" in shown
    a.send_signal(signal.SIGTERM)
    assert a.wait(30) == 75
    b.kill()
    a, b = cluster.connect("a", OWN_STREAM), cluster.connect("b", OWN_STREAM)
    wait_until(lambda: cluster.said().count("has joined") == 3)
    serve.kill()
    summary = cluster.finish(cluster.serve(words), a, b, late).summary()
    assert (summary["status"], summary["sites"], summary["lost_sites"]) == ("finished", 3, [])
    assert summary["accuracy"] > 0.9 and 2600 <= summary["batches"] < 2700
    assert "from its own checkpoint" in cluster.said("a") and "entering the run again" in cluster.said("late")
    assert "not running: finished" in cli("status", cluster.out).stdout


SCRIPT = """
import sys, time, torch, mpifgm
from safetensors.torch import save_file
me = mpifgm.init(device="cpu", ranks_per_site=1 if sys.argv[2:] else None)
model = torch.nn.Linear(4000, 1, bias=False)
torch.nn.init.zeros_(model.weight)
with mpifgm.join(model, out=sys.argv[1], checkpoint={"every": 0.3}) as site:
    for step in range(site.steps, 300):
        model.weight.data[0, 1000 * me.index + step] += 1
        time.sleep(0.02)
        site.step()
save_file(model.state_dict(), f"{sys.argv[1]}-{me.rank}.safetensors", {"me": f"{me.index} {me.count} {me.ranks}"})
"""


def test_scripts_count_no_batch_twice_and_catch_up_by_the_steps_that_they_missed(cluster):
    cluster.invite("a", "b")

    def script(name, *launcher, **variables):
        arguments = [name, "group"] if launcher else [name]
        command = [*launcher, *python("-c", SCRIPT, *arguments)]
        return cluster.start(name, command, **variables | {"MPIFGM_INVITE": f"{name}.invite"})

    command, environment = mpirun_command(2)
    serve = cluster.serve("sync.bits=16 sync.momentum=0 protocol.name=periodic protocol.period=20")
    a, b = script("a"), script("b", *command, **environment)
    wait_until(lambda: cluster.batches(1) > 50)
    a.send_signal(signal.SIGUSR1)
    assert a.wait(30) == 75
    run = cluster.finish(serve, script("a"), b)
    final = weights(run.path)["weight"]
    for name in ("a-0", "b-0", "b-1"):
        assert torch.equal(load_file(cluster.root / f"{name}.safetensors")["weight"], final)
    assert final.max() < 1.001 and (final[0, 1000:1300] > 0.6).all() and (final[0, :300] > 0.3).sum() > 270
    sent = run.table("messages", 0).query("sent and peer == 1")["message"].tolist()
    assert "Missed" in sent and "Weights" not in sent


def test_tables_stay_at_their_sites_and_an_invitation_is_secret(cluster):
    for number, name in enumerate("ab"):
        frame(300, number).assign(who=[f"Secret {name}{n}" for n in range(300)]).to_csv(cluster.root / f"{name}.csv")
        with (cluster.root / f"{name}.invite").open("w") as file:
            command = python("-m", "mpifgm", "invite", cluster.out, name, "--address", f"127.0.0.1:{cluster.port}")
            subprocess.run(command, stdout=file, check=True)
    serve = cluster.serve("demo data.name=table data.label=kind stop.batches=300")
    assert cluster.connect("a").wait(60) == 2 and "Add data.path=" in cluster.said("a")
    run = cluster.finish(serve, cluster.connect("a", "data.path=a.csv"), cluster.connect("b", "data.path=b.csv"))
    assert run.summary()["metrics"]["auc"] > 0.95 and stat.S_IMODE((cluster.root / "a.invite").stat().st_mode) == 0o600
    token = (cluster.root / "a.invite").read_text().split('token = "')[1][:40].encode()
    kept = [
        path.read_bytes()
        for path in cluster.root.rglob("*")
        if path.is_file() and path.suffix not in (".invite", ".csv")
    ]
    assert not any(token in content or b"secret a" in content.lower() for content in kept)


MISBEHAVING = """
import sys
from mpifgm.cli import main
from mpifgm.messages import Send
from mpifgm.protocols.rounds import RoundSite
from mpifgm.runtime.site.disclosure import Gate
import test_serving
Gate.__call__ = lambda self, message: message
RoundSite.send_drift = lambda self, *_: [Send(0, test_serving.BAD[sys.argv[1]](self.round))]
keys = f"threads=1 data.name={test_serving.TOYS}:stream data.args.pause=0"
main(f"connect {sys.argv[1]}.invite {keys} --out {sys.argv[1]}".split())
"""
BAD = {
    "nan": lambda round: Drift(round, 1, 1.0, Update({0: raw(np.full((3, 6), np.nan, "f4"))})),
    "bomb": lambda round: Drift(round, 1, 1.0, Update({0: (3, (1 << 40,), b"x")})),
    "large": lambda round: Drift(round, 1, 1.0, Update({0: raw(np.zeros(1 << 20, "f4"))})),
    "mistyped": lambda round: Drift(round, "many", 1.0, Update()),
    "coordinator": lambda round: Collect(round),
    "interrupting": lambda round: m.Request("now", True),
}


def test_a_site_that_sends_what_it_must_not_is_dropped_and_so_is_a_revoked_one(cluster):
    cluster.invite("good", "revoked", *BAD)
    serve = cluster.serve(f"demo {SMALL} {PACED} stop.batches=700")
    good, revoked = cluster.connect("good", OWN_STREAM), cluster.connect("revoked", OWN_STREAM)
    for name in BAD:
        cluster.start(name, python("-c", MISBEHAVING, name), WARM_IMPORTS="pytest")
    wait_until(lambda: cluster.batches(2))
    assert cli("revoke", cluster.out, "revoked").returncode == 0 and revoked.wait(30) == 2
    summary = cluster.finish(serve, good).summary()
    assert summary["lost_sites"] == list(range(2, 9)) and summary["accuracy"] > 0.9
    assert cluster.said().count("sent what cannot be taken") == len(BAD) and "revoked" in cluster.said("revoked")


@pytest.mark.parametrize(
    ("offered", "needed"),
    [
        ('model.name = "os:getcwd"', "model.name"),
        ('model.name = "mlp"\nmodel.loss = "os:getcwd"', "model.loss"),
        ('model.name = "mlp"\ndata.name = "os:getcwd"', "data.name"),
        ('model.name = "mlp"\nprotocol.safe_function = "os:getcwd"', "protocol.safe_function"),
        ('model.name = "mlp"\ndata = {name = " Table", path = "secrets.csv"}', "data.path"),
        ('model.name = "mlp"\ndata.args.file = "secrets.csv"', "data.args.file"),
        ('model.name = "mlp"\ndata.test_path = "secrets-{site}.csv"', "data.test_path"),
        ('model.name = "gpt"\ndata.tokenizer = "secrets.json"', "data.tokenizer"),
    ],
)
def test_a_site_reads_no_file_and_imports_no_code_on_the_coordinators_word(offered, needed):
    with pytest.raises(mpifgm.Refusal, match=f"dd {needed}="):
        consent.for_a_worker(offered, {}, 1, 2)


def test_the_coordinators_folder_for_mnist_is_not_the_sites():
    assert consent.for_a_worker('model.name = "mlp"\ndata = {name = "mnist", path = "/x"}', {}, 1, 2).data.path is None


def test_consensus_is_refused(cluster):
    assert cluster.serve("consensus --sites 2").wait(60) == 2 and "cannot reach each other" in cluster.said()


def test_the_ranks_of_a_torchrun_are_one_site(cluster):
    cluster.invite("a")
    (cluster.root / "loop.py").write_text(SCRIPT.replace("300", "30"))
    torchrun = python("-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}")
    site = cluster.start("a", [*torchrun, "--no-python", *python("loop.py", "a", "group")], MPIFGM_INVITE="a.invite")
    run = cluster.finish(cluster.serve("sync.bits=32"), site)
    own = [load_file(cluster.root / f"a-{rank}.safetensors")["weight"] for rank in range(2)]
    assert run.summary()["batches"] == 30 and all(torch.equal(each, weights(run.path)["weight"]) for each in own)


def test_batches_that_a_coordinator_has_lost_do_not_count(cluster):
    words = f"demo {SMALL} {PACED} stop.batches=300 checkpoint.every=0"
    cluster.invite("a")
    serve, site = cluster.serve(words), cluster.connect("a", OWN_STREAM)
    wait_until(lambda: cluster.batches(1) > 70)
    serve.kill()
    serve.wait()
    shutil.rmtree(cluster.out / "checkpoints")
    serve = cluster.serve(words)
    assert site.wait(60) == 2 and "has lost its checkpoints" in cluster.said("a")
    assert cluster.finish(serve, cluster.connect("a", OWN_STREAM)).summary()["batches"] == 300


DIES_AT_THE_END = """
import os, sys
from mpifgm.cli import main
from mpifgm.protocols.rounds import RoundSite
RoundSite.send_drift = lambda self, _: os._exit(9)
main(sys.argv[1:])
"""


FAILS_IN_A_MERGE = """
import sys
from mpifgm.cli import main
from mpifgm.sync.averager import Averager
Averager.step = lambda *_: 1 / 0
sys.exit(main(sys.argv[1:]))
"""


def test_a_site_saves_its_optimiser_when_the_coordinator_fails_and_goes_on_under_another_timeout(cluster):
    cluster.invite("a")
    words = f"serve --out run --listen 127.0.0.1:{cluster.port}".split()
    serve = cluster.start("failing", python("-c", FAILS_IN_A_MERGE, *words))
    script = python("-c", SCRIPT.replace("300", "150").replace("0.3", "300"), "a")
    assert cluster.start("a", script, MPIFGM_INVITE="a.invite").wait(60) == serve.wait(60) == 1
    assert list(cluster.root.glob("a/checkpoints/*.ckpt"))
    (cluster.root / "failing.said").unlink()
    serve, site = cluster.serve(""), cluster.start("a", script, MPIFGM_INVITE="a.invite")
    wait_until(lambda: cluster.batches(1) > 20)
    serve.terminate()
    assert serve.wait(30) == 75 and cluster.finish(cluster.serve("site_timeout=1200"), site)


def test_a_coordinator_whose_last_site_leaves_in_the_last_round_does_not_hang(cluster):
    cluster.invite("a")
    cluster.start("a", python("-c", DIES_AT_THE_END, "connect", "a.invite", "threads=1", "--out", "a"))
    assert cluster.serve(f"demo {SMALL} protocol.name=periodic protocol.period=999").wait(60) == 1
    assert "every site left before the last round" in cluster.said()
