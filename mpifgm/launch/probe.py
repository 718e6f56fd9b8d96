"""What a host has of all that a site needs. It is sent to the host as text, since that may lack mpifgm itself."""

import contextlib
import hashlib
import importlib.util
import json
import os
import socket
import sys
from typing import Any

ANSWER = "mpifgm-probe "


def probe(folder: str, script: str, packages: list[str], python_path: str) -> dict[str, Any]:
    found: dict[str, Any] = {"python": sys.executable}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        found["port"] = listener.getsockname()[1]
    with contextlib.suppress(OSError):
        os.chdir(folder)
        found["folder"] = True
        with open(script, "rb") as file:  # noqa: PTH123
            found["script"] = hashlib.sha256(file.read()).hexdigest()
    sys.path[:0] = [os.path.dirname(os.path.realpath(script)), folder, *python_path.split(":")]  # noqa: PTH120
    found["lacking"] = [package for package in packages if not importlib.util.find_spec(package)]
    with contextlib.suppress(ImportError):
        from mpifgm.version import VERSION

        found["version"] = VERSION
    return found


def report(*arguments: Any) -> None:
    print(ANSWER + json.dumps(probe(*arguments)))
