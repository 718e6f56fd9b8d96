"""`join`: a user's own training loop as a site."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer

from mpifgm import config as configs
from mpifgm.api import metrics, optimizers, parallel, place
from mpifgm.api.boundary import Boundary
from mpifgm.api.following import Following
from mpifgm.api.hooks import Hooks, Leave
from mpifgm.api.loop import Alone, Loop, Number
from mpifgm.api.saved import RandomState, check_storable
from mpifgm.errors import Refusal
from mpifgm.learning.base import Saveable, SiteModel
from mpifgm.learning.replica import TensorReplica
from mpifgm.learning.tensors import Tensors
from mpifgm.runtime import placement, signals
from mpifgm.runtime.messages import Restoring
from mpifgm.runtime.site.checkpointing import saved_names
from mpifgm.runtime.site.crew.group import Crew
from mpifgm.runtime.site.crew.member import Member
from mpifgm.runtime.site.crew.replicas import Mirrored, Sharded
from mpifgm.runtime.site.trainee import Trainee
from mpifgm.runtime.site.visiting import consent
from mpifgm.runtime.site.visiting.visit import open_any
from mpifgm.settings import EXTERNAL, flatten

PathLike = str | os.PathLike[str]


def join(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    state: Mapping[str, Saveable] | None = None,
    restore: bool = True,
    **tables: Any,
) -> "Site":
    """Train `model` together with the other sites, for as long as the `with` block lasts.

    `tables` are config keys, such as `protocol={"name": "dms"}`; they override the file `config`.
    `state` holds further objects with a `state_dict`, which are checkpointed and restored.
    With `restore=False` the script has loaded a checkpoint of its own, which stands.
    """
    if not place.known_place():
        raise Refusal("Call mpifgm.init() before each mpifgm.join().")
    restoring = Restoring.CHECKPOINT if restore else Restoring.SCRIPT
    return Site(Script(model, optimizers.as_list(optimizer), out, config, tables, restoring, dict(state or {})))


@dataclass
class Script:
    """What the user hands over."""

    model: nn.Module
    optimizers: Sequence[Optimizer]
    out: PathLike | None
    config: PathLike | None
    tables: Mapping[str, Any]
    restoring: Restoring
    state: Mapping[str, Saveable] = field(default_factory=dict)

    def open(self, exits: contextlib.ExitStack) -> Loop:
        loop: Loop
        match place.take_connection():
            case place.Connection() as connection:
                with place.failing(connection.rank):
                    loop = self._join_the_others(connection)
            case place.Membership() as membership:
                try:
                    loop = self._follow(membership)
                except Exception as error:
                    membership.exit.fail(error)
            case _:
                with place.refusing():
                    return Alone(self._read_config().stop)
        exits.callback(signals.restore, signals.listen())
        return loop

    def _read_config(self) -> configs.RunConfig:
        table = configs.read(os.fspath(self.config)) if self.config else {}
        table = configs.overridden(table, dict(flatten(self.tables)))
        if table.pop("ranks_per_site", 1) != 1 and not place.has_crew():
            raise Refusal("ranks_per_site belongs to mpifgm.init(), which divides the ranks. Give it there.")
        if (brief := place.brief()) is not None:
            table = consent.for_a_script(brief, table)
        rates = {key: value for key, value in table.get("data", {}).items() if key == "rates"}
        return configs.validate(table | {"model": {"name": EXTERNAL}, "data": {"name": EXTERNAL, **rates}})

    def _join_the_others(self, connection: place.Connection) -> Boundary:
        node, out = connection.node, Path(self.out or connection.default_out).resolve()
        node.configure(self._read_config())
        if node.config.threads:
            node.about["threads"] = placement.use_threads(node.config.threads, 1)
        order = saved_names(out, node.rank) if self.restoring is Restoring.CHECKPOINT else None
        tensors = self._tensors(node.crew, order)
        replica: TensorReplica | Sharded
        if node.crew and tensors.are_sharded:
            replica = Sharded(parallel.own_shard(tensors, node.crew, node.config), node.crew, out)
        elif node.crew and node.crew.size > 1:
            replica = Mirrored(tensors, node.crew)
        else:
            replica = TensorReplica(tensors)
        node.tell_crew(str(out), order)
        node.about["device"] = str(replica.device)
        trainee = self._trainee(out, replica, node.ranks, random := RandomState())
        if node.config.save == "trained":
            first = tensors.frozen_digests()
            trainee.untouched = lambda: tensors.still_as(first)
        turns = connection.rank.drive(open_any(node, trainee))
        return Boundary(connection.rank, turns, replica, self.optimizers, random)

    def _follow(self, membership: place.Membership) -> Following:
        crew, config = membership.crew, self._read_config()
        placement.use_threads(config.threads, crew.post.threads)
        out, order = crew.hear()
        tensors = self._tensors(crew, order)
        replica = parallel.own_shard(tensors, crew, config) if tensors.are_sharded else TensorReplica(tensors)
        member = Member(crew, self._trainee(Path(out), replica, crew.size, random := RandomState()), membership.exit)
        return Following(crew, member, membership.exit, replica, random)

    def _tensors(self, crew: Crew | None, order: Sequence[str] | None) -> Tensors:
        model = parallel.unwrapped(self.model, crew)
        optimizers.refuse_second_copies(self.optimizers)
        for name, part in self.state.items():
            check_storable(name, part)
        return Tensors(model, optimizers.stepping(self.optimizers), order)

    def _trainee(self, out: Path, replica: SiteModel, ranks: int, random: RandomState) -> Trainee:
        stepping = optimizers.stepping(self.optimizers)
        own = {f".optimizer{number or ''}": optimizer for number, optimizer in enumerate(stepping)}
        objects = {**self.state, ".random": random, **own}
        return Trainee(out, replica, objects, examples=ranks, own_loop=True, restoring=self.restoring)


class Site:
    """This process's part in the run."""

    def __init__(self, script: Script) -> None:
        self._script, self._exits = script, contextlib.ExitStack()
        self._loop: Loop = Alone(configs.StopConfig())

    @property
    def steps(self) -> int:
        """This site's batches, those before a resume included."""
        return self._loop.steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self._loop.steps = steps

    def __enter__(self) -> Self:
        script = self._script
        self._loop = script.open(self._exits)
        self._hooks = self._exits.enter_context(Hooks(self._loop, script.model, optimizers.stepping(script.optimizers)))
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        in_order = isinstance(error, Leave) or (isinstance(error, SystemExit) and not error.code)
        with self._exits:
            self._hooks.close()
            self._loop.close(None if in_order else error)
        return isinstance(error, Leave)

    def step(self) -> None:
        """Count one batch. Needed only if `join` was given no optimiser."""
        self._hooks.step_by_hand()

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """Inside, the model holds the shared weights. Nothing is sent, and no other site waits."""
        with self._loop.shared():
            yield
        self._hooks.begin_unannounced_batch()

    def log(self, values: Mapping[str, Number]) -> None:
        """Record numbers, or tensors of one value. It waits for neither the device nor the network."""
        metrics.check(values)
        self._loop.log(values)

    def mean(self, value: Number, weight: Number = 1.0) -> float:
        """The weighted mean over the sites that still train, the same at each. It waits for their calls."""
        value, weight = (float(n.detach() if isinstance(n, torch.Tensor) else n) for n in (value, weight))
        if not 0 <= weight < math.inf:
            raise Refusal(f"site.mean: the weight is {weight}. Give a finite one, from 0.")
        return self._loop.mean([value], weight)[0]

    def stop(self) -> None:
        """End every site's loop, at its next batch."""
        self._loop.stop()
