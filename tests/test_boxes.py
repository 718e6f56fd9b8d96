"""The walk-through of three boxes, whose hosts are all this one. A tiny model stands in for the download."""

import contextlib
import os
import re
import shutil
import signal
import subprocess

import pytest
import torch
from relay import free_port
from safetensors.torch import load_file
from support import wait_until
from test_hosts import SSHD, ssh  # noqa: F401
from test_walkthroughs import commands_of, environment_for, follow
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import mpifgm

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (SSHD and shutil.which("rsync")), reason="needs OpenSSH's server, and rsync"),
]
WORDS = ["It", "was", *(f"w{number}" for number in range(30))]
*ON_ONE_NETWORK, ON_A, ON_THE_OTHERS = (
    block.replace("distilbert/distilgpt2", "tiny") for block in commands_of("walkthrough-boxes.md")
)


@pytest.fixture
def environment(ssh, tmp_path):  # noqa: F811
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "It"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w29").save_pretrained(tmp_path / "tiny")
    torch.manual_seed(0)
    shape = GPT2Config(vocab_size=32, n_positions=64, n_embd=96, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(shape).save_pretrained(tmp_path / "tiny")
    (tmp_path / "book.txt").write_text(" ".join(WORDS[number] for number in torch.randint(4, (30_000,))))
    quicker = {"WARM_IMPORTS": "transformers.trainer transformers.pipelines", "OMP_NUM_THREADS": "1"}
    return environment_for(tmp_path, ssh[1]) | quicker


def is_the_runs_model(folder, run):
    tuned, shared = load_file(folder / "tuned/model.safetensors"), load_file(folder / run / "model.safetensors")
    return all(torch.equal(tuned[name], shared[name]) for name in tuned)


def test_from_the_script_to_a_folder_that_loads_with_ddps_loss(environment, tmp_path):
    printed = follow(ON_ONE_NETWORK, tmp_path, environment)
    ours, alone, ddp, resumed = map(float, re.findall(r"held-out loss (\S+)", printed))
    assert ours < alone and mpifgm.Run(tmp_path / "runs/a").summary()["batches"] == 3 * 220
    assert max(ours, resumed) < 1.05 * ddp < 2 and is_the_runs_model(tmp_path, "runs/a")
    assert "On 100 Mbit/s" in printed and "generated_text" in printed


def test_through_a_relay(environment, tmp_path):
    follow(ON_ONE_NETWORK[:1], tmp_path, environment)
    hub, relay = str(free_port()), str(free_port())
    with contextlib.ExitStack() as exits:

        def start(block, box):
            script = block.replace("7700", "{0}").replace("7701", "{1}").replace("7702", "{2}")
            script = script.replace("--steps 200", "--steps 20")
            words = ["bash", "-ec", script.format(hub, relay, free_port())]
            own = environment | {"MODEL": "tiny", "BOX": box}
            shell = subprocess.Popen(words, cwd=tmp_path, env=own, stdin=subprocess.DEVNULL, start_new_session=True)
            exits.callback(os.killpg, shell.pid, signal.SIGTERM)
            return shell

        boxes = [start(ON_A, "a")]
        wait_until(lambda: (file := tmp_path / "c.invite").exists() and file.stat().st_size)
        boxes += [start(ON_THE_OTHERS, box) for box in "bc"]
        assert [box.wait(200) for box in boxes] == [0, 0, 0]
    assert is_the_runs_model(tmp_path, "runs/site-c")
