"""An ordinary fine-tune with Hugging Face's Trainer, for torchrun or for `mpifgm launch`."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

BLOCK, HELD_OUT = 64, 48

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("text", type=Path)
parser.add_argument("--output", default="tuned")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--accumulate", type=int, default=1, help="the batches in a step")
parser.add_argument("--save-every", type=int, default=100, help="the steps between checkpoints")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
tokens = torch.tensor(tokenizer(options.text.read_text("utf-8"), verbose=False)["input_ids"])
blocks = [{"input_ids": block, "labels": block} for block in tokens.unfold(0, BLOCK, BLOCK)]
arguments = TrainingArguments(
    options.output,
    max_steps=options.steps,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=options.accumulate,
    learning_rate=1e-4,
    use_cpu=not torch.cuda.is_available(),
    ddp_find_unused_parameters=False,
    disable_tqdm=True,
    save_steps=options.save_every,
    save_total_limit=2,
)
model = AutoModelForCausalLM.from_pretrained(options.model)
trainer = Trainer(
    model, arguments, train_dataset=blocks[:-HELD_OUT], eval_dataset=blocks[-HELD_OUT:], processing_class=tokenizer
)
# Trainer writes this file last, so a checkpoint that has it is whole.
whole = [file.parent for file in Path(options.output).glob("checkpoint-*/trainer_state.json")]
newest = max(whole, key=lambda folder: int(folder.name.partition("-")[2]), default=None)
trainer.train(resume_from_checkpoint=newest and str(newest))
loss = trainer.evaluate()["eval_loss"]
trainer.save_model()
if trainer.is_world_process_zero():
    print(f"held-out loss {loss:.3f}")
