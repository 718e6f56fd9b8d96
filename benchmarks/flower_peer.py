"""Flower's own server and strategies, with all of its clients in this process. Run by consortium.py."""

import copy
import logging
import os
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
PROXIMAL_MU, SGD_RATE, ADAM_RATE = 0.01, 0.05, 3e-3


class Setting(NamedTuple):
    strategy: str
    local_steps: int
    choice: str | float  # This is the clients' optimiser, or FedAdam's own rate.

    def __str__(self) -> str:
        return "/".join(map(str, self))


GRID = [
    Setting(strategy, local_steps, choice)
    for strategy, choices in {"FedAvg": ("sgd", "adam"), "FedProx": ("sgd", "adam"), "FedAdam": (3e-3, 1e-2)}.items()
    for local_steps in (10, 50)
    for choice in choices
]


def train(model: nn.Module, shards: list[Any], setting: Setting, steps: list[int], batch: int, seed: int) -> int:
    """Leaves the result in `model`. Returns the bytes of the weights that were sent, without any headers."""
    from flwr import common, server
    from flwr.server.client_proxy import ClientProxy

    logging.getLogger("flwr").setLevel(logging.ERROR)
    rounds, sizes = max(1, max(steps) // setting.local_steps), []

    def packed(module: nn.Module) -> Any:
        return common.ndarrays_to_parameters([value.numpy() for value in module.state_dict().values()])

    def load(module: nn.Module, parameters: Any) -> None:
        arrays = common.parameters_to_ndarrays(parameters)
        module.load_state_dict(dict(zip(module.state_dict(), map(torch.tensor, arrays), strict=True)))

    class Client(ClientProxy):
        get_properties = get_parameters = evaluate = reconnect = None

        def __init__(self, site: int) -> None:
            super().__init__(str(site))
            self.site, self.module = site, copy.deepcopy(model)
            self.random = torch.Generator().manual_seed(1000 * seed + site)

        def fit(self, ins: Any, timeout: Any, group_id: int) -> Any:
            load(self.module, ins.parameters)
            share_of_rate = min(1.0, (rounds - group_id + 1) / (0.4 * rounds))  # It falls as ours does.
            self.learn(steps[self.site] // rounds, share_of_rate, ins.config.get("proximal_mu", 0.0))
            sizes.append(2 * sum(map(len, ins.parameters.tensors)))
            return common.FitRes(common.Status(common.Code.OK, ""), packed(self.module), len(shards[self.site][1]), {})

        def learn(self, count: int, share_of_rate: float, mu: float) -> None:
            (x, y), parameters = shards[self.site], list(self.module.parameters())
            start = [parameter.detach().clone() for parameter in parameters]
            if setting.choice == "adam":
                optimizer: Any = torch.optim.Adam(parameters, ADAM_RATE * share_of_rate, fused=True)
            else:
                optimizer = torch.optim.SGD(parameters, SGD_RATE * share_of_rate, momentum=0.9, fused=True)
            for _ in range(count):
                rows = torch.randint(len(y), (batch,), generator=self.random)
                optimizer.zero_grad()
                functional.cross_entropy(self.module(x[rows]), y[rows]).backward()
                for parameter, first in zip(parameters, start, strict=True) if mu else ():
                    parameter.grad.add_(parameter.detach() - first, alpha=mu)
                optimizer.step()

    extra = {"FedProx": {"proximal_mu": PROXIMAL_MU}, "FedAdam": {"eta": setting.choice, "tau": 1e-3}}
    strategy = getattr(server.strategy, setting.strategy)(
        fraction_evaluate=0.0,
        initial_parameters=packed(model),
        accept_failures=False,
        **extra.get(setting.strategy, {}),
    )
    clients = server.SimpleClientManager()
    for site in range(len(shards)):
        clients.register(Client(site))
    flower = server.Server(client_manager=clients, strategy=strategy)
    flower.set_max_workers(1)
    flower.fit(rounds, None)
    assert len(sizes) == rounds * len(shards), "a client failed"
    load(model, flower.parameters)
    return sum(sizes)
