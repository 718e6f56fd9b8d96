"""Coordinate sites that dial in, or resume doing so."""

import argparse
import contextlib
from pathlib import Path

from mpifgm.cli import summary
from mpifgm.cli.arguments import STATUSES, positive
from mpifgm.errors import Refusal

EXAMPLE = "mpifgm serve config.toml --out runs/hub --listen 0.0.0.0:7700"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = STATUSES
    parser.add_argument(
        "overrides",
        metavar="[CONFIG] KEY=VALUE",
        nargs="*",
        default=[],
        help="a TOML file or a preset, and changes to it; with no CONFIG, the sites run scripts that call join",
    )
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="the folder that has the invitations")
    parser.add_argument("--listen", metavar="HOST:PORT", required=True, help="such as 0.0.0.0:7700")
    parser.add_argument("--sites", metavar="K", type=positive, help="start when K are there (default: all invited)")


def main(options: argparse.Namespace) -> int:
    from mpifgm.runtime import signals
    from mpifgm.transport.invitations import checked_address, need_grpc

    signals.listen()
    need_grpc()
    address, words = checked_address(options.listen), options.overrides
    from mpifgm import config as configs
    from mpifgm.data.config import FILES, SITE_MARK
    from mpifgm.runtime.coordinator.invited import check_servable
    from mpifgm.runtime.drivers import dial

    source = words.pop(0) if words and ("=" not in words[0] or Path(words[0]).is_file()) else None
    overrides = dict(map(configs.parse_override, words))
    if source:
        data = configs.overridden(configs.read(source), overrides).get("data")
        at_the_sites = isinstance(data, dict) and str(data.get("name")).lower() in FILES and "path" not in data
        config = configs.load(source, [*words, f"data.path={SITE_MARK}"] if at_the_sites else words)
    else:
        if key := next((key for key in overrides if key.startswith(("data.", "model.", "optimizer."))), None):
            raise Refusal(f"With no CONFIG the sites run scripts, and {key} is their business. Remove it.")
        config = configs.validate(configs.overridden({}, overrides))
    check_servable(config)
    exit_status = dial.serve(config if source else None, overrides, options.out, address, options.sites)
    if exit_status == 0:
        with contextlib.suppress(Refusal):
            summary.main(argparse.Namespace(folders=[options.out], form="text"))
    return exit_status
