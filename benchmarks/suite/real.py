"""Pretrained models from the Hugging Face hub, and the text that they are tuned on."""

import functools
from typing import Any

import torch
from torch import nn

from suite import sources
from suite.models import Adapted
from suite.sources import Split

MINILM, DISTILGPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
E5, T5 = "intfloat/e5-small-v2", "google-t5/t5-small"


def _hub() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


class WithNewHead(nn.Module):
    def __init__(self, name: str, classes: int) -> None:
        super().__init__()
        self.body = _hub().AutoModel.from_pretrained(name).train()
        self.body.pooler = None
        self.head = nn.Linear(self.body.config.hidden_size, classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(x.expand(-1, 3, -1, -1) if x.ndim == 4 else x).last_hidden_state.mean(1))


class DistilGpt2(nn.Module):
    def __init__(self, lora: bool = False) -> None:
        super().__init__()
        self.body = _hub().AutoModelForCausalLM.from_pretrained(DISTILGPT2).train().requires_grad_(not lora)
        for block in self.body.transformer.h if lora else ():
            for owner, name in (
                (block.attn, "c_attn"),
                (block.attn, "c_proj"),
                (block.mlp, "c_fc"),
                (block.mlp, "c_proj"),
            ):
                layer = getattr(owner, name)
                layer.in_features, layer.out_features = layer.weight.shape
                setattr(owner, name, Adapted(layer))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.body(ids).logits


class T5Continuing(nn.Module):
    """The first half of a row goes to the encoder, and the decoder writes the second."""

    def __init__(self) -> None:
        super().__init__()
        self.body = _hub().AutoModelForSeq2SeqLM.from_pretrained(T5).train()

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        given, written = ids.chunk(2, 1)
        return self.body(given, decoder_input_ids=self.body.prepare_decoder_input_ids_from_labels(written)).logits


def tokens(name: str, text: bytes) -> torch.Tensor:
    tokenizer = _hub().AutoTokenizer.from_pretrained(name)
    return torch.tensor(tokenizer(text.decode(errors="ignore"), add_special_tokens=False)["input_ids"])


@functools.cache
def authors(books: int = 5, length: int = 24) -> Split:
    """Passages of novels. The label is the novel."""
    rows = [tokens(MINILM, book[20_000:220_000]).unfold(0, length, length) for book in sources.books()[70:][:books]]
    labels = [torch.full((len(own),), label) for label, own in enumerate(rows)]
    return sources.split(torch.cat(rows), torch.cat(labels), 1500)


@functools.cache
def code(length: int = 24) -> Split:
    windows = tokens(DISTILGPT2, b" ".join(sources.corpus("python")[:600_000].split())).unfold(0, length + 1, length)
    return sources.split(windows[:, :-1], windows[:, 1:], 128)


@functools.cache
def decades(length: int = 32) -> Split:
    """Passages of eight novels that were written about a decade apart. The label is the novel."""
    rows = [tokens(E5, book[30_000:190_000]).unfold(0, length, length) for book in sources.books()[3::12]]
    labels = [torch.full((len(own),), label) for label, own in enumerate(rows)]
    return sources.split(torch.cat(rows), torch.cat(labels), 1500)


@functools.cache
def continuations(length: int = 16) -> Split:
    text = b" ".join(b" ".join(book[30_000:130_000] for book in sources.books()[60:66]).split())
    rows = tokens(T5, text).unfold(0, 2 * length, 2 * length)
    return sources.split(rows, rows[:, length:], 400)
