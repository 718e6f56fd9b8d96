"""Train as a site of a run that is served elsewhere. All the ranks of one launcher are one site."""

import argparse
from pathlib import Path

from mpifgm.cli.arguments import STATUSES


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = STATUSES
    parser.add_argument("invitation", metavar="NAME.invite", type=Path, help="what mpifgm invite printed")
    parser.add_argument(
        "overrides", metavar="KEY=VALUE", nargs="*", default=[], help="this site's data keys, device and threads"
    )
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="for this site's logs and checkpoints")


def main(options: argparse.Namespace) -> int:
    from mpifgm.runtime import signals
    from mpifgm.transport.invitations import Invitation, need_grpc

    signals.listen()
    need_grpc()
    invitation = Invitation.read(options.invitation)
    from mpifgm import config as configs
    from mpifgm.runtime.drivers import dial
    from mpifgm.runtime.site.dialling.consent import check_own_keys

    check_own_keys(own := dict(map(configs.parse_override, options.overrides)))
    return dial.connect(invitation, own, options.out)
