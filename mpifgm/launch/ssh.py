"""One login to a host, which all of a job's commands and its tunnel then share."""

import contextlib
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mpifgm.errors import Refusal
from mpifgm.runtime import signals

# It stays on the terminal, where ssh may ask for a password, and must not die of the Ctrl-C that comes there.
_SSH = ("sh", "-c", 'trap "" INT; exec "$@"', "sh", "ssh", "-T")
# The forwardings of the user's own config could clash with a session that has them open already.
_NO_FORWARDING = ("-o", "ClearAllForwardings=yes")
# A link may be down for minutes, which TCP survives unless ssh gives up first.
_PATIENT = ("-o", "ConnectTimeout=20", "-o", "ServerAliveInterval=30", "-o", "ServerAliveCountMax=20")
_ANSWER_SECONDS = 20


def check_names(names: Sequence[str]) -> None:
    if not shutil.which("ssh"):
        raise Refusal("--hosts needs ssh, which is not on the PATH. Install OpenSSH's client.")
    for name in names:
        if not re.fullmatch(r"\w[\w.@:%-]*", name, re.ASCII):
            raise Refusal(f"{name!r} is no name for ssh. Write --hosts like a,b,me@c, with ports in your ssh config.")


class Host:
    """`number` is its place in `--hosts`, from 1. `scratch` is a private folder."""

    def __init__(self, name: str, number: int, scratch: Path) -> None:
        self.name, self.number, self._scratch = name, number, scratch
        self.fault = ""  # This is why the last login has failed.
        self._master: subprocess.Popen[bytes] | None = None
        self._socket: str | None = None

    @property
    def would_ask(self) -> bool:
        """Whether a passphrase or a confirmation might have let the last login in."""
        return "denied" in self.fault or "verification" in self.fault

    def log_in(self, may_ask: bool = False) -> bool:
        """A login that still works is kept, and so is the user's own ControlMaster."""
        if not (self._socket and self._answers()):
            self.close()
            settings = subprocess.run([*_SSH, "-G", self.name], capture_output=True, text=True).stdout
            self._socket = next(iter(re.findall(r"^controlpath (.+)$", settings, re.MULTILINE)), None)
            if not (self._socket and self._control("check") and self._answers()):
                return self._start_a_master(may_ask)
        return True

    def run(self, command: str, **pipes: Any) -> subprocess.CompletedProcess[bytes]:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | pipes
        if "input" not in pipes:
            pipes.setdefault("stdin", subprocess.DEVNULL)
        return subprocess.run(self.words(command), **pipes)

    def open_tunnel(self, there: str, here: str, exits: contextlib.ExitStack) -> None:
        if not self._control("forward", "-R", f"{there}:{here}"):
            raise Refusal(f"{self.name} refuses a tunnel. Set AllowTcpForwarding in its sshd_config.")
        exits.callback(self._control, "cancel", "-R", f"{there}:{here}")

    def close(self) -> None:
        master, self._master, self._socket = self._master, None, None
        if master:
            master.kill()
            master.wait()

    def words(self, command: str) -> list[str]:
        """The user's own shell there need not be a POSIX one."""
        sharing = "-S", str(self._socket), "-o", "ControlMaster=no", "-o", "BatchMode=yes"
        return [*_SSH, *sharing, *_NO_FORWARDING, *_PATIENT, self.name, f"sh -c {shlex.quote(command)}"]

    def _answers(self) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            return self._control("check") and not self.run("true", timeout=_ANSWER_SECONDS, **quiet).returncode
        return False

    def _control(self, *request: str) -> bool:
        words = [*_SSH, "-F", "none", "-S", str(self._socket), "-O", *request, self.name]
        with contextlib.suppress(subprocess.TimeoutExpired):
            return not subprocess.run(words, capture_output=True, timeout=_ANSWER_SECONDS).returncode
        return False

    def _start_a_master(self, may_ask: bool) -> bool:
        socket, log = self._scratch / str(self.number), self._scratch / f"{self.number}.log"
        socket.unlink(missing_ok=True)
        own = "-N", "-M", "-S", str(socket), "-o", "ControlPersist=no", "-o", f"BatchMode={'no' if may_ask else 'yes'}"
        with log.open("w") as said:
            words = [*_SSH, *own, *_NO_FORWARDING, *_PATIENT, self.name]
            self._master = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=said, stderr=said)
        while self._master.poll() is None and not (socket.exists() or signals.received):
            time.sleep(0.02)
        self._socket = str(socket) if socket.exists() else None
        self.fault = "" if self._socket else last_line(log.read_bytes())
        return bool(self._socket)


def last_line(said: bytes) -> str:
    return (said.decode(errors="replace").strip().splitlines() or ["it gave no answer"])[-1].strip()
