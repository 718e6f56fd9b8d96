"""One rank of a launched script, from before its first line until after its last, and what its collectives cost."""

import os
import re
import runpy
import signal
import socket
import sys
import sysconfig
import traceback
import types
from collections import Counter
from pathlib import Path
from typing import NoReturn

import torch
from rich.filesize import decimal

from mpifgm import config as configs
from mpifgm.api import process
from mpifgm.errors import FINISHED, REFUSED, Refusal, RunError
from mpifgm.launch import patches
from mpifgm.launch.groups import Groups
from mpifgm.launch.models import Models
from mpifgm.launch.options import Program, check_config
from mpifgm.launch.world import World
from mpifgm.records.live import say
from mpifgm.runtime import messages as m
from mpifgm.runtime import placement, signals
from mpifgm.runtime.drivers.launch import Launcher
from mpifgm.runtime.node import Ended
from mpifgm.runtime.site import consent
from mpifgm.runtime.site.group.meetings import FollowerLink

_LIGHTNINGS_COUNT = r"You requested gpu: |You set `devices=\d+` and `num_nodes="
_replaced_modules: list[types.ModuleType] = []
_PLUMBING = (str(Path(torch.__file__).parent), str(Path(__file__).parent.parent), "<frozen")
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))
_HEADER, _WORTH_SAYING = 24, 100_000  # bytes
_RECURRING = 20  # A line that has been called this often is part of the loop.


class LaunchedRank:
    def __init__(self, program: Program, out: Path, launcher: Launcher | None) -> None:
        self._program, self._out = program, out.resolve()
        place = process.for_a_job(int(program.ranks_per_site), launcher)
        assert place.connection and place.site_group
        self._me, self._link, self._served = place.me, place.connection, place.served_config
        self._world, self._costs = World(self._link, place.site_group), Costs()
        self._tells = isinstance(self._link, process.Connection) and self._link.node.tells_the_user

    def run(self) -> int:
        try:
            self._set_up()
            self._run_the_script()
            self._finish()
        except BaseException as error:
            self._fail(error)
        return FINISHED

    def _set_up(self) -> None:
        served, table = self._served, self._program.table()
        check_config(config := configs.for_a_script(consent.for_a_script(served, table) if served else table))
        if config.device == "cuda" and not placement.count_gpus():
            placement.choose_device("cuda", 0)
        own = self._me.index, "" if served is not None else socket.gethostname()
        places = self._world.gather_values(m.START, own)
        sites = {index: [rank for rank, place in enumerate(places) if place[0] == index] for index, _ in places}
        rank = sites[self._me.index][self._me.rank]
        _take_a_node(rank, places)
        self._groups = Groups(rank, list(sites.values()), self._gather, self._world.gather_within)
        self._models = Models(self._world, self._groups, config, table, self._out)
        patches.install(self._groups)
        patches.report_to(self._models, self._groups)
        os.register_at_fork(after_in_child=_die_on_sigterm)

    def _run_the_script(self) -> None:
        """After a signal, a script has done its duty however it ends."""
        try:
            run_the_script(self._program)
        except (KeyboardInterrupt, SystemExit):
            if not self._world.is_stopping:
                raise
        if self._world.is_stopping:
            signals.listen()

    def _finish(self) -> None:
        sys.stdout.flush()
        self._warn_of_costs(is_over=True)
        self._world.stop_at(m.END)
        self._world.close()
        with self._world.at_work():
            self._world.is_over = True
            training, self._models.training = self._models.training, None
            if training:
                training.close()
        self._groups.close()

    def _fail(self, error: BaseException) -> NoReturn:
        link = self._link
        self._world.close()
        if isinstance(error, SystemExit):
            if isinstance(link, process.Connection) and link.rank.exit_status is not None:
                raise error
            error = self._as_a_fault(error)
        elif not self._world.training and re.search(_LIGHTNINGS_COUNT, str(error)):
            counts = "devices={LOCAL_WORLD_SIZE}, num_nodes={GROUP_WORLD_SIZE}".format_map(os.environ)
            error = Refusal(f"Lightning must be told of every host. Give its Trainer {counts}.")
        elif not isinstance(error, Ended | Refusal | RunError):
            _print_as_python_would(error)
            error = RunError(f"{type(error).__name__}: {error}")
        if isinstance(link, FollowerLink):
            link.fail(error)
        self._world.fail(error)
        process.end(link.rank, error)

    def _as_a_fault(self, exit: SystemExit) -> Exception:
        if exit.code == REFUSED and not self._world.training:
            return Refusal("The script has ended with status 2 before training. Its own message says why.")
        return RunError(f"the script has ended with {'status ' * isinstance(exit.code, int)}{exit.code}")

    def _gather(self, operation: str, part: bytes) -> list[bytes]:
        patches.refuse_sharding()
        patches.patch_checkpoints()
        self._models.note_collective(operation, len(part))
        parts = self._world.gather(operation, part)
        if self._tells:
            self._costs.add(list(map(len, parts)))
            self._warn_of_costs()
        return parts

    def _warn_of_costs(self, is_over: bool = False) -> None:
        if isinstance(self._link, process.Connection):
            self._costs.warn(max(0, self._link.node.wire.totals.total() - self._costs.total), is_over)


def run_the_script(program: Program) -> None:
    """It stays `__main__` afterwards, as an exit handler may pickle its classes."""
    name, is_module = program.words[0], program.is_module
    sys.argv = list(program.words)
    sys.path[0] = str(Path.cwd() if is_module else Path(name).resolve().parent)
    for stream in (sys.stdout, sys.stderr):  # torchrun starts its ranks with python -u.
        stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    _replaced_modules.append(sys.modules["__main__"])
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        if is_module:
            runpy._run_module_as_main(name)  # type: ignore[attr-defined]
        else:
            main.__file__ = str(Path(name).absolute())
            exec(compile(Path(name).read_bytes(), main.__file__, "exec", dont_inherit=True), vars(main))
    except SystemExit as exit:
        if exit.code:
            raise


def set_variables(rank: int, nodes: list[object]) -> None:
    """`nodes` tells, for each rank, which ranks share a host."""
    neighbours, distinct = [other for other, node in enumerate(nodes) if node == nodes[rank]], [*dict.fromkeys(nodes)]
    variables = {"RANK": rank, "ROLE_RANK": rank, "WORLD_SIZE": len(nodes), "ROLE_WORLD_SIZE": len(nodes)}
    variables |= {"LOCAL_RANK": neighbours.index(rank), "LOCAL_WORLD_SIZE": len(neighbours)}
    variables |= {"GROUP_RANK": distinct.index(nodes[rank]), "GROUP_WORLD_SIZE": len(distinct)}
    os.environ.update({name: str(value) for name, value in variables.items()}, TORCHELASTIC_RUN_ID="mpifgm")
    os.environ.setdefault("TORCHELASTIC_RESTART_COUNT", "0")
    os.environ.setdefault("TORCHELASTIC_MAX_RESTARTS", "0")


def _take_a_node(rank: int, places: list[tuple[int, str]]) -> None:
    """`places` has each rank's site and host. A script takes its LOCAL_RANK for the number of a GPU.

    So where the hosts' ranks are more than its GPUs, each site is shown some of those, and counts as a host.
    """
    site, host = places[rank]
    here = [other for other, name in places if name == host]
    is_short = bool(host) and 0 < placement.count_gpus() < len(here) and len(set(here)) > 1
    if is_short:
        placement.show_only(here.index(site), here.count(site))
    set_variables(rank, [other if is_short or not name else name for other, name in places])


def _die_on_sigterm() -> None:
    """A pool ends its workers with it."""
    if signal.getsignal(signal.SIGTERM) is signals.note:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _print_as_python_would(error: BaseException) -> None:
    """Without the frames by which the script was started."""
    trace = error.__traceback__
    while trace and trace.tb_next and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    traceback.print_exception(type(error), error, trace)


class Costs:
    def __init__(self) -> None:
        self.total, self._has_warned = 0, False
        self._bytes, self._calls = Counter[str](), Counter[str]()

    def add(self, sizes: list[int]) -> None:
        """These are the sizes of every rank's part."""
        size, line = sum(sizes) + 2 * _HEADER, _line_here()
        self.total += size
        self._bytes[line] += size
        self._calls[line] += 1

    def warn(self, ours: int, is_over: bool = False) -> None:
        """`ours` is all else that the site has sent and received."""
        if self._has_warned or self.total < max(ours, _WORTH_SAYING):
            return
        line, size = self._bytes.most_common(1)[0]
        if is_over or self._calls[line] >= _RECURRING:
            self._has_warned = True
            say(
                f"warning: the script's own collectives have cost this site {decimal(self.total)}, and mpifgm "
                f"{decimal(ours)}. The dearest is at {line}, with {decimal(size)}. Call it less often, or on less"
            )


def _line_here() -> str:
    """The script's own line, and the library's if one has made the call."""
    lines = [(frame.f_code.co_filename, number) for frame, number in traceback.walk_stack(None)]
    lines = [line for line in lines if not line[0].startswith(_PLUMBING)] or lines
    own = next((line for line in lines if not line[0].startswith(_INSTALLED)), lines[0])
    return f"{own[0]}:{own[1]}" + ("" if own == lines[0] else f" (through {lines[0][0]}:{lines[0][1]})")
