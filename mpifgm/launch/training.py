"""A launched script's model as a site. It joins at its first batch, and stays until the script ends.

Nothing tells when the script wants the shared model, so *reading* is the sign: `eval()`, a forward pass without
gradients, `state_dict()`, `load_state_dict()`, or a copy. The rounds are then settled, and the model shows the shared
weights until its next batch. A line that reads at every batch is part of the training, such as a teacher's forward pass
or a moving average, and it gets the site's own weights.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import nn

from mpifgm.api.boundary import Boundary
from mpifgm.api.following import Following
from mpifgm.api.hooks import Hooks, entries
from mpifgm.api.site import Script
from mpifgm.launch import callers
from mpifgm.launch.world import World
from mpifgm.tensors.hooks import Uncopied

_HABIT = 2  # A line reads by habit once it has done so at this many batches in a row.


class Training:
    def __init__(self, script: Script, world: World) -> None:
        self.model, self._world, self._exits = script.model, world, contextlib.ExitStack()
        self._loop = cast(Boundary | Following, script.open(self._exits, takes_signals=False))
        self._shown: contextlib.ExitStack | None = None
        self._readers: dict[int, tuple[int, int]] = {}  # For each line, these are its last batch and its streak.
        self._in_a_batch = self._is_busy = False
        self._taken_at = 0
        self._batches, self._roots = 0, [self.model, *(self.model if isinstance(self.model, nn.ModuleList) else ())]
        self._hooks = Hooks(self, self.model, script.succession, watches_forward=False)
        for module in self.model.modules():
            self._hooks.enter_context(module.register_state_dict_pre_hook(Uncopied(self._before_state_dict)))
            self._hooks.callback(module._load_state_dict_pre_hooks.pop, id(self), None)
            module._load_state_dict_pre_hooks[id(self)] = Uncopied(self.read)
        for module in entries(self.model):
            self._hooks.enter_context(module.register_forward_pre_hook(Uncopied(self._before_forward), prepend=True))

    @property
    def is_showing(self) -> bool:
        return self._shown is not None

    def is_of(self, module: nn.Module, or_a_part: bool = False) -> bool:
        return any(module is each for each in (self.model.modules() if or_a_part else self._roots))

    # What the script's own calls lead to.

    def read(self, *arguments: Any) -> None:
        if torch.compiler.is_compiling() or self._is_busy or self.is_showing or not self._batches:
            return
        last, streak = self._readers.get(line := callers.path_here(), (-1, 0))
        streak = streak if last == self._batches else streak + 1 if last == self._batches - 1 else 0
        self._readers[line] = self._batches, streak
        if streak < _HABIT:
            self._world.before_reading()

    def read_now(self) -> None:
        """Whatever the script's habits are."""
        if self._batches and not (self._is_busy or self.is_showing):
            self._world.before_reading()

    def before_saving(self) -> None:
        """A `state_dict` shares the model's memory, so one that was taken by habit can still be given shared values."""
        if self._taken_at == self._batches:
            self.read_now()

    def _before_state_dict(self, *arguments: Any) -> None:
        self._taken_at = self._batches
        self.read()

    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        if not (torch.compiler.is_compiling() or torch.is_grad_enabled()):
            self.busy_elsewhere()
            self.read()

    def before_training(self, is_in_training_mode: bool) -> None:
        """Every rank comes here, for a forward pass with gradients through DistributedDataParallel."""
        if is_in_training_mode or not self.is_showing:
            self._take_turn()

    def begin_batch(self) -> bool:
        """An optimiser is about to step."""
        if self.is_showing or not self._in_a_batch:
            self._take_turn()
        else:
            self._loop.begin_batch()
        return True

    def _take_turn(self) -> None:
        self._world.before_batch()
        with self._at_work():
            if self._shown:
                self._shown.close()
                self._shown = None
            self._loop.begin_batch()
        self._in_a_batch = True

    def end_batch(self, steps: int = 1) -> None:
        self._batches, self._in_a_batch = self._batches + 1, False
        self._loop.end_batch(steps)

    def part_of_a_batch(self) -> None:
        self._loop.part_of_a_batch()

    def busy_elsewhere(self) -> None:
        self._loop.busy_elsewhere()

    def close(self, error: BaseException | None) -> None:
        """The weights that are being shown stay, as the script may have saved them as its final model."""
        self._hooks.close()
        self._is_busy = True
        with self._exits:
            self._loop.close(error)

    # What the world asks.

    def batches(self) -> int:
        return self._loop.steps

    def meet(self, edited: list[int]) -> None:
        with self._at_work(), self._keeping(edited):
            cast(Following, self._loop).meet()

    def wait(self, has_come: Callable[[], object]) -> None:
        with self._at_work():
            cast(Boundary, self._loop).wait(has_come, self._meeting)

    def settle(self) -> list[int] | None:
        """None if the script has put a model of its own there, such as a moving average, which it means to read."""
        boundary = cast(Boundary, self._loop)
        if (edited := boundary.edited()) is not None:
            with self._at_work():
                boundary.settle(edited, self._meeting)
        return edited

    def show(self, edited: list[int]) -> None:
        with self._at_work(), self._keeping(edited):
            self._shown = contextlib.ExitStack()
            self._shown.enter_context(self._loop.shared(keep_edits=True))

    def _meeting(self, edited: list[int]) -> contextlib.AbstractContextManager[None]:
        self._world.call_the_other_ranks(edited)
        return self._keeping(edited)

    @contextlib.contextmanager
    def _keeping(self, edited: list[int]) -> Iterator[None]:
        kept = {index: self._loop.tensors[index].clone() for index in edited}
        yield
        for index, values in kept.items():
            self._loop.tensors.write(index, values)

    @contextlib.contextmanager
    def _at_work(self) -> Iterator[None]:
        """Within a batch, a backward pass may be yet to come. It may use weights that have moved by a round."""
        parameters = tuple(self.model.parameters()) if self._in_a_batch else ()
        was_busy, self._is_busy = self._is_busy, True
        try:
            with torch.autograd._unsafe_preserve_version_counter(parameters):
                yield
        finally:
            self._is_busy = was_busy
