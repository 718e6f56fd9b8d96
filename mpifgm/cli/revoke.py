"""Withdraw an invitation. If its site is in the run, it is dropped."""

import argparse
from pathlib import Path

EXAMPLE = "mpifgm revoke runs/hub north"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="the --out folder of mpifgm serve")
    parser.add_argument("name", metavar="NAME")


def main(options: argparse.Namespace) -> int:
    from mpifgm.transport.invitations import Invitations

    Invitations(options.folder).revoke(options.name)
    return 0
