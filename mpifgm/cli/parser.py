"""Every command and its options. The command `MODULE:NAME` is the function `NAME_command` in that module."""

import argparse
import math
import re
from pathlib import Path
from typing import Any

from mpifgm.version import VERSION

LAUNCH_EXAMPLE = "mpifgm launch --sites 4 --out runs/a train.py --epochs 3"
PLAN_EXAMPLE = "mpifgm plan --sites 4 --link 100Mbit --steps 5000 train.py --batch-size 16"
USUAL_STEPS = 10_000
_MEETING = "mpifgm finds its own way to the ranks. Leave it out, and run one command with --hosts a,b,c"
OF_TORCHRUN = {
    "nnodes": "Name the nodes with --hosts a,b,c. For a range, add --min-sites",
    **dict.fromkeys(("node-rank", "master-addr", "master-port", "local-addr"), _MEETING),
    **dict.fromkeys(("rdzv-backend", "rdzv-endpoint", "rdzv-id", "rdzv-conf"), _MEETING),
    **dict.fromkeys(("log-dir", "redirects", "tee"), "Leave it out, and redirect the command's own output"),
    **dict.fromkeys(("monitor-interval", "start-method", "role"), "Leave it out"),
}
_STATUSES = "Exit status: 0 finished, 1 failed, 2 refused before training, 75 stopped with a checkpoint saved."
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_OUT = "the folder for logs and models (default: under runs/)"
_SCRIPT = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ITS ARGUMENTS ...]"


def build() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mpifgm",
        description="Train one model on many machines while sending almost nothing.",
        epilog="Example: mpifgm run demo --sites 4 --out runs/demo",
    )
    parser.add_argument("--version", action="version", version=f"mpifgm {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for add_some in (_launch, _run_and_sweep, _results, _consortium, _check_and_plan):
        add_some(commands)
    return parser


def _add(commands: Any, command: str, summary: str, example: str, *epilog: str) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        command.partition(":")[2],
        help=summary,
        description=summary,
        epilog="\n\n".join([f"Example:\n  {example}", *epilog]),
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(command=command)
    return parser


def _launch(commands: Any) -> None:
    summary = "Run a script that is written for torchrun, with no line changed."
    parser = _add(commands, "launch:launch", summary, LAUNCH_EXAMPLE, _STATUSES)
    parser.usage, option, where = _SCRIPT, parser.add_argument, parser.add_mutually_exclusive_group()
    option("--out", metavar="DIR", type=Path, help=_OUT)
    where.add_argument("--sites", metavar="K", type=_positive, help="K sites on this host; not under mpirun or srun")
    where.add_argument("--hosts", metavar="A,B,C", help="one site on each host, started over ssh")
    where.add_argument("--invite", metavar="FILE", help="this host is one site of a run that mpifgm serve coordinates")
    option("--nproc-per-node", "--nproc_per_node", metavar="N", type=_ranks, default=1, help="a site's ranks, or gpu")
    option("--max-restarts", "--max_restarts", metavar="N", type=_natural, default=0, help="restarts after a failure")
    option("--min-sites", metavar="M", type=_positive, help="go on if this many of the hosts answer (default: all)")
    option("--copy", metavar="PATH", type=Path, action="append", default=[], help="from the first host to the others")
    option("--env", metavar="NAME[=VALUE]", action="append", default=[], help="a variable for every rank")
    option("--set", metavar="KEY=VALUE", action="append", default=[], help="a key of the config")
    option("-m", "--module", dest="is_module", action="store_true", help="run a module, as python -m does")
    option("--standalone", action="store_true", help=argparse.SUPPRESS)
    for flag in OF_TORCHRUN:
        option(*{f"--{flag}", f"--{flag.replace('-', '_')}"}, dest=flag, help=argparse.SUPPRESS)
    option("--launcher", nargs=2, help=argparse.SUPPRESS)
    option("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _run_and_sweep(commands: Any) -> None:
    presets = ", ".join(sorted(path.stem for path in Path(__file__).parent.with_name("presets").glob("*.toml")))
    example = "mpifgm run demo --sites 4 --out runs/demo"
    run = _add(commands, "run:run", "Train, or resume the run in --out.", example, _STATUSES).add_argument
    summary = "Run a grid of configs; start it again to resume."
    example = "mpifgm sweep demo protocol.name=fgm,dms --sites 2,4 --simulate --out runs/grid"
    sweep = _add(commands, "run:sweep", summary, example, _STATUSES).add_argument
    for option, value, names in ((run, "VALUE", "dms"), (sweep, "V1,V2", "fgm,dms")):
        option("config", metavar="CONFIG", help=f"a TOML file, or a preset: {presets}")
        option("overrides", metavar=f"KEY={value}", nargs="*", default=[], help=f"such as protocol.name={names}")
        option("--out", metavar="DIR", type=Path, help=_OUT)
        option("--simulate", action="store_true", help="run all ranks in one process, without MPI")
    run("--sites", metavar="K", type=_positive, help="start mpirun with rank 0 and K sites; not needed under one")
    run("--dry-run", action="store_true", help="check the config, and print all of it as TOML")
    run("--launcher", nargs=2, help=argparse.SUPPRESS)
    sweep("--sites", metavar="K1,K2", type=_positives, default=[4], help="the numbers of sites (default: 4)")
    sweep("--jobs", metavar="N", type=_positive, default=1, help="runs at once (default: 1)")
    sweep("--index", metavar="I", type=int, help="run only this cell, as one task of a job array")
    sweep("--dry-run", action="store_true", help="check the grid, and list its cells")


def _results(commands: Any) -> None:
    summary = "Show a live run, or a site of one: the batches, the loss, the time left, and the warnings in force."
    status = _add(commands, "results:status", summary, "mpifgm status runs/hub")
    summary = "Make a live run, or a site of one, save a checkpoint and end, as on a signal."
    stop = _add(commands, "results:stop", summary, "mpifgm stop runs/demo")
    summary = "Write the newest shared model of a live, stopped or finished run as safetensors."
    export = _add(commands, "results:export", summary, "mpifgm export runs/demo demo.safetensors")
    for parser in (status, stop, export):
        parser.add_argument("folder", metavar="DIR", type=Path, help="the --out folder of a run, or of a site")
    export.add_argument("file", metavar="FILE", type=Path, help="the file to write")

    table = _add(commands, "results:summary", "Say what runs learnt, and what that cost.", "mpifgm summary runs/demo")
    summary = "Draw runs as one HTML page, or as PDF or PNG figures."
    report = _add(commands, "results:report", summary, "mpifgm report runs/demo --out report.html")
    for parser in (table, report):
        parser.add_argument("folders", metavar="DIR", nargs="+", type=Path, help="the folder of a run or of a sweep")
    forms = table.add_mutually_exclusive_group()
    for form in ("json", "csv"):
        forms.add_argument(f"--{form}", dest="form", action="store_const", const=form, help=f"print {form.upper()}")
    report.add_argument("--out", metavar="FILE", type=Path, required=True, help="ending in .html, .pdf or .png")

    summary = "Print a trained model's predictions as CSV, one row an example."
    example = "mpifgm predict runs/hub new-patients.csv > predictions.csv"
    option = _add(commands, "results:predict", summary, example).add_argument
    option("folder", metavar="DIR", type=Path, help="a finished run")
    option("data", metavar="DATA", type=Path, help="a table, an image, a folder of images, or an HDF5 file")
    option("--id", metavar="COLUMN", help="a column of the table to print beside each prediction")
    option("--site", metavar="N", type=int, help="whose calibration and local layers to use")


def _consortium(commands: Any) -> None:
    summary = "Print an invitation, with which one site may dial in to the run in DIR."
    example = "mpifgm invite runs/hub north --address hub.example.org:7700 > north.invite"
    option = _add(commands, "consortium:invite", summary, example).add_argument
    option("folder", metavar="DIR", type=Path, help="the --out folder of mpifgm serve")
    option("name", metavar="NAME", help="what to call the site")
    option("--address", metavar="HOST:PORT", required=True, help="where the site reaches the coordinator")

    summary = "Coordinate sites that dial in, or resume doing so."
    example = "mpifgm serve config.toml --out runs/hub --listen 0.0.0.0:7700"
    option = _add(commands, "consortium:serve", summary, example, _STATUSES).add_argument
    words = "a TOML file or a preset, and changes to it; with no CONFIG, the sites run scripts that call join"
    option("overrides", metavar="[CONFIG] KEY=VALUE", nargs="*", default=[], help=words)
    option("--out", metavar="DIR", type=Path, required=True, help="the folder that has the invitations")
    option("--listen", metavar="HOST:PORT", required=True, help="such as 0.0.0.0:7700")
    option("--sites", metavar="K", type=_positive, help="start when K are there (default: all invited)")

    summary = "Train as a site of a run that is served elsewhere. All the ranks of one launcher are one site."
    example = "mpifgm connect north.invite data.path=north.csv --out runs/north"
    option = _add(commands, "consortium:connect", summary, example, _STATUSES).add_argument
    option("invitation", metavar="NAME.invite", type=Path, help="what mpifgm invite printed")
    words = "this site's data and privacy keys, device and threads"
    option("overrides", metavar="KEY=VALUE", nargs="*", default=[], help=words)
    option("--out", metavar="DIR", type=Path, help="for this site's logs, checkpoints and final model")
    option("--via", metavar="HOST:PORT", help="dial this in place of the invitation's address")
    option("--dry-run", action="store_true", help="print what the site would tell, and send none of it")

    summary = "Withdraw an invitation. If its site is in the run, it is dropped."
    option = _add(commands, "consortium:revoke", summary, "mpifgm revoke runs/hub north").add_argument
    option("folder", metavar="DIR", type=Path, help="the --out folder of mpifgm serve")
    option("name", metavar="NAME")


def _check_and_plan(commands: Any) -> None:
    summary = "See whether this cluster is fit to train on. Run it alone, or under mpirun or srun."
    option = _add(commands, "check:check", summary, "srun --mpi=pmix mpifgm check").add_argument
    option("--sites", metavar="K", type=_positive, help="start mpirun with K sites (default: 2)")
    option("--json", action="store_true", help="print JSON")
    option("--launcher", nargs=2, help=argparse.SUPPRESS)

    summary = "Say how long a run would take, and what link, memory and coordinator it would need."
    caution = "A script really runs, for about ten batches, and is then killed."
    option = (parser := _add(commands, "plan:plan", summary, PLAN_EXAMPLE, caution)).add_argument
    parser.usage = f"{_SCRIPT}\n       %(prog)s [OPTIONS] --parameters N --step-seconds S [KEY=VALUE ...]"
    option("--sites", metavar="K", type=_positive, default=2, help="(default: 2)")
    option("--link", metavar="RATE", help="each site's link, such as 100Mbit")
    option("--steps", metavar="N", type=_positive, help=f"each site's batches (default: {USUAL_STEPS:,})")
    option("--parameters", metavar="N", type=_count, help="trained ones, such as 124M or 7B")
    option("--step-seconds", metavar="S", type=_seconds, help="one batch's time at a site")
    option("--set", metavar="KEY=VALUE", action="append", default=[], help="such as sync.saving=1000")
    option("--json", action="store_true", help="print JSON")
    option("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    option("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(parse=parser.parse_args)


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"should be a whole number from 1, not {text!r}")
    return int(text)


def _positives(text: str) -> list[int]:
    return [_positive(part) for part in text.split(",")]


def _ranks(text: str) -> int | str:
    return text if text == "gpu" else _positive(text)


def _natural(text: str) -> int:
    return 0 if text == "0" else _positive(text)


def _count(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d\d?)?) ?([kmbgt]?)", text.strip().lower().replace("_", ""))
    if not match or not 1 <= (count := float(match[1]) * _SUFFIXES[match[2]]) <= 1e13:
        raise argparse.ArgumentTypeError(f"should be a number up to 10T, such as 124M or 7B, not {text!r}")
    return round(count)


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+(e-?\d+)?", text.strip()) or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"should be seconds above 0, such as 0.25, not {text!r}")
    return float(text)
