"""`mpifgm run`, and `mpifgm sweep`, whose cells are ordinary runs in folders of their own, and resume as any does."""

import argparse
import contextlib
import hashlib
import itertools
import math
import re
import signal
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from mpifgm import config as configs
from mpifgm.cli import summed_up
from mpifgm.errors import FAILED, INTERRUPTED, Refusal
from mpifgm.protocols import PROTOCOLS
from mpifgm.records.files import about, last_log, last_row, open_log
from mpifgm.records.live import say
from mpifgm.runtime import signals
from mpifgm.runtime.drivers import launch
from mpifgm.runtime.signals import Supervisor

_LONGEST_NAME = 120
_MOST_CELLS = 10_000
_TOKEN = re.compile(r"""("(?:\\.|[^"\\])*"|'[^']*'|[\[\]{},])""")


def run_command(options: argparse.Namespace) -> int:
    def load() -> configs.RunConfig:
        config = configs.load(options.config, options.overrides)
        if options.sites:
            config.check(options.sites)
        return config

    if options.dry_run:
        print(load().settled().toml(), end="")
        return 0
    out = options.out or Path("runs", Path(options.config).stem)
    ranks = launch.launched_ranks(starts_its_own=bool(options.sites))
    if ranks > 1 and (options.simulate or (options.sites and _ranks_for(options.sites, load()) != ranks)):
        raise Refusal(f"A launcher has started {ranks} ranks already. Drop --sites and --simulate, or the launcher.")
    if ranks == 1 and not options.sites:
        raise Refusal("A run needs a coordinator and k sites. Start it with mpirun -n k+1, or add --sites k.")

    if options.simulate:
        if (config := load()).ranks_per_site != 1:
            raise Refusal("The simulator has one process for a site. Multiply data.batch_size by ranks_per_site.")
        from mpifgm.runtime.drivers.simulator import Simulator

        exit_status = Simulator(config, out, options.sites).run()
    elif ranks == 1:
        config, words = load(), ["run", options.config, *options.overrides, "--out", str(out)]
        exit_status = launch.launch(words, _ranks_for(options.sites, config), config.fault_tolerance)
    else:
        rank = launch.start_mpi().Get_rank()
        from mpifgm.runtime.drivers.rank import run_rank

        launcher = options.launcher and launch.Launcher(options.launcher[0], int(options.launcher[1]))
        exit_status = run_rank(load, out, launcher)
        if launcher or rank:
            return 0 if launcher else exit_status  # our launcher has the status, and mpirun stays quiet
    return summed_up(exit_status, out)


def _ranks_for(sites: int, config: configs.RunConfig) -> int:
    if config.ranks_per_site == "host":
        raise Refusal('With ranks_per_site = "host" the launcher places the ranks. Use mpirun or srun, and no --sites.')
    return 1 + sites * config.ranks_per_site


@dataclass(frozen=True)
class Cell:
    name: str
    source: str
    overrides: tuple[str, ...]
    sites: int
    config: configs.RunConfig


def sweep_command(options: argparse.Namespace) -> int:
    cells = plan(options.config, options.overrides, options.sites)
    if options.dry_run:
        print("\n".join(f"{index}\t{cell.name}" for index, cell in enumerate(cells)))
        return 0
    out = options.out or Path("runs", f"{Path(options.config).stem}-sweep")
    return _run_cells(cells, out, options.simulate, options.jobs, options.index)


def split_values(text: str) -> list[str]:
    """Commas inside brackets or quotes do not split."""
    values, depth = [""], 0
    for token in _TOKEN.split(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def plan(source: str, overrides: Sequence[str], site_counts: Sequence[int]) -> list[Cell]:
    """Every cell is checked before any runs. Cells that come out equal are merged."""
    axes = {}
    for override in overrides:
        key = configs.parse_override(override)[0]
        axes[key] = split_values(override.partition("=")[2])
    if (count := math.prod(map(len, axes.values())) * len(site_counts)) > _MOST_CELLS:
        raise Refusal(f"This grid has {count:,} cells; the limit is {_MOST_CELLS:,}. Sweep fewer values at once.")
    section = configs.read(source).get("protocol")
    names = axes.get("protocol.name", [section.get("name", "fgm") if isinstance(section, dict) else "fgm"])
    keys = {name: _keys_of(name, axes) for name in names}
    known = set().union(*keys.values())

    cells: dict[tuple[str, int], Cell] = {}
    for values, sites in itertools.product(itertools.product(*axes.values()), site_counts):
        chosen = dict(zip(axes, values, strict=True))
        own = keys[chosen.get("protocol.name", names[0])]
        chosen = {key: value for key, value in chosen.items() if key in own or key not in known}
        words = tuple(f"{key}={value}" for key, value in chosen.items())
        config = configs.load(source, words)
        config.check(sites)
        cells.setdefault((config.toml(), sites), Cell(_name(chosen, sites), source, words, sites, config))
    return list(cells.values())


def _keys_of(protocol: str, axes: Iterable[str]) -> set[str]:
    """Of the keys that only some protocols have, those of this one."""
    name = configs.parse_override(f"name={protocol}")[1]
    keys = {f"protocol.{key}" for key in configs.protocol_keys(name)}
    return keys | {key for key in axes if key.startswith("sync.") and PROTOCOLS[name.strip().lower()].cheap_sync}


def _name(chosen: dict[str, str], sites: int) -> str:
    """A cell's folder depends on that cell alone, so a grid can be widened later."""
    parts = [f"{key.removeprefix('protocol.')}={chosen[key]}" for key in sorted(chosen.keys() - configs.PATH_KEYS)]
    exact = hashlib.sha256(repr(sorted(chosen.items())).encode()).hexdigest()[:6]
    readable = re.sub(r"[^\w.=+-]+", "_", "_".join([f"sites={sites}", *parts]))
    return f"{readable[:_LONGEST_NAME]}_{exact}"


def _run_cells(cells: Sequence[Cell], out: Path, simulate: bool, jobs: int, index: int | None) -> int:
    if index is not None:
        if not 0 <= index < len(cells):
            raise Refusal(f"--index should be from 0 to {len(cells) - 1} for this grid, not {index}.")
        cells = [cells[index]]
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(f"Cannot write to {out} ({error.strerror}). Choose another --out.") from error
    ended = itertools.count(1)

    def run_cell(cell: Cell) -> int:
        if signals.received:
            return INTERRUPTED
        folder, log, status = out / cell.name, out / f"{cell.name}.log", 0
        if not _has_finished(folder, cell):
            command = [sys.executable, "-m", "mpifgm", "run", cell.source, *cell.overrides, "--out", str(folder)]
            command += ["--sites", str(cell.sites), *["--simulate"] * simulate]
            with log.open("ab") as file:
                status = supervisor.run(command, stdout=file, stderr=file)
        verdict = {0: "finished", INTERRUPTED: "stopped"}.get(status, f"failed, see {log}")
        sys.stderr.write(f"[{next(ended)}/{len(cells)}] {cell.name}: {verdict}\n")
        return status

    supervisor = Supervisor(lambda child, number: child.send_signal(signal.SIGUSR1))
    with supervisor, ThreadPoolExecutor(jobs) as pool:
        statuses = list(pool.map(run_cell, cells))
    if signals.received or INTERRUPTED in statuses:
        say("stopped; run the same command again to go on")
        return INTERRUPTED
    return FAILED if any(statuses) else 0


def _has_finished(folder: Path, cell: Cell) -> bool:
    """Spares a finished cell the start of a process. In any doubt, the run itself decides."""
    if log := last_log(folder, 0):
        with contextlib.suppress(Refusal), open_log(log) as file:
            earlier, status = about(file)["config"], last_row(file, "outcome").get("status")
            return status == "finished" and configs.validate(earlier).table() == cell.config.settled(earlier).table()
    return False
