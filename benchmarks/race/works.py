"""What the race trains."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from suite import real, sources
from suite.sources import Examples
from torch import nn


class Work(NamedTuple):
    model: Callable[[], nn.Module]
    examples: Callable[[], Examples]
    batch: int
    steps: int  # DDP takes this many, and its loss is the goal.
    rates: tuple[float, ...]
    held_out: int  # So many examples choose the settings, and as many others judge the race.


def _gpt() -> nn.Module:
    from mpifgm.learning.networks import GPT

    return GPT(vocabulary=256, context=64, width=320, depth=4, heads=5)


def _novels() -> Examples:
    text = b"".join(book[20_000:60_000] for book in sources.books())
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).long().unfold(0, 65, 64)
    return windows[:, :-1], windows[:, 1:]


def _authors() -> Examples:
    """Passages of 25 tokens from twelve novels. The label is the novel."""
    rows = [real.tokens(real.MINILM, book[20_000:140_000]).unfold(0, 25, 25) for book in sources.books()[80:92]]
    return torch.cat(rows), torch.cat([torch.full((len(own),), label) for label, own in enumerate(rows)])


WORKS = {
    "gpt": Work(_gpt, _novels, batch=4, steps=384, rates=(1e-3, 2e-3, 4e-3), held_out=192),
    "fine-tune": Work(lambda: real.WithNewHead(real.MINILM, 12), _authors, 12, 128, (1e-4, 2e-4, 4e-4), held_out=600),
}


def data(name: str) -> dict[str, Examples]:
    """It is prepared once and kept, so that no method is timed while it tokenises."""
    file, count = sources.CACHE / f"race-{name}.pt", WORKS[name].held_out
    if not file.exists():
        WORKS[name].model()  # The hosts have no way to download it.
        training, (x, y) = sources.split(*WORKS[name].examples(), 2 * count)
        torch.save({"training": training, "validation": (x[:count], y[:count]), "test": (x[count:], y[count:])}, file)
    return torch.load(file, mmap=True)
