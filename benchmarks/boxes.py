"""The walk-through's script on three boxes, one of which is lost. It needs root, and OpenSSH's server.

Each box is a network namespace with its own sshd, and its own disk at the same path. At a third of the run:

kill   the third box loses its power, for good
cut    its link is down for two minutes
stop   the job is stopped, and the same command is run again
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import h5py
import torch
from harness import Ledger, Result
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

NAMES, CUT_SECONDS, LONGEST_SECONDS = "abc", 120, 900
SCRIPT = Path(__file__).parents[1] / "examples" / "trainer_ddp.py"


def run(command: str) -> str:
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout


class Boxes:
    def __init__(self, root: Path) -> None:
        self.root, self.folder = root, root / "work"
        self.spaces = {name: f"box-{os.getpid()}-{name}" for name in NAMES}

    def on(self, name: str, *words: object) -> list[str]:
        mounting = f'mount --bind {self.root / name} {self.folder} && cd {self.folder} && exec "$@"'
        return ["ip", "netns", "exec", self.spaces[name], "sh", "-c", mounting, "sh", *map(str, words)]

    def set_link(self, name: str, state: str) -> None:
        run(f"ip -n {self.spaces['a']} link set to-{name} {state}")

    def switch_off(self, name: str) -> None:
        for pid in run(f"ip netns pids {self.spaces[name]}").split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)


@contextlib.contextmanager
def three_boxes(root: Path) -> Iterator[Boxes]:
    boxes, first = Boxes(root), f"box-{os.getpid()}-a"
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", root / key], check=True)
    settings = f"HostKey {root}/host\nAuthorizedKeysFile {root}/user.pub\nStrictModes no\nPidFile none\nUsePAM no\n"
    (root / "sshd_config").write_text(settings)
    addresses = "".join(f"Host {name}\nHostName 10.0.0.{number}\n" for number, name in enumerate(NAMES, 1))
    known = f"UserKnownHostsFile {root}/known\nStrictHostKeyChecking no\nLogLevel ERROR\n"
    (root / "config").write_text(f"{addresses}Host *\nIdentityFile {root}/user\n{known}")
    (root / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {root}/config "$@"\n')
    (root / "ssh").chmod(0o700)
    Path("/run/sshd").mkdir(exist_ok=True)
    boxes.folder.mkdir()
    with contextlib.ExitStack() as exits:
        for number, (name, space) in enumerate(boxes.spaces.items(), 1):
            run(f"ip netns add {space}")
            exits.callback(run, f"ip netns delete {space}")
            exits.callback(boxes.switch_off, name)
            if space == first:
                run(f"ip -n {first} link add lan type bridge")
            else:
                run(f"ip -n {first} link add to-{name} master lan up type veth peer lan netns {space}")
            run(f"ip -n {space} address add 10.0.0.{number}/24 dev lan")
            for device in ("lo", "lan"):
                run(f"ip -n {space} link set {device} up")
            (root / name).mkdir()
            subprocess.run(boxes.on(name, "/usr/sbin/sshd", "-f", root / "sshd_config"), check=True)
        yield boxes


def fill(disk: Path) -> None:
    """A small GPT-2 that reads bytes, and Python's own argparse module for a book."""
    alphabet = {letter: number for number, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(alphabet, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="~").save_pretrained(disk / "small")
    torch.manual_seed(0)
    shape = GPT2Config(vocab_size=256, n_positions=64, n_embd=128, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(shape).save_pretrained(disk / "small")
    (disk / "book.txt").write_text(" ".join(Path(argparse.__file__).read_text().split()))
    shutil.copy(SCRIPT, disk / "train.py")


def trial(fault: str, steps: int) -> Result:
    every = steps // 6
    with tempfile.TemporaryDirectory() as folder, three_boxes(root := Path(folder)) as boxes:
        fill(root / "a")
        script = f"train.py small book.txt --steps {steps} --save-every {every}".split()
        options = [
            "--hosts",
            "a,b,c",
            "--out",
            "run",
            "--max-restarts",
            "2",
            "--min-sites",
            "2",
            "--env",
            "OMP_NUM_THREADS",
        ]
        options += [f"--copy={path}" for path in ("train.py", "small", "book.txt", "tuned")]
        options += ["--set=site_timeout=30"] * (fault == "kill")
        program, path = (sys.executable, "-m", "mpifgm"), f"{root}:{os.environ['PATH']}"
        pipes = {"env": os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"}, "stdout": subprocess.PIPE, "text": True}
        job = subprocess.Popen(command := boxes.on("a", *program, "launch", *options, *script), **pipes)
        while job.poll() is None and not (root / f"a/tuned/checkpoint-{2 * every}/trainer_state.json").exists():
            time.sleep(0.05)
        struck_at = time.monotonic()
        if fault == "stop":
            subprocess.run(boxes.on("a", *program, "stop", "run"), check=True)
            job.communicate(timeout=LONGEST_SECONDS)
            job = subprocess.Popen(command, **pipes)
        else:
            boxes.set_link("c", "down")
        if fault == "kill":
            boxes.switch_off("c")
        if fault == "cut":
            time.sleep(CUT_SECONDS)
            boxes.set_link("c", "up")
        printed = job.communicate(timeout=LONGEST_SECONDS)[0]
        seconds = time.monotonic() - struck_at
        printed += subprocess.run(boxes.on("a", sys.executable, *script, "--output", "alone"), **pipes).stdout
        ours, alone = map(float, re.findall(r"held-out loss (\S+)", printed))
        logs = sorted((root / "a/run").glob("site-1/rank-1*.h5"))
        trained = sum(len(h5py.File(log)["batches"]) for log in logs)
        result = {"status": job.returncode, "starts": len(logs), "repeated_steps": trained - steps, "save_every": every}
        return result | {"loss": ours, "one_site": alone, "seconds_after_the_fault": seconds}


if __name__ == "__main__":
    command_line = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    command_line.add_argument("--check", action="store_true", help="one short trial, which must pass")
    if command_line.parse_args().check:
        print(json.dumps(found := trial("kill", 60)))
        has_passed = found["starts"] == 2 and found["repeated_steps"] <= found["save_every"]
        sys.exit(found["status"] or not (has_passed and found["loss"] < found["one_site"]))
    for kind in ("kill", "cut", "stop"):
        Ledger("boxes").measure(kind, lambda kind=kind: trial(kind, 300))
