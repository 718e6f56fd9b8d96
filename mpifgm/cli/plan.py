"""Say what link, memory and coordinator a run would need. Nothing is trained."""

import argparse
import json
import math
import re

from mpifgm.cli.arguments import positive
from mpifgm.errors import Refusal

EXAMPLE = "mpifgm plan --parameters 1B --sites 8 --step-seconds 1"
_USUAL_STEPS = 10_000
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--parameters", metavar="N", type=_count, required=True, help="trained ones, such as 124M or 7B"
    )
    parser.add_argument("--sites", metavar="K", type=positive, required=True)
    parser.add_argument("--step-seconds", metavar="S", type=_seconds, required=True, help="one batch's time at a site")
    parser.add_argument(
        "overrides", metavar="KEY=VALUE", nargs="*", default=[], help="such as sync.saving=1000 or stop.batches=80000"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(options: argparse.Namespace) -> int:
    from rich.filesize import decimal

    from mpifgm import config as configs
    from mpifgm.sync.config import Task
    from mpifgm.sync.forecast import forecast
    from mpifgm.sync.rate import within_budget

    config = configs.for_a_script(configs.overridden({}, dict(map(configs.parse_override, options.overrides))))
    config.check(options.sites)
    if config.protocol.name != "fgm":
        raise Refusal("mpifgm plan knows the default protocol only. Remove protocol.name.")
    steps = max(1, (config.stop.batches or _USUAL_STEPS * options.sites) // options.sites)
    sync = config.sync.resolve(Task(options.parameters, rebalances=config.rebalances))
    sync = within_budget(sync, config.sync.budget_bytes, steps * options.sites, options.sites, options.parameters)
    plan = forecast(options.parameters, options.sites, options.step_seconds, steps, sync, config.sync.link_bits)
    if options.json:
        print(json.dumps(plan, indent=2))
        return 0
    link, at_first, hub = (
        f"{plan[key] / 1e6:,.3g} Mbit/s" if plan[key] < 1e9 else f"{plan[key] / 1e9:,.1f} Gbit/s"
        for key in ("site_link_bits_a_second", "site_link_bits_a_second_at_first", "coordinator_link_bits_a_second")
    )
    saving = f", which is {plan['saving']:,.0f} times less than DDP" if options.sites > 1 else ""
    print(
        f"The run takes {steps:,} steps at each site; stop.batches sets that, counting all sites.\n"
        f"It uses the {plan['codec']} codec, and sends {decimal(plan['bytes_total'])} in all{saving}.\n"
        f"A site sends {decimal(plan['message_bytes'])} every {plan['round_steps']} steps, "
        f"and up to {decimal(plan['largest_message_bytes'])} at first.\n"
        f"Each site needs a link of {link}, and can use {at_first} at first.\n"
        f"Each site needs {decimal(plan['site_memory_bytes'])} more on its device than training alone does, "
        "divided among its ranks under FSDP.\n"
        f"The coordinator needs a link of {hub}, {decimal(plan['coordinator_memory_bytes'])} of memory, "
        f"and {plan['coordinator_cores']} or more cores."
    )
    return 0


def _count(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d\d?)?) ?([kmbgt]?)", text.strip().lower().replace("_", ""))
    if not match or not 1 <= (count := float(match[1]) * _SUFFIXES[match[2]]) <= 1e13:
        raise argparse.ArgumentTypeError(f"should be a number up to 10T, such as 124M or 7B, not {text!r}")
    return round(count)


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+(e-?\d+)?", text.strip()) or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"should be seconds above 0, such as 0.25, not {text!r}")
    return float(text)
