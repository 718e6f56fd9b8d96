"""Every place where `mpifgm launch` changes torch.

- `init_process_group`, `destroy_process_group` and `new_group` give groups of the world that spans the sites.
- `DistributedDataParallel` and `SyncBatchNorm` are given the site's own group.
- `Join`, for uneven inputs, waits for all sites at its end.
- A forward pass through DDP, a backward pass and an optimiser's step tell that the script trains.
- Some methods of a module, and `torch.save`, tell that the script reads its model.
- Sharding, `DeviceMesh` and `torch.multiprocessing.spawn` are refused.
"""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import nn
from torch.distributed import device_mesh
from torch.distributed import distributed_c10d as c10d
from torch.distributed.algorithms.join import Join
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mpifgm.errors import Refusal
from mpifgm.launch.groups import Groups
from mpifgm.launch.models import Models

_SHARDING = {
    "torch.distributed.fsdp": "FSDP",
    "torch.distributed.tensor": "FSDP or tensor parallelism",
    "torch.distributed.optim.zero_redundancy_optimizer": "ZeroRedundancyOptimizer",
    "deepspeed": "DeepSpeed",
}


def install(groups: Groups) -> None:
    ours = {"init_process_group": groups.begin, "destroy_process_group": groups.end, "new_group": groups.new}
    for name, function in ours.items():
        original = getattr(c10d, name)
        for module in [module for key, module in sys.modules.items() if key.startswith("torch.distributed")]:
            if vars(module).get(name) is original:
                setattr(module, name, function)
    _patch_ddp(groups)
    _patch_sync_batch_norm(groups)
    _patch_join(groups)
    _patch_spawn(groups)
    device_mesh.DeviceMesh.__init__ = _refuse_a_mesh  # type: ignore[method-assign]


def report_to(models: Models, groups: Groups) -> None:
    ddp: Any = DistributedDataParallel
    construct = ddp.__init__

    @functools.wraps(construct)
    def constructing(wrapper: Any, *arguments: Any, **named: Any) -> None:
        construct(wrapper, *arguments, **named)
        if groups.is_the_sites(wrapper.process_group):
            models.wrapped(wrapper)

    def leaving(join: Any, kind: Any, *error: Any) -> None:
        if join._enable and not kind:
            models.after_uneven_inputs()

    ddp.__init__, ddp.forward = constructing, _within(lambda wrapper, *_, **__: models.forward(wrapper), ddp.forward)
    _call_first(Join, "__exit__", leaving)
    _patch_training(models)
    _patch_reading(models)


def refuse_sharding() -> None:
    for frame, _ in traceback.walk_stack(None):
        for package, name in _SHARDING.items():
            if frame.f_globals.get("__name__", "").startswith(package):
                raise _sharding_refusal(name)


def _sharding_refusal(name: str) -> Refusal:
    return Refusal(
        f"The script uses {name}, which splits one model over all the sites, and would need a fast link between them. "
        "Use DistributedDataParallel with a plain optimiser, or shard within each site by calling mpifgm.join."
    )


def patch_checkpoints() -> None:
    """torch's distributed checkpoint takes each tensor from any rank. Optimisers differ, so all must come from one."""
    planner: Any = sys.modules.get("torch.distributed.checkpoint.default_planner")
    if planner and inspect.isfunction(dedup := planner.dedup_save_plans):
        planner.dedup_save_plans = functools.partial(lambda plans, *_, **__: dedup(plans, True))


def _patch_ddp(groups: Groups) -> None:
    ddp: Any = DistributedDataParallel
    construct, register, check = ddp.__init__, ddp.register_comm_hook, ddp._check_default_group

    @functools.wraps(construct)
    def constructing(wrapper: Any, *arguments: Any, **named: Any) -> None:
        call = inspect.signature(construct).bind(wrapper, *arguments, **named)
        if groups.spans_the_world(call.arguments.get("process_group")):
            groups.choose(next(call.arguments["module"].parameters(), torch.empty(0)).device)
            call.arguments["process_group"] = groups.site
        construct(*call.args, **call.kwargs)

    @functools.wraps(register)
    def registering(wrapper: Any, state: Any, hook: Callable[..., Any]) -> None:
        """A hook that compresses gradients does so within the site."""
        if groups.is_the_sites(wrapper.process_group):
            if getattr(state, "process_group", None) and groups.spans_the_world(state.process_group):
                state.process_group = groups.site
            state = groups.site if state is not None and groups.spans_the_world(state) else state
            hook = groups.within_the_site(hook)
        register(wrapper, state, hook)

    ddp.__init__, ddp.register_comm_hook = constructing, registering
    ddp._check_default_group = lambda wrapper: groups.is_the_sites(wrapper.process_group) or check(wrapper)
    ddp.__setstate__ = groups.within_the_site(ddp.__setstate__)


def _patch_sync_batch_norm(groups: Groups) -> None:
    """Between sites, each layer would take two trips through the coordinator at every batch."""
    forward = nn.SyncBatchNorm.forward

    @functools.wraps(forward)
    def forwarding(layer: nn.SyncBatchNorm, input: torch.Tensor) -> torch.Tensor:
        given = layer.process_group
        if not groups.spans_the_world(given):
            return forward(layer, input)
        layer.process_group = groups.site
        try:
            return forward(layer, input)
        finally:
            layer.process_group = given

    nn.SyncBatchNorm.forward = forwarding if groups.site.size() > 1 else _BatchNorm.forward  # type: ignore[method-assign, assignment]


def _patch_join(groups: Groups) -> None:
    def entering(join: Any) -> None:
        if join._enable and (groups.site.size() > 1 or join._throw_on_early_termination):
            raise Refusal(
                "Under mpifgm launch, DDP's join() needs sites of one rank, and cannot throw_on_early_termination. "
                "Leave out --nproc-per-node, or give every rank as many batches."
            )

    _call_first(Join, "__enter__", entering)


def _patch_training(models: Models) -> None:
    optimizer: Any = Optimizer
    hooked = optimizer.profile_hook_step  # Every optimiser's class has its step wrapped by this.
    optimizer.profile_hook_step = staticmethod(lambda step: _within(models.step, hooked(step)))
    _call_first(Optimizer, "_patch_step_function", models.made)
    autograd: Any = torch.autograd
    autograd.backward = _within(lambda tensors=None, *_, **__: models.backward(tensors), autograd.backward)
    autograd.grad = _within(lambda *_, **__: models.gradients(), autograd.grad)
    _call_first(torch.amp.GradScaler, "scale", lambda scaler, outputs: models.scaled(outputs))


def _patch_reading(models: Models) -> None:
    def reading(call: str, module: nn.Module, *arguments: Any, **named: Any) -> None:
        if call != "train" or not (arguments[0] if arguments else named.get("mode", True)):
            models.read(call, module)

    for call in ("train", "state_dict", "load_state_dict", "__reduce_ex__", "_apply"):
        _call_first(nn.Module, call, functools.partial(reading, call))
    _call_first(torch.jit._recursive, "create_script_module", lambda *_, **__: models.before_scripting())
    torch.save = _within(lambda *_, **__: models.saving(), torch.save)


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
        if not torch.compiler.is_compiling():
            first(*arguments, **named)
        return original(*arguments, **named)

    setattr(owner, name, both)


def _within(block: Callable[..., AbstractContextManager[None]], function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` leaves the block alone, and still compiles the function."""

    @torch.compiler.disable
    def enter(exits: ExitStack, *arguments: Any, **named: Any) -> None:
        exits.enter_context(block(*arguments, **named))

    leave = torch.compiler.disable(lambda exits, *error: exits.__exit__(*error))

    def inside(*arguments: Any, **named: Any) -> Any:
        enter(exits := ExitStack(), *arguments, **named)
        try:
            result = function(*arguments, **named)
        except BaseException:
            leave(exits, *sys.exc_info())
            raise
        leave(exits, None, None, None)
        return result

    return functools.wraps(function)(torch.compiler.disable(inside, recursive=False))


def _refuse_a_mesh(*arguments: Any, **named: Any) -> None:
    raise _sharding_refusal("FSDP or another DeviceMesh")
