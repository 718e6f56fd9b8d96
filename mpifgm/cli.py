"""The command line. Each command imports what it needs, so that `--help` and reports load no MPI or torch."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from mpifgm.errors import REFUSED, Refusal
from mpifgm.version import VERSION


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, extra = parser.parse_known_args(arguments)
    if "overrides" in options and not any(word.startswith("-") for word in extra):
        options.overrides += extra  # they may come after the flags too
    elif extra:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    try:
        return options.command(options)
    except Refusal as refusal:
        print(f"mpifgm: {refusal}", file=sys.stderr)
        return REFUSED
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _run(options: argparse.Namespace) -> int:
    from mpifgm.runtime import signals

    signals.listen()  # first, as loading torch takes seconds
    from mpifgm import config as configs
    from mpifgm.runtime import launch

    def load() -> configs.RunConfig:
        return configs.load(options.config, options.overrides)

    if options.dry_run:
        config = load()
        if options.sites:
            config.check(options.sites)
        print(config.settled().toml(), end="")
        return 0
    options.out = _out(options)
    launched = launch.launched_size()
    ranks = launched[1] if launched else 1
    if ranks > 1 and (options.simulate or options.sites not in (None, ranks - 1)):
        raise Refusal(f"A launcher has started {ranks} ranks already. Drop --sites and --simulate, or the launcher.")
    if ranks == 1 and not options.sites:
        raise Refusal("A run needs a coordinator and k sites. Start it with mpirun -n k+1, or add --sites k.")

    if options.simulate:
        config = load()
        from mpifgm.runtime.simulator import Simulator

        exit_status = Simulator(config, options.out, options.sites).run()
    elif ranks == 1:
        config = load()
        config.check(options.sites)
        words = ["run", options.config, *options.overrides, "--out", str(options.out)]
        exit_status = launch.launch(words, options.sites, config.fault_tolerance)
    else:
        rank = launch.start_mpi().Get_rank()
        from mpifgm.runtime.ranks import run_rank

        launcher = options.launcher and launch.Launcher(options.launcher[0], int(options.launcher[1]))
        exit_status = run_rank(load, options.out, launcher)
        if launcher or rank:
            return 0 if launcher else exit_status  # our launcher has the status, and mpirun stays quiet
    if exit_status == 0:
        with contextlib.suppress(Refusal):  # rank 0 may have run on a host with another disk
            _summary(argparse.Namespace(folders=[options.out], form="text"))
    return exit_status


def _summary(options: argparse.Namespace) -> int:
    from mpifgm.records.reader import read_runs
    from mpifgm.report.summary import print_summaries

    print_summaries([run.summary() for run in read_runs(options.folders)], options.form)
    return 0


def _predict(options: argparse.Namespace) -> int:
    from mpifgm.runtime.trained import load, write_csv

    write_csv(load(options.folder).predict(options.data), sys.stdout)
    return 0


def _sweep(options: argparse.Namespace) -> int:
    from mpifgm import sweep

    cells = sweep.plan(options.config, options.overrides, options.sites)
    if options.dry_run:
        print("\n".join(f"{index}\t{cell.name}" for index, cell in enumerate(cells)))
        return 0
    return sweep.run(cells, _out(options, "-sweep"), options.simulate, options.jobs, options.index)


def _report(options: argparse.Namespace) -> int:
    from mpifgm.records.reader import read_runs
    from mpifgm.report.page import write_report

    for path in write_report(read_runs(options.folders), options.out):
        print(path)
    return 0


def _out(options: argparse.Namespace, suffix: str = "") -> Path:
    return options.out or Path("runs", Path(options.config).stem + suffix)


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"should be a whole number from 1, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mpifgm",
        description="Train one model on many machines while sending almost nothing.",
        epilog="Start with: mpifgm run demo --sites 4 --out runs/demo",
    )
    parser.add_argument("--version", action="version", version=f"mpifgm {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    presets = ", ".join(sorted(path.stem for path in Path(__file__).with_name("presets").glob("*.toml")))

    def add(name: str, command: object, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        sub.set_defaults(command=command)
        return sub

    statuses = "Exit status: 0 finished, 1 failed, 2 refused before training, 75 stopped with a checkpoint saved."
    run = add("run", _run, "train, or resume the run in --out", statuses)
    sweep = add("sweep", _sweep, "run a grid of configs; start it again to resume", statuses)
    for sub, value, example in ((run, "VALUE", "dms"), (sweep, "V1,V2", "fgm,dms")):
        sub.add_argument("config", metavar="CONFIG", help=f"a TOML file, or a preset: {presets}")
        sub.add_argument(
            "overrides",
            metavar=f"KEY={value}",
            nargs="*",
            default=[],
            help=f"such as protocol.name={example}",
        )
        sub.add_argument(
            "--out", metavar="DIR", type=Path, help="the folder for logs and models (default: under runs/)"
        )
        sub.add_argument("--simulate", action="store_true", help="run all ranks in one process, without MPI")
    run.add_argument("--sites", metavar="K", type=_positive, help="start mpirun with K + 1 ranks; not needed under one")
    run.add_argument("--dry-run", action="store_true", help="check the config, and print all of it as TOML")
    run.add_argument("--launcher", nargs=2, help=argparse.SUPPRESS)
    sweep.add_argument(
        "--sites", metavar="K1,K2", type=lambda text: [_positive(part) for part in text.split(",")], default=[4],
        help="the numbers of sites (default: 4)",
    )  # fmt: skip
    sweep.add_argument("--jobs", metavar="N", type=_positive, default=1, help="runs at once (default: 1)")
    sweep.add_argument("--index", metavar="I", type=int, help="run only this cell, as one task of a job array")
    sweep.add_argument("--dry-run", action="store_true", help="check the grid, and list its cells")

    summary = add("summary", _summary, "say what runs learnt, and what that cost")
    report = add("report", _report, "draw runs as one HTML page, or as PDF or PNG figures")
    for sub in (summary, report):
        sub.add_argument("folders", metavar="DIR", nargs="+", type=Path, help="the folder of a run or of a sweep")
    forms = summary.add_mutually_exclusive_group()
    for form in ("json", "csv"):
        forms.add_argument(f"--{form}", dest="form", action="store_const", const=form, help=f"print {form.upper()}")
    report.add_argument("--out", metavar="FILE", type=Path, required=True, help="ending in .html, .pdf or .png")

    predict = add("predict", _predict, "print a trained model's predictions as CSV, one row an example")
    predict.add_argument("folder", metavar="DIR", type=Path, help="a finished run")
    predict.add_argument(
        "data", metavar="DATA", type=Path, help="a table, an image, a folder of images, or an HDF5 file"
    )
    return parser
