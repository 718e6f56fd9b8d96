"""The commands of a run whose sites dial in."""

import argparse
import os
import stat
from pathlib import Path

from mpifgm.cli.arguments import STATUSES, AddCommand, positive, summed_up
from mpifgm.errors import Refusal

_OUTPUT = 1


def configure(add: AddCommand) -> None:
    parser = add(invite_command, "mpifgm invite runs/hub north --address hub.example.org:7700 > north.invite")
    parser.add_argument("folder", metavar="DIR", type=Path, help="the --out folder of mpifgm serve")
    parser.add_argument("name", metavar="NAME", help="what to call the site")
    parser.add_argument("--address", metavar="HOST:PORT", required=True, help="where the site reaches the coordinator")

    parser = add(serve_command, "mpifgm serve config.toml --out runs/hub --listen 0.0.0.0:7700", STATUSES)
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

    parser = add(connect_command, "mpifgm connect north.invite data.path=north.csv --out runs/north", STATUSES)
    parser.add_argument("invitation", metavar="NAME.invite", type=Path, help="what mpifgm invite printed")
    parser.add_argument(
        "overrides",
        metavar="KEY=VALUE",
        nargs="*",
        default=[],
        help="this site's data and privacy keys, device and threads",
    )
    parser.add_argument("--out", metavar="DIR", type=Path, help="for this site's logs, checkpoints and final model")
    parser.add_argument("--via", metavar="HOST:PORT", help="dial this in place of the invitation's address")
    parser.add_argument("--dry-run", action="store_true", help="print what the site would tell, and send none of it")

    parser = add(revoke_command, "mpifgm revoke runs/hub north")
    parser.add_argument("folder", metavar="DIR", type=Path, help="the --out folder of mpifgm serve")
    parser.add_argument("name", metavar="NAME")


def invite_command(options: argparse.Namespace) -> int:
    """Print an invitation, with which one site may dial in to the run in DIR."""
    from mpifgm.transport.invitations import Invitations, need_grpc

    need_grpc()
    invitation = Invitations(options.folder).give(options.name, options.address)
    if stat.S_ISREG(os.fstat(_OUTPUT).st_mode):
        os.fchmod(_OUTPUT, 0o600)  # the shell has made the file for all to read
    print(invitation.toml(), end="")
    return 0


def serve_command(options: argparse.Namespace) -> int:
    """Coordinate sites that dial in, or resume doing so."""
    from mpifgm.runtime import signals
    from mpifgm.transport.invitations import checked_address, need_grpc

    signals.listen()
    need_grpc()
    address, words = checked_address(options.listen), options.overrides
    from mpifgm import config as configs
    from mpifgm.data.config import FILES, SITE_MARK
    from mpifgm.runtime.coordinator.roster import check_servable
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
    return summed_up(exit_status, options.out)


def connect_command(options: argparse.Namespace) -> int:
    """Train as a site of a run that is served elsewhere. All the ranks of one launcher are one site."""
    from mpifgm.runtime import signals
    from mpifgm.transport.invitations import VIA_VARIABLE, Invitation, need_grpc

    signals.listen()
    need_grpc()
    if not (options.out or options.dry_run):
        raise Refusal("A site needs a folder for its logs and its model. Add --out DIR.")
    invitation = Invitation.read(options.invitation).via(options.via or os.environ.get(VIA_VARIABLE))
    from mpifgm import config as configs
    from mpifgm.runtime.drivers import dial, launch
    from mpifgm.runtime.site.consent import check_own_keys

    check_own_keys(own := dict(map(configs.parse_override, options.overrides)))
    if options.dry_run:
        return dial.dry_run(invitation, own, options.out)
    exit_status = dial.connect(invitation, own, options.out)
    is_a_follower = launch.launched_rank() or int(os.environ.get("RANK", 0))
    return exit_status if is_a_follower else summed_up(exit_status, options.out)


def revoke_command(options: argparse.Namespace) -> int:
    """Withdraw an invitation. If its site is in the run, it is dropped."""
    from mpifgm.transport.invitations import Invitations

    Invitations(options.folder).revoke(options.name)
    return 0
