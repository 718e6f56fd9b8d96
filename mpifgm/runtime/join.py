"""`init` and `join`: a user's own training loop as a site."""

import atexit
import contextlib
import io
import math
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch
from torch import nn

from mpifgm import config as configs
from mpifgm.errors import FINISHED, INTERRUPTED, REFUSED, Refusal, RunError
from mpifgm.learning.replica import TensorReplica
from mpifgm.learning.scoring import Score
from mpifgm.runtime import coordinator, launch, placement, signals
from mpifgm.runtime.hub import Hub
from mpifgm.runtime.node import Ended, say
from mpifgm.runtime.site import SiteNode
from mpifgm.settings import EXTERNAL, flatten

if TYPE_CHECKING:
    from mpifgm.runtime.ranks import Rank

_AWAY_SECONDS = 0.1  # between batches for this long, the site answers from another thread
_RESTING_SECONDS = 2.0  # and after this long, the others stop waiting for its batches

# Libraries such as Hugging Face's Trainer start a distributed mode of their own when they see these.
_LAUNCHER_VARIABLES = (
    *(
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
    ),
    *(
        "PMI_SIZE",
        "PMI_RANK",
        "MPI_LOCALNRANKS",
        "MPI_LOCALRANKID",
        "MV2_COMM_WORLD_SIZE",
        "MV2_COMM_WORLD_RANK",
    ),
)


@dataclass(frozen=True)
class Me:
    index: int  # from 0, like a DDP rank
    count: int
    device: torch.device


@dataclass
class _Seat:
    """What `init` leaves for `join`. There is no rank in a script that runs alone."""

    rank: "Rank | None" = None
    default_out: str = ""


_seat: _Seat | None = None


class _Leave(BaseException):
    """Unwinds the user's loop as far as the `with` block."""


def coordinate(comm: Any = None) -> int:
    """Be rank 0 for the sites that call `init(comm)`. Returns the run's exit status."""
    from mpifgm.runtime.ranks import Rank
    from mpifgm.transport.mpi import MpiTransport

    handlers = signals.listen()
    try:
        hub = Hub(transport := MpiTransport(comm))
        return Rank(hub, transport).run(coordinator.coordinate(hub, None, None))
    finally:
        signals.restore(handlers)


def init(comm: Any = None, device: str = "auto") -> Me:
    """Find this process's place. Rank 0 coordinates inside this call, and exits when the run ends."""
    global _seat
    with _refusing():
        launched = launch.launched_size()
        if comm is None and launched and launched[1] > 1:
            comm = launch.start_mpi()
        if comm is None or comm.Get_size() == 1:
            say("training alone; start this script with mpirun -n k+1 to train on k sites")
            _seat = _Seat()
            return Me(0, 1, placement.choose_device(device, 0))
    if comm.Get_rank() == 0:
        sys.exit(coordinate(comm))

    from mpifgm.runtime.ranks import Rank
    from mpifgm.transport.mpi import MpiTransport

    signals.listen((signal.SIGUSR1,))
    node = SiteNode(transport := MpiTransport(comm))
    rank = Rank(node, transport)
    try:
        place = rank.drive(node.arrive())
        chosen = placement.choose_device(device, place.local_rank)
    except (Exception, Ended) as error:
        _exit(rank, error)
    node.about |= {"host": placement.arrival().host, "threads": placement.use_threads(None, place.threads)}
    for name in _LAUNCHER_VARIABLES:
        os.environ.pop(name, None)
    _seat = _Seat(rank, place.default_out)
    atexit.register(_report_absence)
    return Me(node.rank - 1, node.sites, chosen)


def join(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    state: Mapping[str, Any] | None = None,
    **tables: Any,
) -> "Site":
    """Train `model` together with the other sites, for as long as the `with` block lasts.

    `tables` are config keys, such as `protocol={"name": "dms"}`; they override the file `config`.
    `state` holds further objects with a `state_dict`, which are checkpointed and restored.
    """
    if _seat is None:
        raise Refusal("Call mpifgm.init() before each mpifgm.join().")
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer  # type: ignore[union-attr]  # a wrapper, such as accelerate's
    return Site(model, optimizer, out, config, dict(state or {}), tables)


class Site:
    """This process's part in the run. `steps` counts its batches, those before a resume included."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        out: str | os.PathLike[str] | None,
        config: str | os.PathLike[str] | None,
        state: dict[str, Any],
        tables: dict[str, Any],
    ) -> None:
        assert _seat
        self.steps = 0
        self._model, self._optimizer, self._state = model, optimizer, state
        self._config, self._tables = config, tables
        self._rank, self._out = _seat.rank, Path(out or _seat.default_out).resolve()
        self._hooks = contextlib.ExitStack()
        self._lock = threading.RLock()
        self._random = _RandomState()
        self._stop_alone = configs.StopConfig()
        self._in_batch = self._maybe_away = self._showing = self._stopping = self._saw_forward = False
        self._left_at = time.monotonic()

    def __enter__(self) -> Self:
        global _seat
        if self._rank:
            _seat = None
            try:
                self._open(self._rank)
            except (Exception, Ended) as error:
                _exit(self._rank, error)
            self._hooks.callback(signals.restore, signals.listen())
        else:
            with _refusing():
                self._stop_alone = self._read_config().stop
        self._hooks.enter_context(self._model.register_forward_pre_hook(self._before_forward, prepend=True))
        if self._optimizer:
            self._hooks.enter_context(self._optimizer.register_step_pre_hook(lambda *_: self._begin_batch()))
            self._hooks.enter_context(self._optimizer.register_step_post_hook(lambda *_: self._end_batch()))
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        leaving = error is None or isinstance(error, _Leave) or (isinstance(error, SystemExit) and not error.code)
        with self._lock, self._hooks:
            if rank := self._rank:
                rank.while_away = lambda: None
                if error and not leaving:
                    if isinstance(error, Ended | RunError):
                        _exit(rank, error)
                    rank.leave(rank.fail(error, show=False))  # Python shows the user's own exception
                    return False
                try:
                    self._replica.attach()
                    finish = rank.drive(self._node.until_end())
                except (Exception, Ended) as failure:
                    _exit(rank, failure)
                if rank.leave(FINISHED if finish.status == "finished" else INTERRUPTED):
                    sys.exit(INTERRUPTED)
        return isinstance(error, _Leave)

    def step(self) -> None:
        """Count one batch. Needed only if `join` was given no optimiser."""
        if self._optimizer:
            return
        self._begin_batch()
        self._end_batch()
        if not self._saw_forward:  # nothing will announce the next batch, so it begins now
            self._begin_batch()

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """Inside, the model holds the shared weights. Nothing is sent, and no other site waits."""
        if not self._rank or self._showing:
            yield
            return
        with self._lock:
            own = self._replica.show_anchor()
            self._showing, self._in_batch = True, False
        try:
            yield
        finally:
            with self._lock:
                self._replica.put_back(own)
                self._showing, self._left_at = False, time.monotonic()
        if not (self._optimizer or self._saw_forward):
            self._begin_batch()

    def stop(self) -> None:
        """End every site's loop, at its next batch."""
        self._stopping, self._in_batch = True, False
        if self._rank:
            self._node.request_end("site.stop()")

    def _read_config(self) -> configs.RunConfig:
        table = configs.read(os.fspath(self._config)) if self._config else {}
        table = configs.overridden(table, dict(flatten(self._tables)))
        rates = {key: value for key, value in table.get("data", {}).items() if key == "rates"}
        return configs.validate(table | {"model": {"name": EXTERNAL}, "data": {"name": EXTERNAL, **rates}})

    def _open(self, rank: "Rank") -> None:
        assert isinstance(rank.node, SiteNode)
        node = self._node = rank.node
        node.configure(self._read_config())
        if node.config.threads:
            node.about["threads"] = placement.use_threads(node.config.threads, 1)
        for name, part in self._state.items():
            _check_storable(name, part)
        self._replica = TensorReplica(self._model)
        node.about["device"] = str(self._replica.device)
        own = {".random": self._random} | ({".optimizer": self._optimizer} if self._optimizer else {})
        rank.drive(node.open(self._out, self._replica, self._state | own, 1, leads=node.rank == 1))
        self.steps, self._left_at = node.batches, time.monotonic()
        rank.while_away = self._answer_while_away

    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        if self._showing:
            return
        if not torch.is_grad_enabled():
            # Perhaps validation after an unfinished accumulation; perhaps part of a batch, whose graph must stand.
            self._maybe_away = bool(self._optimizer or self._saw_forward)
        elif module.training or not self._optimizer:
            self._saw_forward = True
            if not self._in_batch:
                self._begin_batch()

    def _begin_batch(self) -> None:
        """The one place where the model's weights are changed under the user's loop, and where it waits."""
        if self._in_batch and not self._maybe_away:
            return
        if self._stopping:
            raise _Leave
        if self._rank:
            with self._lock:
                self._replica.attach()
                if not self._rank.drive(self._node.until_turn()):
                    raise _Leave
                self._random.apply()
                self._in_batch, self._maybe_away, self._left_at = True, False, time.monotonic()

    def _end_batch(self) -> None:
        self.steps += 1
        if self._rank:
            with self._lock:
                self._node.times["compute"] += time.monotonic() - self._left_at
                self._node.after_batch(Score())
                self._in_batch, self._left_at = False, time.monotonic()
        else:
            limits, seconds = self._stop_alone, time.monotonic() - self._left_at
            self._stopping |= self.steps >= (limits.batches or math.inf) or seconds >= (limits.seconds or math.inf)

    def _answer_while_away(self) -> None:
        if not self._lock.acquire(blocking=False):
            return
        try:
            node, away = self._node, time.monotonic() - self._left_at
            if (self._in_batch and not self._maybe_away) or away < _AWAY_SECONDS or node.finish:
                return
            if away > _RESTING_SECONDS and not node.mail.conducted and not node.paused:
                node.rest(node.done, resting=True)
            if node.has_news():
                self._replica.detach()
                node.serve()
        finally:
            self._lock.release()


class _RandomState:
    """Restored at the first batch, after the user's loop has drawn whatever it needs to find its place."""

    def __init__(self) -> None:
        self._pending: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return self._pending or {"cpu": torch.get_rng_state(), "cuda": cuda}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pending = state

    def apply(self) -> None:
        if state := self._pending:
            torch.set_rng_state(state["cpu"])
            torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
            self._pending = {}


def _check_storable(name: str, part: Any) -> None:
    """Now, and not when the checkpoint is needed."""
    buffer = io.BytesIO()
    try:
        torch.save((part.state_dict(), part.load_state_dict.__name__), buffer)
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except (AttributeError, TypeError, pickle.PickleError) as error:
        raise Refusal(
            f"state[{name!r}] cannot be checkpointed. It needs state_dict() and load_state_dict(), with only "
            "tensors, numbers, text, lists and dicts inside."
        ) from error


def _exit(rank: "Rank", error: BaseException) -> NoReturn:
    sys.exit(rank.leave(rank.fail(error)))


def _report_absence() -> None:
    """Rank 0 would otherwise wait for ever for a script that failed or ended before `join`."""
    if _seat and _seat.rank:
        cause = getattr(sys, "last_value", None) or RunError("the script ended without calling mpifgm.join")
        _seat.rank.leave(_seat.rank.fail(cause, show=False))


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        say(str(refusal))
        sys.exit(REFUSED)
