"""Hugging Face's Trainer on distilgpt2, on 2 sites.

gpt2      examples/finetune_gpt2.py on --text, with the defaults and with uncompressed averaging
lora      the same with a LoRA adapter: unbroken, and killed half-way and resumed by the Trainer
"""

import argparse
import hashlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from harness import EXAMPLES, Ledger, Result, parser, script

import mpifgm
from mpifgm.runtime.drivers.launch import mpirun_command

LEDGER = Ledger("own_models")
GPT2_STEPS = 40
UNCOMPRESSED = "[protocol]\nname = 'periodic'\nperiod = 9\n[sync]\nbits = 32\nlow_rank = 0\nmomentum = 0\nmax_lag = 0"


def joined(out: str, *words: object) -> tuple[list[Result], Result]:
    """What the script prints, and its run's summary."""
    printed, summary = script(3, *words, "--out", out)[0], mpifgm.Run(out).summary()
    kept = {field: summary[field] for field in ("rounds", "bytes_total", "train_seconds", "waiting_share")}
    return printed, kept | {"model_bytes": Path(out, "model.safetensors").stat().st_size}


def fine_tune(options: argparse.Namespace, name: str, *more: str, killed_at: int | None = None) -> None:
    words = [str(EXAMPLES / "finetune_gpt2.py"), options.text, f"--steps={GPT2_STEPS}", "--batch-size=2", *more]

    def method() -> Result:
        with tempfile.TemporaryDirectory() as out:
            if killed_at:
                kill_a_site([*words, "--out", out], Path(out, f"trainer/checkpoint-{killed_at}/trainer_state.json"))
            printed, summary = joined(out, *words)
        return summary | printed[-1]

    text = hashlib.sha256(Path(options.text).read_bytes()).hexdigest()[:8]  # losses compare only on one text
    LEDGER.measure(f"{name} text={text}", method)


def kill_a_site(words: list[str], once_there_is: Path) -> None:
    command, environment = mpirun_command(3)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, sys.executable, *words], env=environment, **quiet) as job:
        while not once_there_is.exists():
            assert job.poll() is None, "it ended before the fault"
            time.sleep(0.1)
        time.sleep(2)
        psutil.Process(job.pid).children()[-1].kill()


def gpt2(options: argparse.Namespace) -> None:
    fine_tune(options, "gpt2 defaults")
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as config:
        print(UNCOMPRESSED, file=config, flush=True)
        fine_tune(options, "gpt2 uncompressed", "--config", config.name)


def lora(options: argparse.Namespace) -> None:
    words = "--lora=8", f"--save-steps={GPT2_STEPS // 2}"
    fine_tune(options, "lora unbroken", *words)
    fine_tune(options, "lora resumed", *words, killed_at=GPT2_STEPS // 2)


PARTS = {"gpt2": gpt2, "lora": lora}

if __name__ == "__main__":
    command_line = parser(__doc__, PARTS)
    command_line.add_argument("--text", help="a text file")
    chosen = command_line.parse_args()
    for part in chosen.parts:
        PARTS[part](chosen)
