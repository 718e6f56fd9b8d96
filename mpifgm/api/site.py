"""`join`: a user's own training loop as a site. Its model may be in DDP or FSDP, if that stays within the site."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import distributed, nn
from torch.optim import Optimizer

from mpifgm import config as configs
from mpifgm.api import hooks, process
from mpifgm.api.boundary import Boundary, Leading
from mpifgm.api.hooks import Hooks, Leave
from mpifgm.api.loop import RANDOM, Alone, Finished, Following, Loop, Number, check_metrics
from mpifgm.config import RunConfig
from mpifgm.errors import FINISHED, Refusal
from mpifgm.learning.storage import load_into
from mpifgm.records.checkpoints import Checkpoints, Saveable
from mpifgm.records.live import say
from mpifgm.runtime import placement, signals
from mpifgm.runtime.messages import Restoring
from mpifgm.runtime.site import consent
from mpifgm.runtime.site.checkpointing import RandomState, check_storable
from mpifgm.runtime.site.dialling import open_session
from mpifgm.runtime.site.group.collectives import SiteGroup
from mpifgm.runtime.site.group.meetings import Follower, FollowerLink
from mpifgm.runtime.site.group.replicas import Mirrored, Sharded, ShardReplica
from mpifgm.runtime.site.opening import RunIsOver
from mpifgm.runtime.site.workload import SiteModel, Workload
from mpifgm.settings import flatten
from mpifgm.sync.replica import TensorReplica
from mpifgm.tensors.module import Tensors

PathLike = str | os.PathLike[str]
DEEPSPEED = "DeepSpeed keeps master weights, which would undo each round. Use FSDP2 (fully_shard) in its place."
_WRAPPERS = ("DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule")


def join(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    state: Mapping[str, Saveable] | None = None,
    restore: bool = True,
    total_steps: int | None = None,
    **tables: Any,
) -> "Site":
    """Train `model` together with the other sites, for as long as the `with` block lasts.

    `tables` are config keys, such as `protocol={"name": "dms"}`; they override the file `config`.
    `state` holds further objects with a `state_dict`, which are checkpointed and restored.
    With `restore=False` the script has loaded a checkpoint of its own, which stands.
    `total_steps` is how many batches this site means to train, so that the sites can finish together.
    """
    restoring = Restoring.CHECKPOINT if restore else Restoring.SCRIPT
    return Site(Script(model, hooks.as_list(optimizer), out, config, tables, restoring, dict(state or {}), total_steps))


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
    total_steps: int | None = None
    lead: type[Leading] = Boundary

    def __post_init__(self) -> None:
        if not process.current:
            raise Refusal(process.NO_INIT)
        self._place, self.succession = process.current, hooks.Succession(self.optimizers)

    def open(self, exits: contextlib.ExitStack, takes_signals: bool = True) -> Loop:
        loop: Loop
        match self._place.take_connection():
            case process.Connection() as connection:
                with process.failing(connection.rank):
                    loop = self._join_the_others(connection)
            case FollowerLink() as link:
                try:
                    loop = self._follow(link)
                except Exception as error:
                    link.fail(error)
            case _:
                with process.refusing():
                    self._load_init(config := self._read_config())
                    return Alone(config.stop)
        if takes_signals:
            exits.callback(signals.restore, signals.listen())
        return loop

    def _read_config(self) -> configs.RunConfig:
        table = configs.read(os.fspath(self.config)) if self.config else {}
        table = configs.overridden(table, dict(flatten(self.tables)))
        if table.pop("ranks_per_site", 1) != 1 and self._place.connection and not self._place.site_group:
            raise Refusal("ranks_per_site belongs to mpifgm.init(), which divides the ranks. Give it there.")
        if (served_config := self._place.served_config) is not None:
            table = consent.for_a_script(served_config, table)
        if self.total_steps is not None and not (self.total_steps >= 1 and self.total_steps % 1 == 0):
            raise Refusal(f"total_steps should be a whole number from 1, not {self.total_steps!r}.")
        return configs.for_a_script(table)

    def _join_the_others(self, connection: process.Connection) -> Loop:
        node, out = connection.node, Path(self.out or connection.placement.default_out).resolve()
        self._place.use_once(out)
        node.configure(self._read_config())
        if node.config.threads:
            node.about["threads"] = placement.use_threads(node.config.threads, 1)
        checkpoints = Checkpoints(out, node.rank)
        order = checkpoints.newest.get("names") if self.restoring is Restoring.CHECKPOINT else None
        tensors = self._tensors(node.site_group, order, node.config)
        replica: TensorReplica | Sharded
        if node.site_group and tensors.are_sharded:
            replica = Sharded(own_shard(tensors, node.site_group, node.config), node.site_group, out)
        elif node.site_group and node.site_group.size > 1:
            replica = Mirrored(tensors, node.site_group)
        else:
            replica = TensorReplica(tensors)
        node.tell_followers(str(out), order)
        node.about["device"] = str(replica.copies.device)
        workload = self._workload(out, replica, node.ranks)
        workload.checkpoints = checkpoints
        workload.frozen = tensors.frozen_digests() if node.config.save == "trained" else {}
        try:
            runner = connection.rank.drive(open_session(node, workload))
        except RunIsOver as over:
            finished = Finished(replica.copies, over.final.file, over.final.batches)
            if node.tells_the_user:
                say("the run has finished already; the script goes on after its block, with the final model")
            if node.site_group:
                node.site_group.tell("over", over.final.file, over.final.batches)
                node.site_group.watchdog.let_go()
            connection.rank.leave(FINISHED)
            return finished
        return self.lead(connection.rank, runner, self.optimizers)

    def _follow(self, link: FollowerLink) -> Loop:
        site_group, config = link.site_group, self._read_config()
        placement.use_threads(config.threads, site_group.info.threads)
        out, order = site_group.hear()
        tensors = self._tensors(site_group, order, config)
        replica = own_shard(tensors, site_group, config) if tensors.are_sharded else TensorReplica(tensors)
        follower = Follower(link, self._workload(Path(out), replica, site_group.size))
        if follower.final:
            site_group.watchdog.let_go()
            return Finished(replica.copies, *follower.final)
        return Following(link, follower)

    def _tensors(self, site_group: SiteGroup | None, order: Sequence[str] | None, config: configs.RunConfig) -> Tensors:
        model = unwrapped(self.model, site_group)
        hooks.refuse_second_copies(self.optimizers)
        self._load_init(config)
        for name, part in self.state.items():
            check_storable(name, part)
        return Tensors(model, config.rules, self.succession.current, order)

    def _load_init(self, config: configs.RunConfig) -> None:
        if config.model.init and self.restoring is not Restoring.SCRIPT:
            model = self.model.module if isinstance(self.model, nn.parallel.DistributedDataParallel) else self.model
            load_into(model, config.model.init, config.rules, self._place.me.index + 1)

    def _workload(self, out: Path, replica: SiteModel, ranks: int) -> Workload:
        objects = {**self.state, RANDOM: RandomState(), **self.succession.saveables()}
        steps = int(self.total_steps or 0)
        return Workload(out, replica, objects, ranks, total_steps=steps, own_loop=True, restoring=self.restoring)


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
        self._hooks = self._exits.enter_context(Hooks(self._loop, script.model, script.succession))
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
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
        check_metrics(values)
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


def unwrapped(model: nn.Module, site_group: SiteGroup | None) -> nn.Module:
    """Refuses a wrapper that reaches beyond the site."""
    for module in model.modules():
        if any(cls.__name__ == "DeepSpeedEngine" for cls in type(module).__mro__):
            raise Refusal(DEEPSPEED)
        name = next((cls.__name__ for cls in type(module).__mro__ if cls.__name__ in _WRAPPERS), None)
        ranks = distributed.get_world_size(getattr(module, "process_group", None)) if name else 1
        if ranks > (site_group.size if site_group else 1):
            raise Refusal(
                f"The model is wrapped in {name} across several sites, whose replicas would go apart. Make those ranks "
                f"one site with mpifgm.init(ranks_per_site={ranks}), in place of init_process_group; or do not wrap it."
            )
        if name == "FullyShardedDataParallel" and ranks > 1:
            raise Refusal("FullyShardedDataParallel hides the parameters. Use torch.distributed.fsdp.fully_shard.")
    inner = getattr(model, "_orig_mod", model)
    return inner.module if site_group and isinstance(inner, nn.parallel.DistributedDataParallel) else model


def own_shard(tensors: Tensors, site_group: SiteGroup, config: RunConfig) -> ShardReplica:
    protocol = config.protocol
    if protocol.name not in ("fgm", "gm", "periodic") or ":" in getattr(protocol, "safe_function", ""):
        raise Refusal("A sharded model runs under fgm, gm or periodic, with a built-in safe function. Choose one.")
    if config.sync.budget is not None:
        raise Refusal("sync.budget cannot foresee the messages of a sharded model. Remove it, or use DDP.")
    return ShardReplica(tensors, site_group.size, is_first=not site_group.rank, monitors=protocol.name != "periodic")
