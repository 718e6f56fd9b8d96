"""`--hosts`: a site on each host, started over ssh. The coordinator runs here, and is reached through ssh's tunnels.

Each `Host` has one login, which all of a job's commands and its tunnel share.
"""

import ast
import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mpifgm import config as configs
from mpifgm.errors import FAILED, FINISHED, INTERRUPTED, REFUSED, Refusal
from mpifgm.launch import options, probe
from mpifgm.launch.options import Program
from mpifgm.records import live
from mpifgm.records.live import next_attempt, say
from mpifgm.runtime import signals
from mpifgm.runtime.signals import Process, Supervisor
from mpifgm.transport.invitations import VIA_VARIABLE, Invitations, need_grpc
from mpifgm.version import VERSION

_OURS = ("mpifgm", "torch", "grpc", "cryptography")
_RETRY_SECONDS = 2.0
# It stays on the terminal, where ssh may ask for a password, and must not die of the Ctrl-C that comes there.
_SSH = ("sh", "-c", 'trap "" INT; exec "$@"', "sh", "ssh", "-T")
# The forwardings of the user's own config could clash with a session that has them open already.
_NO_FORWARDING = ("-o", "ClearAllForwardings=yes")
# A link may be down for minutes, which TCP survives unless ssh gives up first.
_PATIENT = ("-o", "ConnectTimeout=20", "-o", "ServerAliveInterval=30", "-o", "ServerAliveCountMax=20")
_ANSWER_SECONDS = 20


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


class Hosts(contextlib.ExitStack):
    """A start needs `least` of them, and first gives them the first one's `copies`."""

    def __init__(self, program: Program, out: Path, names: Sequence[str], least: int, copies: Sequence[Path]) -> None:
        super().__init__()
        need_grpc()
        check_names(names)
        self._program, self._out, self._least, self._copies = program, out, least, copies
        # A socket's path must be short, which that of TMPDIR need not be.
        self._scratch = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self._hosts = [Host(name, number, self._scratch) for number, name in enumerate(names, 1)]
        for host in self._hosts:
            self.callback(host.close)
        self._has_started = False

    def start(self, variables: Mapping[str, str]) -> int:
        """Runs the script once, on the hosts that answer."""
        next_attempt(self._out, -1)  # It refuses a folder that is in use, whose invitations must stay.
        hosts = self._those_that_answer()
        if signals.received:
            return INTERRUPTED
        self._has_started = True
        self._copy(hosts)
        with contextlib.ExitStack() as exits:
            return self._run(hosts, variables, exits)

    def _those_that_answer(self) -> list[Host]:
        """After a failure, a host may be booting, so too few are waited for as long as a silent site would be."""
        patience = configs.for_a_script(self._program.table()).site_timeout if self._has_started else 0.0
        deadline, first = time.monotonic() + patience, self._hosts[0]
        while True:
            with ThreadPoolExecutor(len(self._hosts)) as pool:
                answers = list(pool.map(Host.log_in, self._hosts))
            # Prompts would collide on the terminal, so those logins take turns.
            asking = [] if self._has_started else [host for host in self._hosts if host.would_ask]
            pairs = zip(self._hosts, answers, strict=True)
            hosts = [host for host, answer in pairs if answer or (host in asking and host.log_in(may_ask=True))]
            absent = [host for host in self._hosts if host not in hosts]
            are_enough = len(hosts) >= self._least and (first in hosts or not self._copies)
            if are_enough or signals.received or time.monotonic() >= deadline:
                break
            self._wait_for(absent)
        if first in absent and self._has_started:
            say(
                f"{first.name} is lost, and the script's rank 0 saved there. What is left is the shared model in "
                f"{self._out}, and whatever the other hosts were copied at the last start"
            )
        if not (are_enough or signals.received):
            remedy = "It has the files to --copy" if len(hosts) >= self._least else "Or lower --min-sites"
            raise Refusal(
                f"Cannot run Python on {absent[0].name} ({absent[0].fault}). Check that this works: ssh "
                f"{absent[0].name} python3 -V. {remedy}."
            )
        for host in absent if are_enough else ():
            say(f"going on without {host.name} ({host.fault})")
        return hosts

    def _wait_for(self, absent: Sequence[Host]) -> None:
        doing = f"the restart waits for {', '.join(host.name for host in absent)}"
        if (live.read_status(self._out) or {}).get("doing") != doing:
            say(doing)
        live.write_status(self._out, {"doing": doing, "sites": []})
        self.callback(live.remove_status, self._out)
        time.sleep(_RETRY_SECONDS)
        signals.look_for_a_stop(self._out)

    def _copy(self, hosts: Sequence[Host]) -> None:
        """Files that only another host has stay there. The run's own folder has its keys, and is never copied."""
        for path in self._copies:
            name, own = (shlex.quote(os.path.relpath(each, "/")) for each in (path, self._out))
            with tempfile.TemporaryFile() as archive:
                packing = f"cd / && if test -e {name}; then tar -cf - --exclude={own} -- {name}; fi"
                results = [(hosts[0], hosts[0].run(packing, stdout=archive))]
                for host in hosts[1:] if os.fstat(archive.fileno()).st_size else ():
                    os.lseek(archive.fileno(), 0, os.SEEK_SET)
                    unpacking = f"mkdir -p {shlex.quote(str(Path.cwd()))} && cd / && tar -xf - -- {name}"
                    results.append((host, host.run(unpacking, stdin=archive)))
            for host, done in results:
                if done.returncode:
                    raise Refusal(f"Cannot copy {path} at {host.name} ({last_line(done.stderr)}). Mend that there.")

    def _run(self, hosts: Sequence[Host], variables: Mapping[str, str], exits: contextlib.ExitStack) -> int:
        from mpifgm.runtime.drivers import dial

        with ThreadPoolExecutor(len(hosts)) as pool:
            found = list(pool.map(lambda host: _probe(host, self._program, variables), hosts))
        address, sites = f"127.0.0.1:{options.free_port()}", dict[Host, Process]()
        invitations = _invite(self._out, [host.name for host in hosts], address)
        supervisor = exits.enter_context(Supervisor())  # The coordinator passes a signal on to the scripts.
        supervisor.on_second_interrupt = self._exit_at_once
        for host, facts, invitation in zip(hosts, found, invitations, strict=True):
            host.open_tunnel(tunnel := f"127.0.0.1:{facts['port']}", address, exits)
            words = [facts["python"], "-m", "mpifgm"]
            words += self._program.command(self._out / f"site-{host.number}", "--invite", options.FROM_THE_INPUT)
            own = {**variables, VIA_VARIABLE: tunnel, "no_grpc_proxy": "127.0.0.1"}
            sites[host] = _start(supervisor, host, words, json.dumps([invitation, own]))
        exit_status = dial.serve(None, self._program.overrides(), self._out, address, len(hosts), lambda: _gone(sites))
        deadline = time.monotonic() + signals.GRACE_SECONDS
        for process in sites.values():  # A script's last act may be long, such as an upload.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(None if exit_status == FINISHED else max(0.0, deadline - time.monotonic()))
        was_refused = REFUSED in [each.returncode for each in sites.values()]
        return REFUSED if exit_status == FAILED and was_refused else exit_status

    def _exit_at_once(self) -> None:
        self.close()
        os._exit(INTERRUPTED)


def _probe(host: Host, program: Program, variables: Mapping[str, str]) -> dict[str, Any]:
    """The host must have what this one has, in the same places."""
    folder, script = str(Path.cwd()), "" if program.is_module else program.words[0]
    wanted = [*_OURS, *_imports(program)]
    here = probe.probe(folder, script, wanted, "")
    wanted = [package for package in wanted if package not in here["lacking"]]
    python = f"$(command -v {shlex.quote(sys.executable)} || echo python3)"
    call = f"report(*{[folder, script, wanted, variables.get('PYTHONPATH', '')]!r})"
    done = host.run(f'exec "{python}" -', input=Path(probe.__file__).read_bytes() + call.encode())
    if probe.ANSWER.encode() not in done.stdout:
        cause = last_line(done.stderr)
        raise Refusal(f"Cannot run Python on {host.name} ({cause}). Check that this works: ssh {host.name} python3 -V")
    there = json.loads(done.stdout.partition(probe.ANSWER.encode())[2].splitlines()[0])
    if "folder" not in there:
        raise Refusal(f"{host.name} lacks the folder {folder}, in which the script is to run. Give --copy the script.")
    if there.get("script") != here.get("script"):
        has = "has another version of" if "script" in there else "lacks"
        raise Refusal(f"{host.name} {has} the script {Path(script).resolve()}. Copy it there, or give it to --copy.")
    if there["lacking"]:
        raise Refusal(f"{host.name} lacks {', '.join(there['lacking'])}, under {there['python']}. Install that there.")
    if (version := there.get("version")) != VERSION:
        raise Refusal(f"{host.name} has mpifgm {version}, and this host {VERSION}. Install the same release.")
    return there


def _imports(program: Program) -> list[str]:
    """The packages that the script's own text names."""
    if program.is_module:
        return [program.words[0].partition(".")[0]]
    try:
        nodes = list(ast.walk(ast.parse(Path(program.words[0]).read_bytes())))
    except SyntaxError as error:
        raise Refusal(f"{program.words[0]} is not Python ({error}). Mend it, or name another script.") from error
    optional = {id(inner) for node in nodes if isinstance(node, ast.Try) for inner in ast.walk(node)}
    nodes = [node for node in nodes if id(node) not in optional]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    return sorted({name.partition(".")[0] for name in names} - sys.stdlib_module_names - set(_OURS))


def _invite(out: Path, hosts: Sequence[str], address: str) -> list[str]:
    """Each start has invitations of its own, so that no rank of an earlier one can come back."""
    invitations = Invitations(out)
    invitations.forget_all()
    names = [re.sub(r"[^\w.@-]", "-", host)[:56] for host in hosts]
    folded = [name.casefold() for name in names]
    names = [f"{name}-{n}" if folded.count(name.casefold()) > 1 else name for n, name in enumerate(names, 1)]
    return [invitations.give(name, address).toml() for name in names]


def _start(supervisor: Supervisor, host: Host, words: Sequence[str], secrets: str) -> Process:
    """The secrets go through standard input, as anyone on a host can read a command line."""
    command = host.words(f"cd {shlex.quote(str(Path.cwd()))} && exec {shlex.join(words)}")
    process = supervisor.start(command, stdin=subprocess.PIPE)
    assert process.stdin
    with contextlib.suppress(BrokenPipeError):
        process.stdin.write(f"{secrets}\n".encode())
        process.stdin.flush()
    return process


def _gone(sites: Mapping[Host, Process]) -> str | None:
    ended = ((host, process.poll()) for host, process in sites.items())
    return next((f"the site on {host.name} has ended with status {code}" for host, code in ended if code), None)


def check_names(names: Sequence[str]) -> None:
    if not shutil.which("ssh"):
        raise Refusal("--hosts needs ssh, which is not on the PATH. Install OpenSSH's client.")
    for name in names:
        if not re.fullmatch(r"\w[\w.@:%-]*", name, re.ASCII):
            raise Refusal(f"{name!r} is no name for ssh. Write --hosts like a,b,me@c, with ports in your ssh config.")


def last_line(said: bytes) -> str:
    return (said.decode(errors="replace").strip().splitlines() or ["it gave no answer"])[-1].strip()
