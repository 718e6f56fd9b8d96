"""One rank of a launched script, from before its first line until after its last."""

import gc
import os
import runpy
import socket
import sys
import traceback
import weakref
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mpifgm import config as configs
from mpifgm import serial
from mpifgm.api import process
from mpifgm.api.optimizers import stepping
from mpifgm.api.site import Script
from mpifgm.api.watch import spread
from mpifgm.errors import FINISHED, REFUSED, Refusal, RunError
from mpifgm.launch import callers, patches
from mpifgm.launch.first_weights import start_alike
from mpifgm.launch.group import WorldGroup
from mpifgm.launch.options import Program, check_config
from mpifgm.launch.training import Training
from mpifgm.launch.world import World
from mpifgm.runtime import messages as m
from mpifgm.runtime.drivers.launch import Launcher
from mpifgm.runtime.node import Ended
from mpifgm.runtime.site.dialling import consent
from mpifgm.tensors.rules import Rules

_SAMPLE = 64


class LaunchedRank(patches.Listener):
    def __init__(self, program: Program, out: Path, launcher: Launcher | None) -> None:
        self._program, self._out = program, out.resolve()
        device = configs.for_a_script(program.table()).device
        self._me, self._link, site_group = process.for_a_job(device, program.ranks_per_site, launcher)
        self._world, self._costs = World(self._link, site_group), callers.Costs()
        self._wrappers: list[weakref.ref[DistributedDataParallel]] = []
        self._training: Training | None = None
        self._untrained: list[torch.Tensor] | None = None
        self._tells = isinstance(self._link, process.Connection) and self._link.node.tells_the_user

    def run(self) -> int:
        try:
            self._set_up()
            run_the_script(self._program)
            self._finish()
        except BaseException as error:
            self._fail(error)
        return FINISHED

    def _set_up(self) -> None:
        served, table = process.served_config(), self._program.table()
        check_config(config := configs.for_a_script(consent.for_a_script(served, table) if served else table))
        self._rules = Rules(*config.rules)
        me, is_invited = self._me, served is not None
        own = me.index, "" if is_invited else socket.gethostname()
        places = [serial.loads(bytearray(part)) for part in self._world.gather(m.START, bytes(serial.dumps(own)))]
        sites = {index: [rank for rank, place in enumerate(places) if place[0] == index] for index, _ in places}
        rank = sites[me.index][me.rank]
        nodes = [site if is_invited else host for site, host in places]
        set_variables(rank, nodes)
        world = WorldGroup(rank, len(places), self._gather)
        self._groups = patches.Groups(world, list(sites.values()), self._world.gather_within)
        patches.install(self._groups, self)
        register_optimizer_step_pre_hook(self._before_any_step)

    def _finish(self) -> None:
        sys.stdout.flush()
        self._warn_of_costs(is_over=True)
        has_read = any(self._world.gather(m.END, b"1" if self._training and self._training.is_showing else b""))
        if self._training:
            if has_read:  # What a rank has saved is then the run's final model too.
                self._training.read_now()
            self._training.close(None)

    def _fail(self, error: BaseException) -> NoReturn:
        link = self._link
        if isinstance(error, SystemExit):
            if isinstance(link, process.Connection) and link.rank.exit_status is not None:
                raise error
            error = self._as_a_fault(error)
        elif not isinstance(error, Ended | Refusal | RunError):
            _print_as_python_would(error)
            error = RunError(f"{type(error).__name__}: {error}")
        if isinstance(link, process.FollowerLink):
            link.exit.fail(error)
        if self._training:
            self._training.close(error)
        process.end(link.rank, error)

    def _as_a_fault(self, exit: SystemExit) -> Exception:
        if exit.code == REFUSED and not self._training:
            return Refusal("The script has ended with status 2 before training. Its own message says why.")
        return RunError(f"the script has ended with {'status ' * isinstance(exit.code, int)}{exit.code}")

    def _gather(self, operation: str, part: bytes) -> list[bytes]:
        callers.refuse_sharding()
        parts = self._world.gather(operation, part)
        if self._tells:
            self._costs.add(list(map(len, parts)))
            self._warn_of_costs()
        return parts

    def _warn_of_costs(self, is_over: bool = False) -> None:
        if isinstance(self._link, process.Connection):
            self._costs.warn(max(0, self._link.node.wire.totals.total() - self._costs.total), is_over)

    # What the patches tell.

    def takes(self, module: nn.Module) -> bool:
        if not self._training:
            return True
        return set(map(id, module.parameters())) <= set(map(id, self._training.model.parameters()))

    def wrapped(self, wrapper: DistributedDataParallel) -> None:
        self._wrappers.append(weakref.ref(wrapper))
        if self._training:  # Then only what the script has set itself can differ.
            self._training.read_now()
        start_alike(wrapper, self._world.gather, self._rules, is_first=not self._groups.world.rank())

    def before_forward(self, wrapper: DistributedDataParallel) -> None:
        if wrapper.process_group is not self._groups.site:
            return
        if not torch.is_grad_enabled():
            self.before_scoring(wrapper.module)
            return
        if not self._training:
            self._join_if_it_trains()
        if self._training:
            self._training.before_training(wrapper.module.training)

    def before_scoring(self, module: nn.Module) -> None:
        if self._training and self._training.is_of(module):
            self._training.read()

    def before_copying(self, module: nn.Module) -> None:
        if self._training and self._training.is_of(module, or_a_part=True):
            self._training.read()

    def before_saving(self) -> None:
        if self._training:
            self._training.before_saving()

    def _before_any_step(self, optimizer: Optimizer, *arguments: Any) -> None:
        if not self._groups.has_begun:
            raise Refusal(
                "The script trains without init_process_group, so each site would train alone. Give it the options "
                "that it needs under torchrun, or call mpifgm.join in it and start it with mpirun."
            )

    # Joining.

    def _models(self) -> list[nn.Module]:
        wrappers = [wrapper for reference in self._wrappers if (wrapper := reference()) is not None]
        return list({id(wrapper.module): wrapper.module for wrapper in wrappers}.values())

    def _join_if_it_trains(self) -> None:
        models = self._models()
        model = models[0] if len(models) == 1 else nn.ModuleList(models)
        if optimizers := _optimizers_of(model):
            self._world.hand_over()
            script = Script(model, optimizers, self._out, None, self._program.table(), m.Restoring.SCRIPT)
            self._training = self._world.training = Training(script, self._world)
            return
        sample = [spread(parameter.detach(), _SAMPLE).clone() for parameter in model.parameters()]
        if self._untrained and not all(map(torch.equal, sample, self._untrained)):
            raise Refusal(
                "The script changes its weights with no torch.optim.Optimizer, so its batches cannot be counted. Use "
                "one, or call mpifgm.join with site.step()."
            )
        self._untrained = sample


def run_the_script(program: Program) -> None:
    name, is_module = program.words[0], program.is_module
    sys.argv = list(program.words)
    sys.path[0] = str(Path.cwd() if is_module else Path(name).resolve().parent)
    for stream in (sys.stdout, sys.stderr):  # torchrun starts its ranks with python -u.
        stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        if is_module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(str(Path(name).absolute()), run_name="__main__")
    except SystemExit as exit:
        if exit.code:
            raise


def _optimizers_of(model: nn.Module) -> list[Optimizer]:
    """No call tells which there are, until each has stepped. They are in the order of the model's parameters."""
    gc.collect()
    places = {id(parameter): number for number, parameter in enumerate(model.parameters())}
    found = {}
    for optimizer in stepping([each for each in gc.get_objects() if issubclass(type(each), Optimizer)]):
        groups = vars(optimizer).get("param_groups", ())
        if own := [places[id(p)] for group in groups for p in group["params"] if id(p) in places]:
            found[optimizer] = min(own)
    return sorted(found, key=found.__getitem__)


def set_variables(rank: int, nodes: list[object]) -> None:
    """`nodes` tells, for each rank, which ranks share a host."""
    neighbours, distinct = [other for other, node in enumerate(nodes) if node == nodes[rank]], [*dict.fromkeys(nodes)]
    variables = {"RANK": rank, "ROLE_RANK": rank, "WORLD_SIZE": len(nodes), "ROLE_WORLD_SIZE": len(nodes)}
    variables |= {"LOCAL_RANK": neighbours.index(rank), "LOCAL_WORLD_SIZE": len(neighbours)}
    variables |= {"GROUP_RANK": distinct.index(nodes[rank]), "GROUP_WORLD_SIZE": len(distinct)}
    os.environ.update({name: str(value) for name, value in variables.items()}, TORCHELASTIC_RUN_ID="mpifgm")


def _print_as_python_would(error: BaseException) -> None:
    """Without the frames by which the script was started."""
    trace = error.__traceback__
    while trace and trace.tb_next and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    traceback.print_exception(type(error), error, trace)
