"""Run by test_frameworks.py on two sites: Hugging Face's Trainer with a LoRA adapter, on a tiny model."""

import os
import signal
import sys
from pathlib import Path

import torch

import mpifgm

# First, so that rank 0 need not import what follows.
mpifgm.init(device="cpu", ranks_per_site=2 if sys.argv[2] == "pairs" else None)

from peft import LoraConfig, get_peft_model  # noqa: E402
from safetensors.torch import save_file, save_model  # noqa: E402
from transformers import (  # noqa: E402
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from mpifgm.integrations.transformers import SiteCallback  # noqa: E402

ROOT = Path(sys.argv[1])


class Killer(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 25:
            os.kill(os.getpid(), signal.SIGKILL)


class Witness(TrainerCallback):
    def on_optimizer_step(self, args, state, control, model, **_):
        if state.is_world_process_zero and state.global_step == 9:
            trained = {name: value.detach() for name, value in model.named_parameters() if value.requires_grad}
            save_file(trained, ROOT / "unvalidated-step-10.safetensors")


class Noting(TrainerCallback):
    """Saves this site's own weights just after step 20, or as a resumed run begins."""

    def on_optimizer_step(self, args, state, control, model, **_):
        if state.global_step == 19:
            self.save(model, "before")

    def on_train_begin(self, args, state, control, model, **_):
        if state.global_step:
            self.save(model, "after")

    def save(self, model, when):
        trained = {name: value.detach() for name, value in model.named_parameters() if value.requires_grad}
        save_file(trained, ROOT / f"own-{when}-{mpifgm.init().index}.safetensors")


def train(name, callbacks=(), **arguments):
    site = SiteCallback(out=ROOT / name, save="trained")
    torch.manual_seed(0)
    base = GPT2LMHeadModel(
        GPT2Config(vocab_size=16, n_positions=8, n_embd=32, n_layer=1, n_head=2, initializer_range=0.2)
    )
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", fan_in_fan_out=True))
    rows = [{"input_ids": ids, "labels": ids} for ids in (torch.arange(64)[:, None] // 2 + torch.arange(8)) % 16]
    own, folder = rows[site.me.index :: 2], ROOT / name / "trainer"
    settings = {"max_steps": 60, "save_steps": 10, "eval_steps": 10, "logging_steps": 10, "eval_strategy": "steps"}
    settings |= {"learning_rate": 0.02, "report_to": "none", "use_cpu": True, "disable_tqdm": True} | arguments
    data = {"train_dataset": own, "eval_dataset": own[: 3 + 9 * site.me.index]}
    trainer = Trainer(model, TrainingArguments(folder, **settings), callbacks=[site, *callbacks], **data)
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    trainer.save_model(ROOT / f"{name}-saved-by-{site.me.index}")
    save_model(model, ROOT / f"{name}-{site.me.shard}.safetensors", {"steps": str(trainer.state.global_step)})


if sys.argv[2] == "first":
    train("unbroken")
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}  # the first
    train("early", [EarlyStoppingCallback(2)], **best)
    train("unvalidated", [Witness()], max_steps=12, eval_strategy="no")
    train("broken", [Killer(), Noting()])
elif sys.argv[2] == "pairs":
    train("pairs", max_steps=20)
else:
    train("broken", [Noting()])
