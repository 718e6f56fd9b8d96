"""The `gpt` preset's model, trained from scratch on the bytes of a text file by a plain loop.

python examples/gpt_loop.py book.txt                # alone
mpirun -n 5 python examples/gpt_loop.py book.txt    # on four sites
"""

import argparse
import json
import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import mpifgm

CONTEXT, HELD_OUT = 64, 1024  # tokens in an example; examples that are kept for the test


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        self.attend, self.project = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.attend(self.norm1(x)).unflatten(2, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        x = x + self.project(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(self.up(self.norm2(x)).relu())


class GPT(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width, bias=False), nn.Linear(width, 256, False)
        for embedding in (self.tokens, self.places):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.blocks(self.tokens(ids) + self.places.weight)))


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("text")
parser.add_argument("--out", default="runs/gpt-loop")
parser.add_argument("--width", type=int, default=128, help="a multiple of 32")
parser.add_argument("--depth", type=int, default=2)
parser.add_argument("--steps", type=int, default=4000, help="at each site")
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--lr", type=float, default=2e-3)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

me = mpifgm.init()
text = np.memmap(options.text, np.uint8, "r")
starts = CONTEXT * np.random.default_rng(0).permutation((len(text) - 1) // CONTEXT)
held_out, own = starts[:HELD_OUT], starts[HELD_OUT:][me.index :: me.count]
if not len(own):
    parser.error(f"{options.text} is too short; give it at least {(HELD_OUT + me.count + 1) * CONTEXT:,} bytes")

torch.manual_seed(options.seed)
model = GPT(options.width, options.depth).to(me.device)
optimizer = torch.optim.AdamW(model.parameters(), options.lr, (0.9, 0.99), fused=True)
scheduler = torch.optim.lr_scheduler.LambdaLR(
    optimizer, lambda step: min(1, (step + 1) / (0.05 * options.steps), (options.steps - step) / (0.4 * options.steps))
)


def loss_on(starts: np.ndarray) -> torch.Tensor:
    ids = torch.from_numpy(text[starts[:, None] + np.arange(CONTEXT + 1)]).long().to(me.device, non_blocking=True)
    return functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


with mpifgm.join(model, optimizer, out=options.out, state={"scheduler": scheduler}) as site:
    for step in range(site.steps, options.steps):
        optimizer.zero_grad()
        loss_on(own.take(np.arange(options.batch_size) + step * options.batch_size, mode="wrap")).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()

if me.index == 0:
    with torch.no_grad():
        loss = torch.stack([loss_on(part) for part in np.split(held_out, 32)]).mean().item()
    print(json.dumps({"loss": loss, "perplexity": math.exp(loss)}))
