"""From a config to a module, and to the learner for it."""

import math
from collections.abc import Sequence

from torch import nn

from mpifgm.errors import Refusal
from mpifgm.learning.config import ModelConfig, OptimizerConfig
from mpifgm.learning.elm.learner import ElmLearner
from mpifgm.learning.elm.model import ELM
from mpifgm.learning.learners import Learner, NetworkLearner, OneAgainstRest, PassiveAggressiveLearner
from mpifgm.learning.models.networks import build_network
from mpifgm.tensors.rules import Rules


def build_module(config: ModelConfig, shape: Sequence[int], outputs: int, classifies: bool, seed: int) -> nn.Module:
    if config.is_network:
        return build_network(config, shape, outputs, seed)
    if not classifies:
        raise Refusal(f'model.name = "{config.name}" only classifies. Use "mlp" for regression.')
    return ELM(config, shape, outputs, seed) if config.name == "elm" else OneAgainstRest(math.prod(shape), outputs)


def build_learner(
    module: nn.Module, config: ModelConfig, optimizer: OptimizerConfig, rules: Rules | None = None
) -> Learner:
    kinds = {"elm": ElmLearner, "passive-aggressive": PassiveAggressiveLearner}
    return kinds.get(config.name, NetworkLearner)(module, config, optimizer, rules or Rules())
