"""`mpifgm check`, and its table."""

import argparse
import json
from typing import Any

from rich.console import Console
from rich.table import Table

from mpifgm.errors import FAILED, FINISHED, Refusal
from mpifgm.runtime.drivers import launch


def check_command(options: argparse.Namespace) -> int:
    if (launched := launch.launched_ranks(starts_its_own=bool(options.sites))) == 1:
        return launch.launch(["check", "--json"] if options.json else ["check"], 1 + (options.sites or 2), False)
    if options.sites and options.sites + 1 != launched:
        raise Refusal(f"A launcher has started {launched} ranks already. Drop --sites, or the launcher.")
    launch.start_mpi()
    from mpifgm.runtime.drivers import checkup

    if not (report := checkup.check()):
        return FINISHED
    if options.json:
        print(json.dumps(report | {"ok": not report["problems"]}, indent=2), flush=True)
    else:
        _show(report)
    status = FAILED if report["problems"] else FINISHED
    if options.launcher:  # Our launcher takes the status, so that mpirun stays quiet.
        launch.Launcher(options.launcher[0], int(options.launcher[1])).report(status)
        return FINISHED
    return status


def _show(report: dict[str, Any]) -> None:
    table = Table("rank", "host", "cores", "device", "link", "round trip", "torch", box=None, pad_edge=False)
    for rank in report["ranks"]:
        link = ["-", "-"]
        if rank["rank"]:
            link = [f"{rank['bits_a_second'] / 1e6:,.0f} Mbit/s", f"{1000 * rank['round_trip_seconds']:.2f} ms"]
        device = f"{rank['device']} ({rank['gpu']}, {rank['uuid'][:8]})" if rank["gpu"] else rank["device"]
        table.add_row(str(rank["rank"]), rank["host"], str(rank["cores"]), device, *link, rank["torch"])
    console = Console(width=200, markup=False, color_system=None, soft_wrap=True)
    console.print(f"mpifgm {report['ranks'][0]['mpifgm']} on {report['mpi']}", table, sep="\n")
    for codec in report["codecs"]:
        if not codec["fault"]:
            console.print(f"The {codec['codec']} codec trains to {codec['accuracy']:.0%}, and all copies agree.")
    console.print("\n".join(f"Problem: {problem}" for problem in report["problems"]) or "All is well.")
