"""The commands of a run whose sites dial in."""

import argparse
import os
import stat
from pathlib import Path

from mpifgm.cli import summed_up
from mpifgm.errors import Refusal
from mpifgm.transport.invitations import Invitation, Invitations, checked_address, need_grpc

_OUTPUT = 1


def invite_command(options: argparse.Namespace) -> int:
    need_grpc()
    invitation = Invitations(options.folder).give(options.name, options.address)
    if stat.S_ISREG(os.fstat(_OUTPUT).st_mode):
        os.fchmod(_OUTPUT, 0o600)  # the shell has made the file for all to read
    print(invitation.toml(), end="")
    return 0


def serve_command(options: argparse.Namespace) -> int:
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
    if not (options.out or options.dry_run):
        raise Refusal("A site needs a folder for its logs and its model. Add --out DIR.")
    invitation = Invitation.to_dial(options.invitation, options.via)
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
    Invitations(options.folder).revoke(options.name)
    return 0
