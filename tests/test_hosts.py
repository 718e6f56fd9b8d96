"""`mpifgm launch --hosts`, against an sshd that the test starts on this host."""

import getpass
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest
from relay import free_port
from support import PROGRAM, python, wait_until
from test_launch import SCRIPT, is_the_runs_model, saved, score, told

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (SSHD and shutil.which("ssh")), reason="needs OpenSSH's server and client"),
]


def answers(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def ssh(tmp_path_factory):
    """The environment in which ssh knows the hosts a and b."""
    root, port = tmp_path_factory.mktemp("ssh"), free_port()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", root / key], check=True)
    (root / "keys").write_text((root / "user.pub").read_text())
    settings = f"HostKey {root}/host\nAuthorizedKeysFile {root}/keys\nStrictModes no\nPidFile none\nUsePAM no\n"
    settings += "SetEnv OMP_NUM_THREADS=1\n"  # Each of the pretend hosts would otherwise take all the cores.
    (root / "sshd_config").write_text(f"ListenAddress 127.0.0.1:{port}\nPasswordAuthentication no\n{settings}")
    (root / "config").write_text(
        f"Host closed\nPort {free_port()}\nHost *\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\n"
        f"IdentityFile {root}/user\nUserKnownHostsFile {root}/known\nStrictHostKeyChecking no\nLogLevel ERROR\n"
        f"LocalForward 127.0.0.1:{port} 127.0.0.1:9\n"  # That port is taken, as by the user's own session.
    )
    (root / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {root}/config "$@"\n')
    (root / "ssh").chmod(0o700)
    if not os.geteuid():
        Path("/run/sshd").mkdir(exist_ok=True)  # sshd insists on it, when root starts it.
    with subprocess.Popen([SSHD, "-D", "-f", root / "sshd_config"]) as server:
        wait_until(lambda: answers(port))
        yield server, os.environ | {"PATH": f"{root}:{os.environ['PATH']}"}
        server.terminate()


def start(ssh, folder, hosts, *words, program=None):
    command = [*(program or python("-m", "mpifgm")), "launch", "--hosts", hosts, "--out", "run", *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True}
    return subprocess.Popen(command, cwd=folder, env=ssh[1], **pipes)


def test_two_hosts_train_one_model_from_a_folder_with_an_awkward_name(ssh, tmp_path):
    (folder := tmp_path / "it's a $folder").mkdir()
    job = start(ssh, folder, "a,b", SCRIPT, folder)
    output, said = job.communicate(timeout=120)
    assert (job.returncode, output) == (0, b"done\rand no end of line"), said
    assert b"connect_to" not in said and b"forward" not in said
    assert [(each["RANK"], each["LOCAL_RANK"]) for each in told(folder, 2)] == [(0, 0), (1, 0)]
    assert score(saved(folder)) > 0.88 and is_the_runs_model(folder)


def test_one_ctrl_c_stops_every_host_and_leaves_no_process(ssh, tmp_path):
    job = start(ssh, tmp_path, "a,b", SCRIPT, ".", "--epochs", 999, "--pause", 0.005, program=PROGRAM)
    try:
        wait_until((tmp_path / "own.pt").exists)
        members = [each for root in (ssh[0], job) for each in psutil.Process(root.pid).children(recursive=True)]
    finally:
        os.killpg(job.pid, signal.SIGINT)
    said = job.communicate(timeout=60)[1]
    assert job.returncode == 75 and (tmp_path / "run/shared-model.safetensors").exists(), said
    assert len(members) >= 6 and not psutil.wait_procs(members, 5)[1]


def test_a_host_that_cannot_be_reached_is_named(ssh, tmp_path):
    job = start(ssh, tmp_path, "a,closed", SCRIPT, ".")
    assert b"Cannot run Python on closed" in job.communicate(timeout=60)[1] and job.returncode == 2


def test_a_host_that_lacks_a_package_is_named_before_anything_starts(ssh, tmp_path):
    (tmp_path / "packages").mkdir()
    (tmp_path / "packages/only_here.py").touch()
    (tmp_path / "train.py").write_text("import only_here")
    job = start(
        (ssh[0], ssh[1] | {"PYTHONPATH": str(tmp_path / "packages")}), tmp_path, "a", "train.py", program=PROGRAM
    )
    assert b"a lacks only_here" in job.communicate(timeout=60)[1] and job.returncode == 2
    assert not (tmp_path / "run").exists()


FAILS_ONCE = """
import json, os, sys, psutil
from pathlib import Path
names = "RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS", "TOKEN", "MODE"
family = psutil.Process().parent().children(recursive=True) + psutil.Process().parents()[:2]
noted = [os.environ[name] for name in names], [" ".join(each.cmdline()) for each in family]
addresses = [own.laddr.ip for own in psutil.Process().net_connections() if own.status == "LISTEN"]
Path(f"{os.environ['RANK']}.json").write_text(json.dumps([*noted, addresses]))
sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
"""


@pytest.mark.parametrize("where", ["--hosts a,closed,b --min-sites 2", "--sites 2"])
def test_a_restart_has_the_hosts_that_answer_and_a_secret_reaches_only_the_ranks(ssh, tmp_path, where):
    (tmp_path / "train.py").write_text(FAILS_ONCE)
    words = f"launch {where} --out run --max-restarts 3 --nproc-per-node 2 --env TOKEN --env MODE=a=b train.py"
    environment = ssh[1] | {"TOKEN": "s3cret"}
    done = subprocess.run([*PROGRAM, *words.split()], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "restart 1 of 3" in done.stderr and "s3cret" not in done.stderr, done.stderr
    for rank, (variables, command_lines, addresses) in enumerate(told(tmp_path, 4)):
        assert variables == [str(rank), "4", "1", "3", "s3cret", "a=b"]
        assert "s3cret" not in str(command_lines) and all(address.endswith("127.0.0.1") for address in addresses)
