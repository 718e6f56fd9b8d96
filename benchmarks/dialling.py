"""A coordinator and sites that dial in, as processes that start at once: they are forked with torch loaded."""

import contextlib
import json
import multiprocessing
import os
import socket
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path

import mpifgm
from mpifgm import cli
from mpifgm.transport.invitations import Invitations

FORKS = multiprocessing.get_context("forkserver")
LIBRARIES = "torch._dynamo sklearn.datasets sklearn.metrics pandas grpc cryptography.x509 safetensors.numpy"
FORKS.set_forkserver_preload([*LIBRARIES.split(), "mpifgm.api.site", "mpifgm.runtime.drivers.dial", "mpifgm.cli"])
PATIENCE = 300


class Cluster(contextlib.ExitStack):
    def __init__(self, root: Path, sites: int) -> None:
        super().__init__()
        self.root, self.out = root, root / "run"
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        for site in range(1, sites + 1):
            (root / f"{site}.invite").write_text(Invitations(self.out).give(str(site), self.address).toml())

    def start(self, name: object, function: Callable[..., object], *arguments: object, **variables: str) -> BaseProcess:
        process = FORKS.Process(target=_run, args=(self.root, name, variables, function, arguments))
        process.start()
        self.callback(process.kill)
        return process

    def serve(self, words: str) -> BaseProcess:
        return self.start("serve", cli.main, f"serve {words} --out run --listen {self.address}".split())

    def connect(self, site: int, words: str = "") -> BaseProcess:
        return self.start(site, cli.main, f"connect {site}.invite threads=1 {words} --out {site}".split())

    def batches(self) -> int:
        with contextlib.suppress(OSError):
            return sum(site["batches"] for site in json.loads((self.out / "status.json").read_text())["sites"])
        return 0

    def said(self, name: object = "serve") -> str:
        return (self.root / f"{name}.said").read_text()

    def finish(self, *processes: BaseProcess, patience: float = PATIENCE) -> mpifgm.Run:
        for process in processes:
            process.join(patience)
            assert process.exitcode == 0, f"status {process.exitcode}; the coordinator said: {self.said()[-1500:]}"
        return mpifgm.Run(self.out)


def _run(root: Path, name: object, variables: dict[str, str], function: Callable[..., int], arguments: tuple) -> None:
    os.chdir(root)
    os.environ.update(variables)
    with Path(f"{name}.said").open("a") as said:
        for stream in (1, 2):
            os.dup2(said.fileno(), stream)
    sys.exit(function(*arguments))
