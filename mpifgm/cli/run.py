"""The commands that train from a config: one run, or a grid of them."""

import argparse
from typing import TYPE_CHECKING

from mpifgm.cli.arguments import STATUSES, AddCommand, add_config, out_folder, positive, summed_up
from mpifgm.errors import Refusal

if TYPE_CHECKING:
    from mpifgm.config import RunConfig


def configure(add: AddCommand) -> None:
    parser = add(run_command, "mpifgm run demo --sites 4 --out runs/demo", STATUSES)
    add_config(parser, "VALUE", "dms")
    parser.add_argument(
        "--sites", metavar="K", type=positive, help="start mpirun with rank 0 and K sites; not needed under one"
    )
    parser.add_argument("--dry-run", action="store_true", help="check the config, and print all of it as TOML")
    parser.add_argument("--launcher", nargs=2, help=argparse.SUPPRESS)

    parser = add(
        sweep_command, "mpifgm sweep demo protocol.name=fgm,dms --sites 2,4 --simulate --out runs/grid", STATUSES
    )
    add_config(parser, "V1,V2", "fgm,dms")
    parser.add_argument(
        "--sites", metavar="K1,K2", type=lambda text: [positive(part) for part in text.split(",")], default=[4],
        help="the numbers of sites (default: 4)",
    )  # fmt: skip
    parser.add_argument("--jobs", metavar="N", type=positive, default=1, help="runs at once (default: 1)")
    parser.add_argument("--index", metavar="I", type=int, help="run only this cell, as one task of a job array")
    parser.add_argument("--dry-run", action="store_true", help="check the grid, and list its cells")


def run_command(options: argparse.Namespace) -> int:
    """Train, or resume the run in --out."""
    from mpifgm.runtime import signals

    signals.listen()  # first, as loading torch takes seconds
    from mpifgm import config as configs
    from mpifgm.runtime.drivers import launch

    def load() -> configs.RunConfig:
        return configs.load(options.config, options.overrides)

    if options.dry_run:
        config = load()
        if options.sites:
            config.check(options.sites)
        print(config.settled().toml(), end="")
        return 0
    options.out = out_folder(options)
    launched = launch.launched_size(starts_its_own=bool(options.sites))
    ranks = launched[1] if launched else 1
    if ranks > 1 and (options.simulate or (options.sites and _ranks_for(options.sites, load()) != ranks)):
        raise Refusal(f"A launcher has started {ranks} ranks already. Drop --sites and --simulate, or the launcher.")
    if ranks == 1 and not options.sites:
        raise Refusal("A run needs a coordinator and k sites. Start it with mpirun -n k+1, or add --sites k.")

    if options.simulate:
        config = load()
        config.check(options.sites)
        if config.ranks_per_site != 1:
            raise Refusal("The simulator has one process for a site. Multiply data.batch_size by ranks_per_site.")
        from mpifgm.runtime.drivers.simulator import Simulator

        exit_status = Simulator(config, options.out, options.sites).run()
    elif ranks == 1:
        config = load()
        config.check(options.sites)
        words = ["run", options.config, *options.overrides, "--out", str(options.out)]
        exit_status = launch.launch(words, _ranks_for(options.sites, config), config.fault_tolerance)
    else:
        rank = launch.start_mpi().Get_rank()
        from mpifgm.runtime.drivers.rank import run_rank

        launcher = options.launcher and launch.Launcher(options.launcher[0], int(options.launcher[1]))
        exit_status = run_rank(load, options.out, launcher)
        if launcher or rank:
            return 0 if launcher else exit_status  # our launcher has the status, and mpirun stays quiet
    return summed_up(exit_status, options.out)


def _ranks_for(sites: int, config: "RunConfig") -> int:
    if config.ranks_per_site == "host":
        raise Refusal('With ranks_per_site = "host" the launcher places the ranks. Use mpirun or srun, and no --sites.')
    return 1 + sites * config.ranks_per_site


def sweep_command(options: argparse.Namespace) -> int:
    """Run a grid of configs; start it again to resume."""
    from mpifgm.cli import grid

    cells = grid.plan(options.config, options.overrides, options.sites)
    if options.dry_run:
        print("\n".join(f"{index}\t{cell.name}" for index, cell in enumerate(cells)))
        return 0
    return grid.run(cells, out_folder(options, "-sweep"), options.simulate, options.jobs, options.index)
