"""`mpifgm plan`, and its sentences."""

import argparse
import json
import re
from typing import Any

from rich.filesize import decimal

from mpifgm import config as configs
from mpifgm.cli.parser import PLAN_EXAMPLE, USUAL_STEPS
from mpifgm.errors import Refusal
from mpifgm.launch.options import Program, rehearsed
from mpifgm.sync.config import Task, within_budget


def plan_command(options: argparse.Namespace) -> int:
    while options.words and re.match(r"[\w.]+=", options.words[0]):  # Options may follow a key, but not a script.
        options.set.append(options.words[0])
        options = options.parse(options.words[1:], options)
    given = [options.parameters, options.step_seconds]
    if any(given) if options.words else not all(given):
        raise Refusal(f"Give either a script, or both --parameters and --step-seconds. For example: {PLAN_EXAMPLE}")
    plan = _planned(options)
    print(json.dumps(plan, indent=2) if options.json else "\n".join([*_of_time(plan), *_of_needs(plan)]))
    return 0


def _planned(options: argparse.Namespace) -> dict[str, Any]:
    config = configs.for_a_script(configs.overridden({}, dict(map(configs.parse_override, options.set))))
    config.check(sites := options.sites)
    if config.protocol.name != "fgm":
        raise Refusal("mpifgm plan knows the default protocol only. Remove protocol.name.")
    link = (config.with_keys({"sync.link": options.link}) if options.link else config).sync.link_bits
    steps = options.steps or max(1, (config.stop.batches or USUAL_STEPS * sites) // sites)
    known = {"parameters": options.parameters, "step_seconds": options.step_seconds}
    if options.words:
        known = rehearsed(Program(options.words, options.is_module, options.set, 1), sites, steps)

    from mpifgm.sync.forecast import Costs, forecast, times

    parameters, costs = known["parameters"], Costs(**{key: known[key] for key in Costs._fields if key in known})
    sync = config.sync.resolve(Task(parameters, rebalances=config.rebalances))
    sync = within_budget(sync, config.sync.budget_bytes, steps * sites, sites, parameters)
    plan = forecast(parameters, sites, costs, steps, sync, link)
    about = {"parameters": parameters, "sites": sites, "link_bits_a_second": link}
    return about | plan | times(plan, parameters, sites, costs, link)


def _of_time(plan: dict[str, Any]) -> list[str]:
    step, whole, link = plan["step_seconds"], plan["time"], plan["link_bits_a_second"]
    rows = {"mpifgm": (step["mpifgm"], whole["seconds"]), "one site": (step["one_site"], whole["one_site_seconds"])}
    rows |= {"DDP": (step["ddp"], whole["ddp_seconds"])} if link else {}
    start = f", and the script takes {_time(plan['start_seconds'])} to start" if plan["start_seconds"] else ""
    lines = [
        f"The model trains {plan['parameters']:,} parameters. A batch takes {_time(step['batch'])}{start}.",
        f"A step is a batch for each of the {plan['sites']} sites; --sites and --steps set their numbers.",
        "",
        f"{f'On {_rate(link)}' if link else '':16}{'a step':>10}{format(plan['steps'], ',') + ' steps':>18}",
        *(f"{name:16}{_time(each):>10}{_time(in_all):>18}" for name, (each, in_all) in rows.items()),
        "",
    ]
    if not link:
        lines.append("That is with a link that is fast enough. Give --link to compare with DDP on yours.")
    if (share := plan["share_that_the_link_allows"]) < 1:
        lines.append(
            f"The link allows only {share:.0%} of the bytes that training needs, so the model may need more steps."
        )
    return lines


def _of_needs(plan: dict[str, Any]) -> list[str]:
    link, at_first = (_rate(plan[f"site_link_bits_a_second{when}"]) for when in ("", "_at_first"))
    saving = f", which is {plan['saving']:,.0f} times less than DDP" if plan["sites"] > 1 else ""
    rate = plan["link_bits_a_second"]
    crossing = f", which takes {_time(8 * plan['model_bytes'] / rate)}" if rate else ""
    return [
        f"The run uses the {plan['codec']} codec, and sends {decimal(plan['bytes_total'])} in all{saving}.",
        f"A site sends {decimal(plan['message_bytes'])} every {plan['round_steps']} steps, "
        f"and up to {decimal(plan['largest_message_bytes'])} at first. Its last message has "
        f"{decimal(plan['last_message_bytes'])}.",
        f"Each site needs a link of {link}, and can use {at_first} at first.",
        f"Each site needs {decimal(plan['site_memory_bytes'])} more on its device than training alone does, "
        "divided among its ranks under FSDP.",
        f"The coordinator needs a link of {_rate(plan['coordinator_link_bits_a_second'])}, "
        f"{decimal(plan['coordinator_memory_bytes'])} of memory, and {plan['coordinator_cores']} or more cores.",
        f"Unless it is on the first site's host, the model's {decimal(plan['model_bytes'])} "
        f"also cross that site's link{crossing}.",
    ]


def _rate(bits: float) -> str:
    return f"{bits / 1e6:,.3g} Mbit/s" if bits < 1e9 else f"{bits / 1e9:,.1f} Gbit/s"


def _time(seconds: float) -> str:
    units = (("days", 86_400), ("h", 3600), ("min", 60), ("s", 1))
    unit, size = next((pair for pair in units if seconds >= 2 * pair[1]), ("ms", 0.001))
    return f"{seconds / size:,.{0 if seconds / size >= 100 else 1}f} {unit}"
