"""Finding what a launched script trains, telling `LaunchedLoop` of its calls, and refusing what cannot work."""

import contextlib
import gc
import itertools
import signal
import sys
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mpifgm.api.boundary import Leading
from mpifgm.api.hooks import stepping
from mpifgm.api.site import Script
from mpifgm.compression.segments import Rules, checksum, digest
from mpifgm.config import RunConfig, Table
from mpifgm.errors import Refusal
from mpifgm.launch.groups import Groups, packed, unpacked, write
from mpifgm.launch.training import LaunchedLoop
from mpifgm.launch.world import World
from mpifgm.records.live import say
from mpifgm.runtime import messages as m
from mpifgm.runtime import placement, signals
from mpifgm.tensors.devices import spread
from mpifgm.tensors.module import optimised_by, plain_name

_SAMPLE = 64
_MOST_IN_A_STEP = 4096  # An optimiser's collective of more bytes than this carries weights or gradients.
_DEALT_OUT = (
    "The script's optimiser deals the layers out to the ranks, so each layer would learn from one site's data alone. "
    "Use an optimiser that steps every parameter on every rank, such as torch.optim.Muon or AdamW."
)
_OPERATION = "DistributedDataParallel"
_PART_BYTES = 32 << 20
_UNTIL_IT_TRAINS = 0  # Among the threads that save, this stands for a script that has taken a `state_dict`.


class Models:
    """`patches.py` tells it of the script's calls. A method that gives a block surrounds the call."""

    def __init__(self, world: World, groups: Groups, config: RunConfig, table: Table, out: Path) -> None:
        self._world, self._groups, self._config, self._table, self._out = world, groups, config, table, out
        self.training: LaunchedLoop | None = None
        self._numbers = itertools.count()
        self._wrappers = weakref.WeakKeyDictionary[DistributedDataParallel, int]()
        self._covered, self._optimizers = weakref.WeakSet[DistributedDataParallel](), weakref.WeakSet[Optimizer]()
        self._untrained = weakref.WeakKeyDictionary[DistributedDataParallel, list[torch.Tensor]]()
        self._unscaled: Any = None
        self._is_in_a_step = self._has_wrapped = False
        self._reduced = 0  # The script has summed this many bytes over the ranks since its last step.

    def note_collective(self, operation: str, size: int) -> None:
        if self._is_in_a_step and size > _MOST_IN_A_STEP and threading.current_thread() is self._world.thread:
            raise Refusal(_DEALT_OUT)
        self._reduced += size * ("reduce" in operation)

    def wrapped(self, wrapper: DistributedDataParallel) -> None:
        self._wrappers[wrapper], self._has_wrapped = next(self._numbers), True
        self.read("DistributedDataParallel", wrapper.module)
        start_alike(wrapper, self._world, self._config.rules, is_first=not self._groups.world.rank())

    def made(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)

    def read(self, call: str, module: nn.Module) -> None:
        if self.training:
            self.training.read(call, module)
            if call == "state_dict":  # A save of several files may follow, until the next forward pass.
                self._world.saves.add(_UNTIL_IT_TRAINS)

    def scaled(self, loss: Any) -> None:
        self._unscaled = loss

    def before_scripting(self) -> None:
        if self.training:
            self.training.before_scripting()

    def after_uneven_inputs(self) -> None:
        passes = self._world.gather_values(m.UNEVEN_END, self.training.passes if self.training else 0)
        if self.training:
            self.training.passes = max(passes)

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        with signals.held_back():
            if self.training:
                self.training.before_saving()
            self._world.saves.add(thread := threading.get_ident())
            try:
                yield
            finally:
                self._world.saves.discard(thread)

    @contextlib.contextmanager
    def forward(self, wrapper: DistributedDataParallel) -> Iterator[None]:
        self._world.saves.discard(_UNTIL_IT_TRAINS)
        if signals.received and signal.getsignal(signal.SIGTERM) is signals.note:
            self._world.is_stopping = True
            sys.exit()  # The script has no handler of its own, and is not in the midst of a save.
        sends_buffers = wrapper.will_sync_module_buffers()
        if not torch.is_grad_enabled():
            self.read("forward", wrapper.module)
            if sends_buffers and self._groups.site.size() > 1:  # DDP would wait for a rank that waits for this one.
                self._world.gather_within("a broadcast of buffers", b"")
        elif self._groups.is_the_sites(wrapper.process_group) and wrapper not in self._covered:
            self._cover(wrapper)
        training = self.training if torch.is_grad_enabled() and wrapper in self._covered else None
        if training:
            self._world.thread = threading.current_thread()
            training.before_forward(wrapper.module.training, wrapper.require_backward_grad_sync, sends_buffers)
        with self._at_work(training):
            yield

    @contextlib.contextmanager
    def backward(self, tensors: Any) -> Iterator[None]:
        loss, self._unscaled = tensors if self._unscaled is None else self._unscaled, None
        if training := self._if_called_by_the_script():
            training.before_backward(loss.reshape(()) if isinstance(loss, torch.Tensor) and loss.numel() == 1 else None)
        with self._at_work(training):
            yield

    @contextlib.contextmanager
    def gradients(self) -> Iterator[None]:
        if training := self._if_called_by_the_script():
            training.before_gradients()
        with self._at_work(training):
            yield

    @contextlib.contextmanager
    def step(self, optimizer: Optimizer, /, *_: Any, **__: Any) -> Iterator[None]:
        self._check_the_step(optimizer)
        training = self.training if self.training and self.training.is_trained_by(optimizer) else None
        if training:
            training.before_step()
        with self._at_work(training, is_a_step=True):
            yield

    def _if_called_by_the_script(self) -> LaunchedLoop | None:
        return self.training if self.training and self.training.is_called_by_the_script() else None

    @contextlib.contextmanager
    def _at_work(self, training: LaunchedLoop | None, is_a_step: bool = False) -> Iterator[None]:
        if not training:
            yield
            return
        before, self._is_in_a_step = self._is_in_a_step, is_a_step
        training.enter()
        try:
            yield
        finally:
            self._is_in_a_step = before
            training.leave()

    def _check_the_step(self, optimizer: Optimizer) -> None:
        if not self._groups.has_begun:
            raise Refusal(
                "The script trains without init_process_group, so each site would train alone. Give it the options "
                "that it needs under torchrun, or call mpifgm.join in it and start it with mpirun."
            )
        reduced, self._reduced = self._reduced, 0
        if not self._has_wrapped and 0 < sum(map(torch.numel, optimised_by(optimizer).values())) <= reduced:
            raise Refusal(
                "The script averages its gradients itself, which sends as much as DDP does. Wrap the model in "
                "DistributedDataParallel instead, and mpifgm's rounds take the place of that."
            )

    # Joining.

    def _cover(self, wrapper: DistributedDataParallel) -> None:
        """The wrapper's model takes part in the rounds from its first forward pass that an optimiser could follow."""
        if wrapper not in self._wrappers:  # It is a copy.
            self._wrappers[wrapper] = next(self._numbers)
        if self.training and self.training.covers(wrapper.module):
            self._covered.add(wrapper)
        elif self._optimizers_of(wrapper.module):
            self._join()
        else:
            self._check_untrained(wrapper)

    def _join(self) -> None:
        gc.collect()
        own = {number: self._optimised_in(wrapper.module) for wrapper, number in self._wrappers.items()}
        is_on_a_gpu = any(p.device.type != "cpu" for wrapper in self._wrappers for p in wrapper.parameters())
        told = self._world.gather_values("the first batch of a model", (own, is_on_a_gpu))
        by_rank, on_gpus = zip(*told, strict=True)
        # Some ranks may keep an earlier model that the others have let go.
        wrappers = [w for w, number in self._wrappers.items() if all(number in each for each in by_rank)]
        if any(len({each[self._wrappers[w]] for each in by_rank}) > 1 for w in wrappers if w not in self._covered):
            raise Refusal(_DEALT_OUT)
        is_first = not self._groups.world.rank()
        if not is_on_a_gpu and (warning := placement.doubt_of_the_driver()):
            say(warning)
        elif is_first and len(set(on_gpus)) > 1:
            say(f"warning: rank {on_gpus.index(False)} trains on a CPU, and the GPUs will wait. Run nvidia-smi there")
        models = list({id(wrapper.module): wrapper.module for wrapper in wrappers}.values())
        model = models[0] if len(models) == 1 else nn.ModuleList(models)
        optimizers, self._world.site_group.fast = self._optimizers_of(model), self._groups.site
        with self._world.at_work():
            if self.training:
                self.training.start_over(model, optimizers, is_first)
            else:
                script = Script(model, optimizers, self._out, None, self._table, m.Restoring.SCRIPT, lead=Leading)
                self.training = self._world.training = LaunchedLoop(script, self._world, self._config)
        self._covered = weakref.WeakSet(wrappers)

    def _optimizers_of(self, model: nn.Module) -> list[Optimizer]:
        """They are in the order of the model's parameters."""
        places = {id(parameter): number for number, parameter in enumerate(model.parameters())}
        found = {}
        for optimizer in stepping(list(self._optimizers)):
            if own := [places[key] for key in optimised_by(optimizer) if key in places]:
                found[optimizer] = min(own)
        return sorted(found, key=found.__getitem__)

    def _optimised_in(self, model: nn.Module) -> bytes:
        optimised = optimised_by(*self._optimizers)
        return digest([torch.tensor([id(p) in optimised for p in model.parameters()], device="cpu").numpy()])

    def _check_untrained(self, wrapper: DistributedDataParallel) -> None:
        """Beside a model that is trained, one that changes with no optimiser may be its moving average."""
        if self.training:
            return
        sample = [spread(parameter.detach(), _SAMPLE).clone() for parameter in wrapper.parameters()]
        if not all(map(torch.equal, sample, self._untrained.setdefault(wrapper, sample))):
            raise Refusal(
                "The script's optimiser trains a copy of the weights, which would pull each site back from the shared "
                "model. Give it the model's own parameters, and use autocast for mixed precision."
                if self._optimizers
                else "The script changes its weights with no torch.optim.Optimizer, so its batches cannot be counted. "
                "Use one, or call mpifgm.join with site.step()."
            )


def start_alike(wrapper: DistributedDataParallel, world: World, rules: Rules, is_first: bool) -> None:
    """DDP gives every rank the weights of rank 0. Between sites, only those that differ are sent."""
    named = (*wrapper.module.named_parameters(), *wrapper.module.named_buffers())
    common = ((name, tensor) for name, tensor in named if not rules.is_local(plain_name(name)))
    tensors = [t for name, t in common if name not in wrapper.parameters_to_ignore and t.layout == torch.strided]
    own = tuple((tensor.nbytes, checksum(np.frombuffer(packed([tensor]), np.uint8))) for tensor in tensors)
    first = world.gather_values(_OPERATION, own if is_first else ())[0]
    if [size for size, _ in first] != [size for size, _ in own]:
        raise Refusal("The ranks give DistributedDataParallel different models. Build the same model on every rank.")
    lacking = world.gather_values(_OPERATION, [number for number, pair in enumerate(own) if pair != first[number]])
    for part in _in_parts([tensors[number] for number in sorted(set().union(*lacking))]):
        write(part, unpacked(world.gather(_OPERATION, packed(part) if is_first else b"")[0], part))


def _in_parts(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    part: list[torch.Tensor] = []
    for tensor in tensors:
        part.append(tensor)
        if tensor is tensors[-1] or sum(each.nbytes for each in part) > _PART_BYTES:
            yield part
            part = []
