"""The tasks. The defaults were chosen on `TUNED`, and the manual gives the results of `REPORTED`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from suite import models, real, sources
from suite.sources import Examples, Split

Dealt = tuple[list[Examples], Examples]


@dataclass(frozen=True)
class Task:
    name: str
    model: Callable[[], nn.Module]
    data: Callable[[int], Dealt]  # It is given the number of sites.
    rates: tuple[float, float, float]  # DDP is run at each of these learning rates, and beyond if an outer one is best.
    steps: int = 400
    batch: int = 8
    sites: int = 4
    optimizer: str = "adamw"
    measure: str = "loss"
    schedule: str = "trapezoid"  # It may also be "constant", "cosine" or "linear".
    clip: float = 0.0  # The gradient is no longer than this.
    usual_rate: float = 0.0  # A real model's library gives this one by default.
    is_real: bool = False  # It is slow, so it has one seed.
    noise: float = 0.0  # DP-SGD adds this many times the clip.
    changes: bool = False  # Until half-way, the classes have other names.


def like(split: Callable[[], Split]) -> Callable[[int], Dealt]:
    return dealt(split, lambda x, y, sites: torch.arange(len(y)) % sites)


def disjoint(split: Callable[[], Split]) -> Callable[[int], Dealt]:
    return dealt(split, lambda x, y, sites: y % sites)


def in_pairs(split: Callable[[], Split]) -> Callable[[int], Dealt]:
    """Each of ten sites has two classes, and each class is at two sites."""
    return dealt(split, lambda x, y, sites: (y + torch.arange(len(y)) % 2) % sites)


def skewed(split: Callable[[], Split]) -> Callable[[int], Dealt]:
    """Each class is dealt by shares from a Dirichlet distribution of 0.5."""

    def owners(x: torch.Tensor, y: torch.Tensor, sites: int) -> torch.Tensor:
        shares = torch.tensor(np.random.default_rng(0).dirichlet([0.5] * sites, int(y.max()) + 1))
        return torch.multinomial(shares[y], 1, generator=torch.Generator().manual_seed(0))[:, 0]

    return dealt(split, owners)


def corpora(sites: int) -> Dealt:
    splits = [sources.text(name) for name in sources.CORPORA]
    x, y = (torch.cat([held_out[side][:256] for _, held_out in splits]) for side in (0, 1))
    return [training for training, _ in splits], (x, y)


def with_own_contrast(sites: int) -> Dealt:
    """Each site's camera has its own gain and offset."""
    own, (x, y) = like(mnist)(sites)
    cameras = [(0.4 * 2**site, (-1) ** site * 0.4 * site) for site in range(sites)]
    seen = torch.cat([gain * x[site::sites] + offset for site, (gain, offset) in enumerate(cameras)])
    training = [(gain * images + offset, labels) for (images, labels), (gain, offset) in zip(own, cameras, strict=True)]
    return training, (seen, torch.cat([y[site::sites] for site in range(sites)]))


def dealt(split: Callable[[], Split], owners: Callable[..., torch.Tensor]) -> Callable[[int], Dealt]:
    def deal(sites: int) -> Dealt:
        (x, y), held_out = split()
        owner = owners(x, y, sites)
        return [(x[owner == site], y[owner == site]) for site in range(sites)], held_out

    return deal


def pretrained(llama: bool, words: int = 0) -> models.LanguageModel:
    """A language model that has read the novels. It is trained once, and kept."""
    from suite.training import as_ddp

    file = sources.CACHE / f"pretrained-{llama}-{words}.pt"
    build = functools.partial(models.LanguageModel, llama, words=words)
    text = like(functools.partial(sources.hashed_words, 0, 20) if words else novels)
    if not file.exists():
        with torch.random.fork_rng():
            torch.save(as_ddp(Task("", build, text, LM, steps=1200), 1e-2, seed=99).state_dict(), file)
    model = build()
    model.load_state_dict(torch.load(file))
    return model


P = functools.partial
gpt, llama = models.LanguageModel, P(models.LanguageModel, llama=True)
novels, python, headers = (P(sources.text, name) for name in sources.CORPORA[:3])
mnist, fashion = P(sources.images, "mnist"), P(sources.images, "fashion")
by_user = dealt(sources.ratings, lambda x, y, sites: x[:, 0] % sites)
LM, ADAM, SGD, EMBEDDING = (2e-3, 5e-3, 1e-2), (1e-3, 3e-3, 1e-2), (0.02, 0.05, 0.15), (3e-3, 1e-2, 3e-2)
Classifier = P(Task, measure="accuracy", batch=32)
Real = P(Task, sites=2, is_real=True)
TUNING, WIDE_MLP = (3e-5, 1e-4, 3e-4), P(models.mlp, 196, 320, 10)

TUNED = [
    Task("gpt-short", gpt, like(novels), LM),
    Task("gpt-muon", gpt, like(novels), EMBEDDING, steps=300, optimizer="muon"),
    Task("gpt-corpora", gpt, corpora, LM),
    Task("gpt-16-sites", gpt, like(novels), LM, steps=300, batch=2, sites=16),
    Task("gpt-long", gpt, like(novels), ADAM, steps=2000, batch=4, sites=2),
    Task("gpt-lora", lambda: models.with_lora(pretrained(False)), like(python), EMBEDDING, 150, schedule="constant"),
    Classifier("words-disjoint", models.bag_of_words, disjoint(P(sources.passages, 0)), EMBEDDING, 500),
    Classifier(
        "cnn-disjoint", P(models.cnn, nn.Identity), disjoint(mnist), ADAM, optimizer="adam", schedule="constant"
    ),
    Classifier("cnn-sgd-skewed", models.cnn, skewed(fashion), SGD, optimizer="sgd"),
    Classifier("cnn-sgd-digits", models.cnn, disjoint(mnist), SGD, optimizer="sgd"),
    Classifier("cnn-pairs", P(models.cnn, nn.Identity), in_pairs(mnist), ADAM, 300, sites=10),
    Task("recommender-by-user", models.Recommender, by_user, EMBEDDING, steps=600, batch=256),
    Classifier("table-spambase", P(models.mlp, 57, 64, 2), like(sources.spambase), ADAM, 300, schedule="constant"),
    Classifier(
        "resnet-digits",
        models.pretrained_resnet,
        like(P(sources.images, "mnist", 32)),
        (1e-4, 3e-4, 1e-3),
        48,
        batch=16,
        sites=2,
        schedule="constant",
    ),
    Task("llama", llama, like(python), LM, steps=600),
    Task("llama-muon", llama, like(python), EMBEDDING, steps=400, optimizer="muon"),
    Task("llama-corpora", llama, corpora, LM, steps=600),
    Task("llama-long", llama, like(headers), ADAM, steps=4000, batch=4, sites=2),
    Task("llama-fine-tune", P(pretrained, True), like(headers), ADAM, steps=150, schedule="constant"),
    Task("llama-lora", lambda: models.with_lora(pretrained(True)), like(headers), EMBEDDING, steps=300, sites=2),
    Classifier("cnn-12-steps", P(models.cnn, nn.Identity), like(mnist), ADAM, 12),
    Classifier("cnn-5-steps", P(models.cnn, nn.Identity), like(mnist), ADAM, 5),
    Classifier("vit", models.VisionTransformer, like(P(sources.images, "fashion", 16)), ADAM, batch=16),
    Classifier("cnn-32-sites", models.cnn, skewed(fashion), ADAM, 300, batch=8, sites=32),
    Classifier("cnn-sgd-disjoint", models.cnn, disjoint(fashion), SGD, 600, optimizer="sgd"),
    Classifier("words", models.bag_of_words, like(P(sources.passages, 40)), EMBEDDING, 600, schedule="constant"),
    Classifier("mlp-disjoint", P(models.mlp, 196, 256, 10), disjoint(fashion), ADAM, 600, optimizer="adam"),
    Task("table-friedman", P(models.mlp, 20, 128, 1), like(sources.friedman), ADAM, 600, 16, sites=16),
    Classifier(
        "resnet-fine-tune", models.pretrained_resnet, like(P(sources.images, "fashion", 32)), (1e-4, 3e-4, 1e-3), 80,
        batch=16, sites=2,
    ),
    Task("words-fine-tune", P(pretrained, False, 3000), like(P(sources.hashed_words, 90, 2)), ADAM, 150, 4, 3,
         schedule="linear", clip=1.0),
    Real("minilm", P(real.WithNewHead, real.MINILM, 5), like(real.authors), (1e-4, 3e-4, 1e-3), 150,
         measure="accuracy"),
    Real("distilgpt2-lora", P(real.DistilGpt2, lora=True), like(real.code), (1e-3, 3e-3, 1e-2), 80, batch=2),
    Real("distilgpt2", real.DistilGpt2, like(real.code), (1e-4, 3e-4, 1e-3), 48, batch=2),
    Real("dinov2", P(real.WithNewHead, "facebook/dinov2-small", 10), like(P(sources.few_images, 42)), TUNING, 100,
         measure="accuracy"),
    Real("gpt-5m", P(gpt, width=320, depth=4), like(headers), (3e-4, 1e-3, 3e-3), 300, batch=4),
    Task("lstm", models.Lstm, like(novels), (1e-2, 2e-2, 4e-2)),
    Task("denoiser", P(models.mlp, 112, 256, 100), like(sources.noised), ADAM, 500, batch=32),
    Classifier("mixture-disjoint", models.Mixture, disjoint(mnist), ADAM, sites=3),
    Classifier("twenty-steps", WIDE_MLP, like(fashion), ADAM, 20),
    Classifier("private", P(models.mlp, 196, 64, 10), like(mnist), ADAM, 200, batch=64, noise=1.0),
    Classifier("changing-stream", WIDE_MLP, like(mnist), ADAM, 600, schedule="constant", changes=True),
    Classifier("batchnorm-classes", models.normalised_mlp, disjoint(mnist), ADAM, sites=5),
    Classifier("batchnorm-contrast", models.normalised_mlp, with_own_contrast, SGD, 300, optimizer="sgd"),
    Classifier("vit-muon", models.VisionTransformer, like(P(sources.images, "mnist", 16)), EMBEDDING, 200, batch=8,
               optimizer="muon"),
    Classifier("mlp-32-sites", WIDE_MLP, skewed(mnist), ADAM, 200, batch=8, sites=32),
]  # fmt: skip

# The usual rates are the default of Hugging Face's Trainer, and that of torch's AdamW.
REPORTED = [
    Real("e5", P(real.WithNewHead, real.E5, 8), like(real.decades), (1e-4, 3e-4, 1e-3), 120, sites=3,
         schedule="linear", clip=1.0, usual_rate=5e-5),
    Real("t5", real.T5Continuing, like(real.continuations), (3e-4, 1e-3, 3e-3), 80, batch=6, sites=3,
         schedule="linear", clip=1.0, usual_rate=5e-5),
    Real("resnet-50", P(models.pretrained_resnet, "resnet50"), like(P(sources.few_images, 48)), (3e-4, 1e-3, 3e-3), 100,
         batch=12, schedule="cosine", usual_rate=1e-3),
    Task("tied-words", models.TiedLanguageModel, like(sources.words), ADAM, 300, 6, 3, schedule="cosine", clip=1.0),
    Task("gru-rmsprop", models.Gru, like(headers), ADAM, 300, optimizer="rmsprop", clip=1.0),
    Task("flow", models.flow_network, like(sources.flows), ADAM, 300, sites=6, schedule="cosine"),
    Classifier("resnet-nesterov", models.small_resnet, like(fashion), SGD, batch=16, optimizer="nesterov",
               schedule="cosine"),
    Task("mixer-muon", models.Mixer, like(P(sources.images, "fashion", 16)), EMBEDDING, 250, optimizer="muon"),
    Task("autoencoder-32", models.autoencoder, like(P(sources.as_their_own_targets, "fashion")), ADAM, 250, 4, 32),
    Task("mixer-20-steps", models.Mixer, like(P(sources.images, "mnist", 16)), ADAM, 20, 16, schedule="linear"),
    Classifier("mixer-classes", models.Mixer, disjoint(P(sources.images, "fashion", 16)), ADAM, 300, batch=16,
               sites=5),
    Task("gru-corpora", models.Gru, corpora, EMBEDDING, 300, schedule="cosine", clip=1.0),
]  # fmt: skip

TASKS = {task.name: task for task in TUNED + REPORTED}
