"""Run a grid of configs; start it again to resume."""

import argparse

from mpifgm.cli.arguments import add_config, out_folder, positive

EXAMPLE = "mpifgm sweep demo protocol.name=fgm,dms --sites 2,4 --simulate --out runs/grid"


def configure(parser: argparse.ArgumentParser) -> None:
    add_config(parser, "V1,V2", "fgm,dms")
    parser.add_argument(
        "--sites", metavar="K1,K2", type=lambda text: [positive(part) for part in text.split(",")], default=[4],
        help="the numbers of sites (default: 4)",
    )  # fmt: skip
    parser.add_argument("--jobs", metavar="N", type=positive, default=1, help="runs at once (default: 1)")
    parser.add_argument("--index", metavar="I", type=int, help="run only this cell, as one task of a job array")
    parser.add_argument("--dry-run", action="store_true", help="check the grid, and list its cells")


def main(options: argparse.Namespace) -> int:
    from mpifgm.cli import grid

    cells = grid.plan(options.config, options.overrides, options.sites)
    if options.dry_run:
        print("\n".join(f"{index}\t{cell.name}" for index, cell in enumerate(cells)))
        return 0
    return grid.run(cells, out_folder(options, "-sweep"), options.simulate, options.jobs, options.index)
