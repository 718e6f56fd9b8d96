"""Every place where `mpifgm launch` changes torch.

- `init_process_group`, `destroy_process_group` and `new_group` give groups of the world that spans the sites.
- `DistributedDataParallel` is given the site's own group, and tells when it is called.
- `Module.train` tells when the script turns to scoring.
- `DeviceMesh` is refused, as it is for splitting a model.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import distributed, nn
from torch.distributed import device_mesh
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from mpifgm.errors import Refusal
from mpifgm.launch.callers import sharding_refusal
from mpifgm.launch.group import WorldGroup


class Listener(Protocol):
    def takes(self, module: nn.Module) -> bool:
        """Whether the rounds keep this model together between the sites. Otherwise DDP does, as it always has."""

    def wrapped(self, wrapper: DistributedDataParallel) -> None: ...
    def before_forward(self, wrapper: DistributedDataParallel) -> None: ...
    def before_scoring(self, module: nn.Module) -> None: ...


class Groups:
    """`sites` has the world's ranks at each site. The site's own group is the default one when this is made."""

    def __init__(self, world: WorldGroup, sites: Sequence[Sequence[int]]) -> None:
        self.world, self.site, self._sites = world, c10d._get_default_group(), sites
        self._own = next(ranks for ranks in sites if world.rank() in ranks)
        self._new_group, self.has_begun = c10d.new_group, False
        self._know(self.site, self._own)
        c10d._update_default_pg(None)

    def begin(self, backend: str | None = None, *arguments: Any, **named: Any) -> None:
        if distributed.is_initialized():
            raise ValueError("trying to initialize the default process group twice!")
        world, registry = self.world, c10d._world
        backend = str(backend or ("nccl" if torch.cuda.is_available() else "gloo"))
        registry.pg_map[world] = backend, registry.pg_map[self.site][1]
        registry.pg_names[world], registry.pg_backend_config[world] = world.getGroupName(), backend  # type: ignore[assignment]
        self._know(world, range(world.size()))
        c10d._update_default_pg(world)
        self.has_begun = True

    def end(self, group: Any = None) -> None:
        """The site's own groups are still needed for the last round."""
        if group is None or group is self.world:
            c10d._update_default_pg(None)

    def new(self, ranks: Sequence[int] | None = None, *arguments: Any, **named: Any) -> Any:
        if ranks is None or len(ranks) == self.world.size():
            return self.world
        if not any(set(ranks) <= set(site) for site in self._sites):
            raise Refusal(
                f"The script makes a group of the ranks {sorted(ranks)}, which are at several sites. Under mpifgm "
                "launch a group has all ranks, or lies within one site. Choose --nproc-per-node to suit."
            )
        if ranks[0] not in self._own:
            return c10d.GroupMember.NON_GROUP_MEMBER
        within = sorted(self._own.index(rank) for rank in ranks)
        group = self.within_the_site(self._new_group)(within, *arguments, **named)
        if self.world.rank() in ranks:
            self._know(group, sorted(ranks))
        return group

    def within_the_site(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, with the site for its default group."""

        @functools.wraps(function)
        def within(*arguments: Any, **named: Any) -> Any:
            before = c10d._world.default_pg
            c10d._update_default_pg(self.site)
            self._know(self.site, range(len(self._own)))
            try:
                return function(*arguments, **named)
            finally:
                self._know(self.site, self._own)
                c10d._update_default_pg(before)

        return within

    def _know(self, group: Any, ranks: Sequence[int]) -> None:
        c10d._world.pg_group_ranks[group] = {rank: number for number, rank in enumerate(ranks)}


def install(groups: Groups, listener: Listener) -> None:
    for name, function in (
        ("init_process_group", groups.begin),
        ("destroy_process_group", groups.end),
        ("new_group", groups.new),
    ):
        original = getattr(c10d, name)
        for module in [module for key, module in sys.modules.items() if key.startswith("torch.distributed")]:
            if vars(module).get(name) is original:
                setattr(module, name, function)
    _patch_ddp(groups, listener)
    _patch_modes(listener)
    device_mesh.DeviceMesh.__init__ = _refuse_a_mesh  # type: ignore[method-assign]


def _patch_ddp(groups: Groups, listener: Listener) -> None:
    ddp: Any = DistributedDataParallel
    construct, forward, register = ddp.__init__, ddp.forward, ddp.register_comm_hook
    before_forward = torch.compiler.disable(listener.before_forward)

    @functools.wraps(construct)
    def constructing(wrapper: Any, *arguments: Any, **named: Any) -> None:
        call = inspect.signature(construct).bind(wrapper, *arguments, **named)
        spans_the_world = (call.arguments.get("process_group") or c10d._get_default_group()) is groups.world
        if is_ours := spans_the_world and listener.takes(call.arguments["module"]):
            call.arguments["process_group"] = groups.site
        construct(*call.args, **call.kwargs)
        if is_ours:
            listener.wrapped(wrapper)

    @functools.wraps(forward)
    def forwarding(wrapper: Any, *inputs: Any, **named: Any) -> Any:
        before_forward(wrapper)
        return forward(wrapper, *inputs, **named)

    @functools.wraps(register)
    def registering(wrapper: Any, state: Any, hook: Callable[..., Any]) -> None:
        """A hook that compresses gradients does so within the site."""
        if wrapper.process_group is groups.site:
            if getattr(state, "process_group", None) is groups.world:
                state.process_group = groups.site
            state, hook = groups.site if state is groups.world else state, groups.within_the_site(hook)
        register(wrapper, state, hook)

    ddp.__init__, ddp.forward, ddp.register_comm_hook = constructing, forwarding, registering


def _patch_modes(listener: Listener) -> None:
    train = nn.Module.train

    @functools.wraps(train)
    def training(module: nn.Module, mode: bool = True) -> nn.Module:
        if not mode:
            listener.before_scoring(module)
        return train(module, mode)

    nn.Module.train = training  # type: ignore[assignment, method-assign]


def _refuse_a_mesh(*arguments: Any, **named: Any) -> None:
    raise sharding_refusal("FSDP or another DeviceMesh")
