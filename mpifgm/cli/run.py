"""`mpifgm run`."""

import argparse
from pathlib import Path

from mpifgm import config as configs
from mpifgm.cli import summed_up
from mpifgm.errors import Refusal
from mpifgm.runtime.drivers import launch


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
