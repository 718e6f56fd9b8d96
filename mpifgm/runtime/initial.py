"""The model that every rank builds alike, so that nobody has to send it."""

from torch import nn

from mpifgm.config import RunConfig
from mpifgm.data.base import Schema
from mpifgm.data.concepts import concept_at
from mpifgm.learning.build import build_module
from mpifgm.learning.init import load_into
from mpifgm.tensors.rules import Rules


def initial_module(config: RunConfig, schema: Schema) -> nn.Module:
    """A model that grows starts with the classes of the first concept, and finds the others in its data."""
    first = concept_at(0, config.data, len(schema.classes), config.seed).classes
    outputs = len(first) if first and config.model.grows else schema.outputs
    return build_module(config.model, schema.shape, outputs, bool(schema.classes), config.seed)


def starting_module(config: RunConfig, schema: Schema, site: int = 0) -> nn.Module:
    """The same, with the weights of `model.init` if there are any."""
    module = initial_module(config, schema)
    if config.model.init:
        load_into(module, config.model.init, Rules(*config.rules), site, schema)
    return module
