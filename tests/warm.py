"""A stand-in for `python` that starts at once. Importing torch would otherwise be most of a launch's time.

`warm.py serve SOCKET` imports the libraries once. `warm.py SOCKET ARGUMENTS` has it fork a process with this one's
environment and streams, passes signals on to that, and ends as it does. Each dies with the other.
"""

import contextlib
import importlib
import json
import os
import signal
import socket
import sys

LIBRARIES = "torch._dynamo torch.distributed.fsdp sklearn.datasets sklearn.metrics pandas pytest h5py mpifgm.api.site"


def signal_if_alive(child, number):
    with contextlib.suppress(ProcessLookupError):  # It may have ended, with its status still on the way.
        os.kill(child, number)


def stand_in(path, arguments):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(path)
        socket.send_fds(server, [json.dumps([arguments, dict(os.environ), os.getcwd()]).encode()], [0, 1, 2])  # noqa: PTH109
        child = int(server.recv(100))
        os.symlink(str(child), f"{path}.{os.getpid()}")  # noqa: PTH211  (for `ranks_of`)
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: signal_if_alive(child, number))
        status = int(server.recv(100) or 1)
    if status < 0:
        os.kill(os.getpid(), signal.SIGKILL)
    sys.exit(status)


def serve(path):
    """Returns only in a new process, with what that is to run."""
    import gc
    import select

    listener, running = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), {}
    listener.bind(path)
    listener.listen(100)
    print("listening", flush=True)
    for name in LIBRARIES.split():
        importlib.import_module(name)
    while True:
        for ready in select.select([sys.stdin, listener, *running.values()], [], [], 0.02)[0]:
            if ready is listener:
                client = listener.accept()[0]
                request, streams, *_ = socket.recv_fds(client, 1 << 17, 3)
                arguments, environment, folder = json.loads(request)
                for name in environment.get("WARM_IMPORTS", "").split():
                    importlib.import_module(name)
                gc.freeze()
                if not (child := os.fork()):
                    for other in (listener, client, *running.values()):
                        other.close()
                    return arguments, environment, folder, streams
                running[child] = client
                client.send(b"%d" % child)
                list(map(os.close, streams))
            for child in (child for child, client in running.items() if ready in (client, sys.stdin)):
                os.kill(child, signal.SIGKILL)
            if ready is sys.stdin:
                os._exit(0)
        while running and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with running.pop(ended[0]) as client, contextlib.suppress(OSError):
                client.send(b"%d" % os.waitstatus_to_exitcode(ended[1]))


def become(arguments, environment, folder, streams):
    import runpy

    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), environment["PATH"]])  # noqa: PTH120
    sys.executable = f"{sys.argv[2]}.sh"  # what it starts in turn is warm too
    sys.path[:0] = [folder, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-":
        sys.argv = arguments
        exec(open(0, closefd=False).read(), {"__name__": "__main__"})  # noqa: SIM115, PTH123
    elif arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], {"__name__": "__main__"})
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


if sys.argv[1] == "serve":
    become(*serve(sys.argv[2]))
else:
    stand_in(sys.argv[1], sys.argv[2:])
