"""Train as a site of a run that is served elsewhere. All the ranks of one launcher are one site."""

import argparse
import contextlib
import os
from pathlib import Path

from mpifgm.cli import summary
from mpifgm.cli.arguments import STATUSES
from mpifgm.errors import Refusal

EXAMPLE = "mpifgm connect north.invite data.path=north.csv --out runs/north"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = STATUSES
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


def main(options: argparse.Namespace) -> int:
    from mpifgm.runtime import signals
    from mpifgm.transport.invitations import VIA_VARIABLE, Invitation, need_grpc

    signals.listen()
    need_grpc()
    if not (options.out or options.dry_run):
        raise Refusal("A site needs a folder for its logs and its model. Add --out DIR.")
    invitation = Invitation.read(options.invitation).via(options.via or os.environ.get(VIA_VARIABLE))
    from mpifgm import config as configs
    from mpifgm.runtime.drivers import dial, launch
    from mpifgm.runtime.site.dialling.consent import check_own_keys

    check_own_keys(own := dict(map(configs.parse_override, options.overrides)))
    if options.dry_run:
        return dial.dry_run(invitation, own, options.out)
    exit_status = dial.connect(invitation, own, options.out)
    if exit_status == 0 and not (launch.launched_rank() or int(os.environ.get("RANK", 0))):
        with contextlib.suppress(Refusal):
            summary.main(argparse.Namespace(folders=[options.out], form="text"))
    return exit_status
