"""Fine-tune distilgpt2 on a text file with Hugging Face's Trainer. Needs mpifgm's `huggingface` extra.

mpirun -n 3 python examples/finetune_gpt2.py book.txt --out runs/gpt2
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import mpifgm

MODEL, HELD_OUT_BLOCKS = "distilbert/distilgpt2", 32

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("text", type=Path)
parser.add_argument("--out", default="runs/gpt2")
parser.add_argument("--config", help="a TOML file with [protocol] and [sync] tables")
parser.add_argument("--steps", type=int, default=200, help="at each site")
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--block", type=int, default=128, help="tokens in an example")
options = parser.parse_args()

me = mpifgm.init()  # before TrainingArguments: it hides MPI's variables, so the Trainer stays on one process
tokenizer, model = (
    AutoTokenizer.from_pretrained(MODEL),
    AutoModelForCausalLM.from_pretrained(MODEL).to(me.device),
)
tokens = torch.tensor(tokenizer(options.text.read_text("utf-8"), verbose=False)["input_ids"])
if len(tokens) < (HELD_OUT_BLOCKS + me.count) * options.block:
    parser.error(f"{options.text} has only {len(tokens)} tokens; use a longer text or a smaller --block")
blocks = [{"input_ids": block, "labels": block} for block in tokens.unfold(0, options.block, options.block)]
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

with tempfile.TemporaryDirectory() as scratch:
    arguments = TrainingArguments(
        scratch,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        use_cpu=me.device.type == "cpu",
        seed=me.index,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # the other GPUs that it can see belong to other sites
    trainer = Trainer(
        model,
        arguments,
        train_dataset=blocks[:-HELD_OUT_BLOCKS][me.index :: me.count],
        eval_dataset=blocks[-HELD_OUT_BLOCKS:],
        optimizers=(optimizer, None),
    )
    before = trainer.evaluate()["eval_loss"] if me.index == 0 else None
    with mpifgm.join(model, optimizer, out=options.out, config=options.config):
        trainer.train()
    if me.index == 0:
        print(json.dumps({"loss_before": before, "loss_after": trainer.evaluate()["eval_loss"]}))
