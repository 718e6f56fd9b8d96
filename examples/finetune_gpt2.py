"""Fine-tune distilgpt2 on a text file with Hugging Face's Trainer. Needs mpifgm's `huggingface` extra.

mpirun -n 3 python examples/finetune_gpt2.py book.txt --out runs/gpt2    # the same command resumes
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from mpifgm.integrations.transformers import SiteCallback  # changed

HELD_OUT_BLOCKS = 32

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("text", type=Path)
parser.add_argument("--out", type=Path, default="runs/gpt2")
parser.add_argument("--config", help="a TOML file with [protocol] and [sync] tables")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--lora", type=int, help="train only an adapter of this rank; needs peft")
parser.add_argument("--steps", type=int, default=200, help="at each site")
parser.add_argument("--save-steps", type=int, default=100)
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--block", type=int, default=128, help="tokens in an example")
options = parser.parse_args()

site = SiteCallback(out=options.out, config=options.config, save="trained")  # changed
torch.manual_seed(0)
tokenizer, model = AutoTokenizer.from_pretrained(options.model), AutoModelForCausalLM.from_pretrained(options.model)
if options.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=options.lora, fan_in_fan_out=True))
tokens = torch.tensor(tokenizer(options.text.read_text("utf-8"), verbose=False)["input_ids"])
if len(tokens) < 2 * HELD_OUT_BLOCKS * options.block:
    parser.error(f"{options.text} has only {len(tokens)} tokens; use a longer text or a smaller --block")
blocks = [{"input_ids": block, "labels": block} for block in tokens.unfold(0, options.block, options.block)]

folder = options.out / "trainer"
arguments = TrainingArguments(
    folder,
    max_steps=options.steps,
    per_device_train_batch_size=options.batch_size,
    learning_rate=2e-3 if options.lora else 1e-4,
    weight_decay=0.01,
    logging_steps=10,
    save_steps=options.save_steps,
    save_total_limit=2,
    report_to="none",
    disable_tqdm=True,
)
trainer = Trainer(
    model,
    arguments,
    train_dataset=blocks[:-HELD_OUT_BLOCKS][site.me.index :: site.me.count],  # changed
    eval_dataset=blocks[-HELD_OUT_BLOCKS:],
    callbacks=[site],  # changed
)
trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*/trainer_state.json")))
if trainer.is_world_process_zero():
    print(json.dumps({"loss_after": trainer.evaluate()["eval_loss"]}))
