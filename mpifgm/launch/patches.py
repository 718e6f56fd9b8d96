"""Every place where `mpifgm launch` changes torch.

- `init_process_group`, `destroy_process_group` and `new_group` give groups of the world that spans the sites.
- `DistributedDataParallel` is given the site's own group, and tells when it is called.
- `Join`, for uneven inputs, waits for all sites at its end.
- `Module.train`, pickling or copying a module, and `torch.save` tell that the script reads its model.
- `DeviceMesh` and `torch.multiprocessing.spawn` are refused.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed import device_mesh
from torch.distributed import distributed_c10d as c10d
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from mpifgm.errors import Refusal
from mpifgm.launch.callers import sharding_refusal
from mpifgm.launch.group import Gather, WorldGroup


class Listener:
    """What the patches tell. This one does nothing about it."""

    def takes(self, module: nn.Module) -> bool:
        """Whether the rounds keep this model together between the sites. Otherwise DDP does, as it always has."""
        return True

    def wrapped(self, wrapper: DistributedDataParallel) -> None: ...
    def before_forward(self, wrapper: DistributedDataParallel) -> None: ...
    def before_scoring(self, module: nn.Module) -> None: ...
    def before_copying(self, module: nn.Module) -> None: ...
    def before_saving(self) -> None: ...


class Groups:
    """`sites` has the world's ranks at each site. The site's own group is the default one when this is made."""

    def __init__(self, world: WorldGroup, sites: Sequence[Sequence[int]], gather_within: Gather) -> None:
        self.world, self.site, self._sites = world, c10d._get_default_group(), sites
        self._own = next(ranks for ranks in sites if world.rank() in ranks)
        self._gather_within, self.has_begun = gather_within, False
        self._know(self.site, self._own)
        c10d._update_default_pg(None)

    def begin(self, backend: str | None = None, *arguments: Any, **named: Any) -> None:
        if distributed.is_initialized():
            raise ValueError("trying to initialize the default process group twice!")
        backend = str(backend or ("nccl" if torch.cuda.is_available() else "gloo"))
        self._register(self.world, range(self.world.size()), backend)
        c10d._update_default_pg(self.world)
        self.has_begun = True

    def end(self, group: Any = None) -> None:
        """The site's own groups are still needed for the last round."""
        if group is None or group is self.world:
            c10d._update_default_pg(None)

    def new(self, ranks: Sequence[int] | None = None, *arguments: Any, **named: Any) -> Any:
        if ranks is None or len(ranks) == self.world.size():
            return self.world
        if len(ranks) > 1 and sorted(ranks) not in map(list, self._sites):
            raise Refusal(
                f"The script makes a group of the ranks {sorted(ranks)}. Under mpifgm launch a group has one rank, one "
                "site's ranks, or all of them. Choose --nproc-per-node to suit."
            )
        if self.world.rank() not in ranks:
            return c10d.GroupMember.NON_GROUP_MEMBER
        gather = self._gather_within if len(ranks) > 1 else lambda operation, part: [part]
        group = WorldGroup(sorted(ranks).index(self.world.rank()), len(ranks), gather)
        self._register(group, sorted(ranks), c10d.get_backend())
        return group

    def _register(self, group: WorldGroup, ranks: Sequence[int], backend: str) -> None:
        registry: Any = c10d._world
        registry.pg_map[group] = backend, registry.pg_map[self.site][1]
        registry.pg_names[group], registry.pg_backend_config[group] = group.getGroupName(), backend
        self._know(group, ranks)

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
    _patch_join(groups)
    _patch_reading(listener)
    _patch_spawn(groups)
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


def _patch_join(groups: Groups) -> None:
    def entering(join: Any) -> None:
        if join._enable and (groups.site.size() > 1 or join._throw_on_early_termination):
            raise Refusal(
                "Under mpifgm launch, DDP's join() needs sites of one rank, and cannot throw_on_early_termination. "
                "Leave out --nproc-per-node, or give every rank as many batches."
            )

    def leaving(join: Any, kind: Any, *error: Any) -> None:
        if join._enable and not kind:
            groups.world.barrier()

    _call_first(Join, "__enter__", entering)
    _call_first(Join, "__exit__", leaving)


def _patch_reading(listener: Listener) -> None:
    def changing_mode(module: nn.Module, mode: bool = True) -> None:
        if not mode:
            listener.before_scoring(module)

    _call_first(nn.Module, "train", changing_mode)
    _call_first(nn.Module, "__reduce_ex__", lambda module, protocol: listener.before_copying(module))
    _call_first(torch, "save", lambda *arguments, **named: listener.before_saving())


def _patch_spawn(groups: Groups) -> None:
    def spawning(*arguments: Any, **named: Any) -> None:
        if not groups.has_begun:
            raise Refusal(
                "The script starts its own ranks with torch.multiprocessing, so each site would train alone. Let it "
                "take RANK and WORLD_SIZE from the environment, as under torchrun."
            )

    _call_first(torch.multiprocessing, "spawn", spawning)
    _call_first(torch.multiprocessing, "start_processes", spawning)


def _call_first(owner: Any, name: str, first: Callable[..., object]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def both(*arguments: Any, **named: Any) -> Any:
        first(*arguments, **named)
        return original(*arguments, **named)

    setattr(owner, name, both)


def _refuse_a_mesh(*arguments: Any, **named: Any) -> None:
    raise sharding_refusal("FSDP or another DeviceMesh")
