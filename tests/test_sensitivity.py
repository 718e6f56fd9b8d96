"""Under differential privacy, one example moves a step by at most the clip."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import mpifgm
from mpifgm.data.base import Arrays
from mpifgm.learning.config import ModelConfig, OptimizerConfig
from mpifgm.learning.learners import build_learner, build_module
from mpifgm.privacy.training import PrivateTraining, check_model, poisson_sample

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RANDOM = np.random.default_rng(0)
NUMBERS = Arrays(RANDOM.normal(size=(17, 1, 28, 28)).astype(np.float32), RANDOM.integers(3, size=17))
NUMBERS.x[0] *= 20
TOKENS = Arrays(*RANDOM.integers(3, size=(2, 17, 6)))


def training_of(module, examples=NUMBERS, loss=None):
    learner = build_learner(module, ModelConfig(), OptimizerConfig())
    learner.trained_loss, learner.optimizer.step = loss or learner.loss, lambda *_: None
    check_model(learner)
    config = SimpleNamespace(batch_size=16, augment=False)
    training = PrivateTraining(learner, SimpleNamespace(source=examples, config=config))
    training.set_noise(0.0, 1.0)
    return training


def clipped_sum(training, rows):
    with mock.patch("mpifgm.privacy.training.poisson_sample", return_value=list(rows)):
        training.train(0, None, (0, 1))
    return torch.cat([parameter.summed_grad.flatten() for parameter in training._module.parameters()])


@pytest.mark.parametrize("name", ["mlp", "lenet", "gpt"])
def test_every_built_in_network_keeps_the_bound(name, monkeypatch):
    for kind in ("dropout", "dropout2d"):  # The masks are secret, so two batches cannot be given the same ones.
        monkeypatch.setattr(nn.functional, kind, lambda x, *_, **__: x)
    examples = TOKENS if name == "gpt" else NUMBERS
    module = build_module(ModelConfig(name=name, hidden=16), list(examples.x.shape[1:]), 3, name != "gpt", 0)
    training = training_of(module, examples)
    assert 0.1 < (clipped_sum(training, range(17)) - clipped_sum(training, range(1, 17))).norm() < 1.001


def test_dropout_is_secret():
    training = training_of(nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(784, 3)))
    assert not torch.equal(clipped_sum(training, range(17)), clipped_sum(training, range(17)))


class Does(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(784, 3)
        self.register_buffer("seen", torch.zeros(784), persistent=False)

    def forward(self, x):
        return self.function(self, x.flatten(1))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda net, x: net.layer(nn.functional.batch_norm(x, None, None, training=True)), "mixes the examples"),
        (lambda net, x: net.layer(nn.functional.dropout(x - x.mean(0))), "mixes the examples"),
        (lambda net, x: net.layer(x + torch.arange(len(x))[:, None]), "mixes the examples"),
        (lambda net, x: net.layer(x.repeat(2, 1)).view(2, -1, 3).sum(0), "no gradient for each example"),
        (lambda net, x: (net.seen.copy_(x[0]), net.layer(x))[1], "writes to its own tensors"),
    ],
)
def test_a_model_that_breaks_the_bound_is_refused(function, words):
    with pytest.raises(mpifgm.Refusal, match=words):
        training_of(Does(function))


def test_max_norm_is_refused():
    with pytest.raises(mpifgm.Refusal, match="max_norm"):
        training_of(nn.Embedding(3, 3, max_norm=1.0), TOKENS)


@pytest.mark.parametrize("how", [{"weight": torch.tensor([1.0, 1, 5])}, {"reduction": "sum"}, {"ignore_index": 0}])
def test_a_loss_that_normalises_over_the_batch_is_refused(how):
    with pytest.raises(mpifgm.Refusal, match="model.loss"):
        training_of(Does(lambda net, x: net.layer(x)), loss=nn.CrossEntropyLoss(**how))


def test_each_row_is_sampled_by_itself_at_the_stated_rate():
    random, drawn = np.random.default_rng(0), np.zeros((4000, 20))
    for batch in drawn:
        np.add.at(batch, np.array(poisson_sample(20, 0.2, random), int), 1)
    assert drawn.max() == 1 and np.allclose(drawn.mean(0), 0.2, atol=0.025)
    assert np.allclose(np.corrcoef(drawn.T), np.eye(20), atol=0.06)
    assert drawn.sum(1).var() == pytest.approx(20 * 0.2 * 0.8, rel=0.1)
