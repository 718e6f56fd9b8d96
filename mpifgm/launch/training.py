"""A launched script's model as a site. It joins at its first batch, and stays until the script ends.

The model shows the shared weights except while it trains, as `weights.py` explains. A batch is counted as soon as the
optimiser has stepped, and a round's step takes effect after the same batch at every site. So all ranks see one model.

That model lacks what the sites have yet to send. A call that is known to *read* it, such as `eval()` or `state_dict()`,
therefore asks for a flush first. A call that is made at every batch is part of the training, and asks for none.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import nn
from torch._guards import detect_fake_mode
from torch.optim import Optimizer

from mpifgm import serial
from mpifgm.api.boundary import Leading
from mpifgm.api.hooks import Hooks, Succession, entries, refuse_second_copies
from mpifgm.api.loop import Batches, Following
from mpifgm.api.site import Script
from mpifgm.config import RunConfig
from mpifgm.errors import Refusal
from mpifgm.launch import world as worlds
from mpifgm.launch.weights import Weights
from mpifgm.records.files import TRAINING_LOSS
from mpifgm.runtime import messages as m
from mpifgm.sync.replica import TensorReplica
from mpifgm.tensors.module import Tensors, optimised_by

_REPEATS = 4  # A call that was made at this many batches in a row is part of the training.
_FIRST_CHECK, _CHECKS_GROW = 4, 2  # The sites compare their shared models after these batches.
_ROUNDING = 1e-4  # Devices of different kinds may round an edit differently, by less than this.


class LaunchedLoop(Batches):
    def __init__(self, script: Script, world: worlds.World, config: RunConfig) -> None:
        self._world, self._config, self._exits = world, config, contextlib.ExitStack()
        self._loop = cast(Leading | Following, script.open(self._exits, takes_signals=False))
        self._replica = cast(TensorReplica, self._loop.replica)
        self.batches = self.passes = self._counted = self._round = self._depth = self._asked_at = 0
        self._in_a_batch = self._has_stepped = self._owes_a_pass = self._syncs = False
        self._steps = self._scored_at = 0  # Several optimisers' steps may be one step here, and several batches.
        self._owes_a_stop = False
        self._loss: torch.Tensor | None = None
        self._watch(script.succession)
        self._loop.begin_batch()

    @property
    def place(self) -> int:
        return 2 * self.batches + self._in_a_batch

    @property
    def is_at_work(self) -> bool:
        return self._depth > 0

    def covers(self, module: nn.Module) -> bool:
        return all(self._kinds.get(id(p)) == (p.device, p.dtype) for p in module.parameters())

    def is_trained_by(self, optimizer: Optimizer) -> bool:
        return not self._kinds.keys().isdisjoint(optimised_by(optimizer))

    def start_over(self, model: nn.Module, optimizers: Sequence[Optimizer], is_first: bool) -> None:
        """The script trains another model from here on."""
        self._weights.show()
        succession = Succession(optimizers)
        tensors = Tensors(model, self._config.rules, succession.current)
        self._world.gather(m.NEW_MODEL, bytes(serial.dumps(tensors.layout)) if is_first else b"")
        self._hooks.close()
        self._replica.start_over(tensors)
        if isinstance(self._loop, Leading) and self._config.save == "trained":
            self._loop.workload.frozen = tensors.frozen_digests()
        self._watch(succession)

    def close(self) -> None:
        """The model is left with the run's final weights."""
        self._hooks.close()
        self._depth += 1
        workload, kept, edited = self._loop.workload, self._weights.kept_by_the_script(), self._weights.ever_edited()
        workload.final_values = lambda: dict(zip(edited, self._replica.anchor_arrays(edited), strict=True)) | kept
        with self._exits:
            self._loop.close(None)
        self._weights.follow_the_anchor()

    def _watch(self, succession: Succession) -> None:
        tensors = self._replica.tensors
        self.model, self._optimizers = tensors.module, succession.current
        self._weights = Weights(self._replica.copies)
        held = map(tensors.held, range(len(tensors.layout)))
        self._kinds = {id(tensor): (tensor.device, tensor.dtype) for tensor in held}
        self._modules = set(map(id, self.model.modules()))
        self._reads: dict[tuple[str, int], tuple[int, int]] = {}  # Each call has its last batch, and its repeats.
        self._state_taken_at, self._began_at, self._next_check = 0, self.batches, _FIRST_CHECK
        self._hooks = Hooks(self, self.model, succession, watches_forward=False)
        for module in entries(self.model):  # Unlike a hook, this is left out of copies, pickles and TorchScript.
            self._hooks.callback(setattr, module, "_compiled_call_impl", module._compiled_call_impl)
            module._compiled_call_impl = self._reading(module, module._compiled_call_impl or module._call_impl)

    # Reading.

    def read(self, call: str, module: nn.Module) -> None:
        if id(module) not in self._modules or self._depth or not self.is_called_by_the_script():
            return
        # In the midst of a batch, a script may write into the site's own weights, and it must then read what it wrote.
        if self._in_a_batch and (call == "train" or self._weights.own_are_replaced()):
            return
        self._weights.show()
        last, repeats = self._reads.get((call, id(module)), (-1, 0))
        repeats = repeats if last == self._steps else repeats + 1 if last == self._steps - 1 else 0
        self._reads[call, id(module)] = self._steps, repeats
        if call == "state_dict":
            self._state_taken_at = self.place
        if repeats < _REPEATS:
            self._ask_for_a_flush()
        elif call == "forward" and not module.training:  # What it saves here must be what it has scored.
            self._scored_at = self.place
        if call == "load_state_dict":
            self._weights.before_loading()

    def before_saving(self) -> None:
        """A `state_dict` shares the model's memory, so one that was taken at every batch can still be flushed."""
        if self._state_taken_at == self.place and not self._depth and self.is_called_by_the_script():
            self._ask_for_a_flush()

    def before_scripting(self) -> None:
        """TorchScript could not compile a BatchNorm that sees all the sites. The next step makes it one again."""
        self._replica.batch_norm.follow(0, ())

    def is_called_by_the_script(self) -> bool:
        """On its training thread, and not by a compiler that traces it."""
        is_traced = torch.compiler.is_compiling() or detect_fake_mode() or torch.jit.is_tracing()
        is_transformed = torch._C._are_functorch_transforms_active()
        return not (is_traced or is_transformed) and threading.current_thread() is self._world.thread

    def _ask_for_a_flush(self) -> None:
        # The site's other ranks may be waiting for this one in a backward pass.
        may_ask = not (self._owes_a_pass and self._world.site_group.size > 1)
        is_new = self.batches and self.place not in (self._asked_at, self._scored_at)
        if may_ask and is_new and not self._weights.are_replaced():
            self._asked_at = self.place
            self._world.stop_at(m.READ)

    def _reading(self, module: nn.Module, call: Callable[..., Any]) -> Callable[..., Any]:
        read = torch.compiler.disable(self.read)

        def reading(*arguments: Any, **named: Any) -> Any:
            if not (torch.compiler.is_compiling() or torch.is_grad_enabled()):
                read("forward", module)
            return call(*arguments, **named)

        return reading

    # Training. The script's forward pass, backward pass and step each lie between `enter` and `leave`.

    def before_forward(self, is_in_training_mode: bool, syncs: bool, sends_buffers: bool) -> None:
        """For a forward pass with gradients through DDP. A rank stops before DDP could wait for one that is reading."""
        self._owes_a_pass, self._syncs = True, syncs
        is_validating = not is_in_training_mode and self._asked_at == self.place > 0
        if not is_validating:
            self.begin_batch()
        self._owes_a_stop = is_validating and not sends_buffers
        if not self._owes_a_stop:
            self._world.stop_at(worlds.FORWARD)

    def before_backward(self, loss: torch.Tensor | None) -> None:
        if self._owes_a_stop:
            self._owes_a_stop = False
            self._world.stop_at(worlds.FORWARD)
        self.before_gradients()
        if self._owes_a_pass and loss is not None:
            self._loss = loss.detach() + (0 if self._loss is None else self._loss.to(loss.device))
        self.passes += self._syncs
        self._owes_a_pass = self._syncs = False

    def before_gradients(self) -> None:
        if self._in_a_batch:
            self._weights.take_own()

    def before_step(self) -> None:
        self._weights.take_own()
        self._has_stepped = True

    def enter(self) -> None:
        self._depth += 1

    def leave(self) -> None:
        self._depth -= 1
        if not self._depth and self._has_stepped:
            self._after_steps()

    def begin_batch(self) -> bool:
        self._weights.take_own()
        self._in_a_batch = True
        return True

    def end_batch(self, steps: int = 1) -> None:
        self.batches, self._in_a_batch, self._has_stepped = self.batches + steps, False, True
        if not self._depth:  # A GradScaler has left the step out.
            self._after_steps()

    def _after_steps(self) -> None:
        self._has_stepped = self._owes_a_pass = False
        self._weights.show()
        if self.batches == self._counted:
            return
        with self._world.at_work():
            self._world.stop_at(worlds.STEP)
            # Under Opacus, nothing but the noisy gradients may depend on the data.
            if self._loss is not None and not any(hasattr(each, "noise_multiplier") for each in self._optimizers):
                self._loop.log({TRAINING_LOSS: self._loss})
            self._loss = None
            self._count(has_trained=True)
            if self._round != self._loop.round:
                self._round = self._loop.round
                self._weights.follow_the_anchor()

    def _count(self, has_trained: bool) -> None:
        self._loop.end_batch(self.batches - self._counted)
        self._counted, self._steps = self.batches, self._steps + 1
        if not self._config.may_go_by_length:
            self._world.tell_the_place()
        self._loop.begin_batch()
        if not self._config.may_go_by_length:  # Any batch may end a round, so no site can go on until that is known.
            self._world.stop_at(m.MEET)
        if self.batches - self._began_at >= self._next_check:
            self._next_check *= _CHECKS_GROW
            self._compare(self._weights.lengths() if has_trained else {})

    def _compare(self, own: dict[int, float]) -> None:
        """An edit that differs between the sites would have each train those tensors alone."""
        refuse_second_copies(self._optimizers)
        edited = self._weights.ever_edited()
        told = {index: length for index, length in own.items() if index in edited}
        for theirs in self._world.gather_values(m.COMPARISON, told):
            for index, length in theirs.items():
                if not math.isclose(length, own.get(index, length), rel_tol=_ROUNDING):
                    raise Refusal(
                        f"The script sets {self._replica.layout[index].name} outside its optimiser's step, and "
                        "not alike on all ranks, as from its own gradients or from a copy that the optimiser trains. "
                        "Give the parameter itself to a torch optimiser, and use autocast for mixed precision."
                    )

    # What the world asks.

    def settle(self, is_for_a_reader: bool) -> None:
        with self._weights.flushing() if is_for_a_reader else contextlib.nullcontext():
            self._loop.settle()
        self._round = self._loop.round if is_for_a_reader else self._round

    def catch_up(self, batches: int) -> None:
        with self._weights.flushing():
            while self.batches < batches:
                self.batches += 1
                self._count(has_trained=False)
        self._round = self._loop.round
