"""`--hosts`: a site on each host, started over ssh. The coordinator runs here, and is reached through ssh's tunnels."""

import ast
import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mpifgm.errors import FAILED, FINISHED, INTERRUPTED, REFUSED, Refusal
from mpifgm.launch import probe, site
from mpifgm.launch.options import Program
from mpifgm.runtime import signals
from mpifgm.transport.invitations import VIA_VARIABLE, Invitations, need_grpc
from mpifgm.version import VERSION

# A link may be down for minutes, which TCP survives unless ssh gives up first.
_SSH = ("ssh", "-T", "-o", "ConnectTimeout=20", "-o", "ServerAliveInterval=30", "-o", "ServerAliveCountMax=20")
_OURS = ("mpifgm", "torch", "grpc", "cryptography")
_LINGER_SECONDS = 10.0


def run_on_hosts(program: Program, out: Path, hosts: Sequence[str]) -> int:
    need_grpc()
    _check_names(hosts)
    with ThreadPoolExecutor(len(hosts)) as pool:
        found = list(pool.map(lambda host: _look_at(host, program), hosts))
    from mpifgm.records.claim import next_attempt
    from mpifgm.runtime.drivers import dial

    next_attempt(out, -1)  # It refuses a folder that is in use, whose invitations must stay.
    address = f"127.0.0.1:{site.free_port()}"
    invitations = _invite(out, hosts, address)
    sites = [
        _start(host, facts, program, out / f"site-{number}", address, invitation)
        for number, (host, facts, invitation) in enumerate(zip(hosts, found, invitations, strict=True), 1)
    ]
    _stop_on_signals(sites)
    try:
        exit_status = dial.serve(None, program.overrides(), out, address, len(hosts), lambda: _gone(hosts, sites))
        for process in sites:  # A script's last act may be long, such as an upload.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(None if exit_status == FINISHED else _LINGER_SECONDS)
    finally:
        _hang_up(sites)
    return REFUSED if exit_status == FAILED and REFUSED in [each.returncode for each in sites] else exit_status


def _check_names(hosts: Sequence[str]) -> None:
    if not shutil.which("ssh"):
        raise Refusal("--hosts needs ssh, which is not on the PATH. Install OpenSSH's client.")
    for host in hosts:
        if not re.fullmatch(r"\w[\w.@:%-]*", host, re.ASCII):
            raise Refusal(f"{host!r} is no name for ssh. Write --hosts like a,b,me@c, with ports in your ssh config.")


def _look_at(host: str, program: Program) -> dict[str, Any]:
    """The host must have what this one has, in the same places."""
    folder, script = str(Path.cwd()), "" if program.is_module else program.words[0]
    wanted = [*_OURS, *_imports(program)]
    here = probe.probe(folder, script, wanted)
    wanted = [package for package in wanted if package not in here["lacking"]]
    python = f"$(command -v {shlex.quote(sys.executable)} || echo python3)"
    command = f'exec "{python}" - {shlex.quote(json.dumps([folder, script, wanted]))}'
    source = Path(probe.__file__).read_text("utf-8")
    done = subprocess.run([*_SSH, host, _in_a_shell(command)], input=source, capture_output=True, text=True)
    if probe.ANSWER not in done.stdout:
        cause = (done.stderr.strip().splitlines() or ["it gave no answer"])[-1].strip()
        raise Refusal(f"Cannot run Python on {host} ({cause}). Check that this works: ssh {host} python3 -V")
    there = json.loads(done.stdout.partition(probe.ANSWER)[2].splitlines()[0])
    if "folder" not in there:
        raise Refusal(f"{host} lacks the folder {folder}, in which the script is to run. Copy it there.")
    if there.get("script") != here.get("script"):
        has = "has another version of" if "script" in there else "lacks"
        raise Refusal(f"{host} {has} the script {Path(script).resolve()}. Copy it there.")
    if there["lacking"]:
        raise Refusal(f"{host} lacks {', '.join(there['lacking'])}, under {there['python']}. Install that there.")
    if there.get("version") != VERSION:
        raise Refusal(f"{host} has mpifgm {there.get('version')}, and this host {VERSION}. Install the same release.")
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
    is_twice = [[other.casefold() for other in names].count(name.casefold()) > 1 for name in names]
    names = [
        f"{name}-{number}" if twice else name
        for number, (name, twice) in enumerate(zip(names, is_twice, strict=True), 1)
    ]
    return [invitations.give(name, address).toml() for name in names]


def _start(
    host: str, facts: dict[str, Any], program: Program, out: Path, address: str, invitation: str
) -> subprocess.Popen[bytes]:
    tunnel = f"127.0.0.1:{facts['port']}"
    words = ["env", f"{VIA_VARIABLE}={tunnel}", "no_grpc_proxy=127.0.0.1", facts["python"], "-m", "mpifgm"]
    words += program.command(out, "--invite", site.FROM_THE_INPUT)
    command = f"cd {shlex.quote(str(Path.cwd()))} && exec {shlex.join(words)}"
    forwarding = ["-o", "ExitOnForwardFailure=yes", "-o", "ControlPath=none", "-R", f"{tunnel}:{address}"]
    # It stays on the terminal, where ssh may ask for a password, and must not die of the Ctrl-C that comes there.
    ignoring = ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]
    process = subprocess.Popen([*ignoring, *_SSH, *forwarding, host, _in_a_shell(command)], stdin=subprocess.PIPE)
    assert process.stdin
    with contextlib.suppress(BrokenPipeError):
        process.stdin.write((invitation + site.END_OF_INVITATION).encode())
        process.stdin.flush()
    return process


def _in_a_shell(command: str) -> str:
    """The user's own shell there need not be a POSIX one."""
    return f"sh -c {shlex.quote(command)}"


def _gone(hosts: Sequence[str], sites: Sequence[subprocess.Popen[bytes]]) -> str | None:
    ended = ((host, process.poll()) for host, process in zip(hosts, sites, strict=True))
    return next((f"the site on {host} has ended with status {status}" for host, status in ended if status), None)


def _stop_on_signals(sites: Sequence[subprocess.Popen[bytes]]) -> None:
    def stop(number: int, frame: Any) -> None:
        if signals.received and number == signal.SIGINT:  # A second Ctrl-C does not wait for the model.
            _hang_up(sites)
            os._exit(INTERRUPTED)
        signals.received = signal.Signals(number).name

    for number in signals.STOPPING:
        signal.signal(number, stop)


def _hang_up(sites: Sequence[subprocess.Popen[bytes]]) -> None:
    """A site ends when its input closes."""
    for process in sites:
        with contextlib.suppress(OSError):
            process.stdin.close()  # type: ignore[union-attr]
    for process in sites:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_LINGER_SECONDS / len(sites))
        process.kill()
