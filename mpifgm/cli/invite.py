"""Print an invitation, with which one site may dial in to the run in DIR."""

import argparse
import os
import stat
from pathlib import Path

_OUTPUT = 1

EXAMPLE = "mpifgm invite runs/hub north --address hub.example.org:7700 > north.invite"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="the --out folder of mpifgm serve")
    parser.add_argument("name", metavar="NAME", help="what to call the site")
    parser.add_argument("--address", metavar="HOST:PORT", required=True, help="where the site reaches the coordinator")


def main(options: argparse.Namespace) -> int:
    from mpifgm.transport.invitations import Invitations, need_grpc

    need_grpc()
    invitation = Invitations(options.folder).give(options.name, options.address)
    if stat.S_ISREG(os.fstat(_OUTPUT).st_mode):
        os.fchmod(_OUTPUT, 0o600)  # the shell has made the file for all to read
    print(invitation.toml(), end="")
    return 0
