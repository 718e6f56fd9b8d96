"""The `gpt` preset's model, trained from scratch on the bytes of text by a plain loop.

mpirun -n 5 python examples/gpt_loop.py              # four sites, each with its own corpus from this computer
mpirun -n 5 python examples/gpt_loop.py book.txt     # four sites that share one file
python examples/gpt_loop.py --batch-size 16          # one process on all four batches, which is what DDP computes
"""

import argparse
import json
import math
import sysconfig
from pathlib import Path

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


def corpora_at_hand() -> list[np.ndarray]:
    """Four kinds of text that come with Python and torch: code, C++, packages' descriptions, and lists of files."""
    packages, library = Path(torch.__file__).parents[1], Path(sysconfig.get_path("stdlib"))
    patterns = ("torch/include/c10/**/*.h", "*.dist-info/METADATA", "*.dist-info/RECORD")
    kinds = [library.glob("*.py"), *map(packages.glob, patterns)]
    return [np.frombuffer(b"".join(map(Path.read_bytes, sorted(files)))[:4_000_000], np.uint8) for files in kinds]


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("text", nargs="*", help="files, which are dealt to the sites in turn")
parser.add_argument("--out", default="runs/gpt-loop")
parser.add_argument("--width", type=int, default=128, help="a multiple of 32")
parser.add_argument("--depth", type=int, default=2)
parser.add_argument("--steps", type=int, default=4000, help="at each site")
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--lr", type=float, default=2e-3)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

me = mpifgm.init()
corpora = [np.memmap(name, np.uint8, "r") for name in options.text] or corpora_at_hand()
windows = [np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)[::CONTEXT] for text in corpora]
orders = [np.random.default_rng(0).permutation(len(each)) for each in windows]
held_out = np.concatenate(
    [each[order[: HELD_OUT // len(corpora)]] for each, order in zip(windows, orders, strict=True)]
)
if min(map(len, orders)) <= HELD_OUT + me.count:
    parser.error(f"a text is too short; give each at least {(HELD_OUT + me.count + 2) * CONTEXT:,} bytes")

torch.manual_seed(options.seed)
model = GPT(options.width, options.depth).to(me.device)
optimizer = torch.optim.AdamW(model.parameters(), options.lr, (0.9, 0.99), fused=True)
scheduler = torch.optim.lr_scheduler.LambdaLR(
    optimizer, lambda step: min(1, (step + 1) / (0.05 * options.steps), (options.steps - step) / (0.4 * options.steps))
)


def batch(step: int) -> np.ndarray:
    """With at least as many sites as corpora, a site reads one. Otherwise its batches mix several."""
    rows = []
    for number in range(step * options.batch_size, (step + 1) * options.batch_size):
        place = number * me.count + me.index
        corpus = me.index % len(corpora) if me.count >= len(corpora) else place % len(corpora)
        order = orders[corpus][HELD_OUT:]
        rows.append(windows[corpus][order[place // len(corpora) % len(order)]])
    return np.stack(rows)


def loss_on(rows: np.ndarray) -> torch.Tensor:
    ids = torch.from_numpy(rows).long().to(me.device, non_blocking=True)
    return functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


with mpifgm.join(model, optimizer, out=options.out, state={"scheduler": scheduler}, total_steps=options.steps) as site:
    for step in range(site.steps, options.steps):
        optimizer.zero_grad()
        loss_on(batch(step)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()

if me.index == 0:
    with torch.no_grad():
        loss = torch.stack([loss_on(part) for part in np.array_split(held_out, 32)]).mean().item()
    print(json.dumps({"loss": loss, "perplexity": math.exp(loss)}))
