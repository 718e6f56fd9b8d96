"""Write the newest shared model of a live, stopped or finished run as safetensors."""

import argparse
from pathlib import Path

EXAMPLE = "mpifgm export runs/demo demo.safetensors"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="the --out folder of a run, or of a site")
    parser.add_argument("file", metavar="FILE", type=Path, help="the file to write")


def main(options: argparse.Namespace) -> int:
    from mpifgm.api.export import export

    export(options.folder, options.file)
    return 0
