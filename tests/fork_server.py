"""A Python that has imported torch once, and forks a process for each `fork_client.py`.

Importing torch takes far longer than most jobs do. The forked process takes the client's arguments,
environment, folder and open files, and ends through the interpreter's own shutdown.

    python fork_server.py LISTENING_FD      # ends when its standard input closes
"""

import atexit
import contextlib
import ctypes
import fcntl
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import types

import psutil

PRELOADED = (
    "torch",
    "torch._dynamo",  # the first optimizer imports it
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "pytest",
)


def serve(listener):
    """Returns only in a forked process, with the connection to its client."""
    clients = {}
    while True:
        watched = [sys.stdin, listener, *clients.values()]
        ready, _, _ = select.select(watched, [], [], 0.02 if clients else None)
        if listener in ready:
            connection, _ = listener.accept()
            request = receive(connection)
            pid = os.fork()
            if pid == 0:
                for other in (listener, *clients.values()):
                    other.close()
                return connection, request
            for descriptor in request["files"].values():
                os.close(descriptor)
            clients[pid] = connection
        for pid, connection in list(clients.items()):
            # A client says nothing after its request, so a readable one has been killed.
            abandoned = connection in ready or sys.stdin in ready
            if abandoned:
                kill_with_descendants(pid)
            ended, status = os.waitpid(pid, 0 if abandoned else os.WNOHANG)
            if ended:
                with contextlib.suppress(OSError), clients.pop(pid):
                    connection.send(b"%d" % os.waitstatus_to_exitcode(status))
        if sys.stdin in ready:
            os._exit(0)


def receive(connection):
    """The client's request, or an empty one if it was killed before it could ask."""
    message, descriptors, _, _ = socket.recv_fds(connection, 1 << 20, 200)
    request = marshal.loads(message) if message else {"files": []}
    return request | {"files": dict(zip(request["files"], descriptors, strict=True))}


def kill_with_descendants(pid):
    process = psutil.Process(pid)
    for each in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            each.kill()


def take_over(connection, request):
    """Become what the client would have been."""
    if "arguments" not in request:
        os._exit(1)
    os.setsid()
    signal.signal(signal.SIGINT, signal.SIG_IGN if request["deaf"] else signal.default_int_handler)
    with connection:
        connection.send(b"%d" % os.getpid())
    # By way of higher numbers, since a descriptor may have arrived where another belongs.
    above = max(*request["files"], *request["files"].values()) + 1
    parked = {n: fcntl.fcntl(fd, fcntl.F_DUPFD, above) for n, fd in request["files"].items()}
    for descriptor in request["files"].values():
        os.close(descriptor)
    for number, descriptor in parked.items():
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    # New processes draw different numbers, and tests of synchronisation rely on it.
    sys.modules["torch"].default_generator.seed()
    importlib.import_module("numpy.random").seed()


def preload():
    """Import, and spare the exit from undoing it, which costs more than most jobs do.

    A job's own objects, threads and exit handlers still end as in any process.
    """
    kept = {}
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
    atexit.register(lambda: [sys.modules.pop(name, None) for name in kept])  # so it runs last
    before = set(sys.modules)
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    for name in sys.modules.keys() - before:
        if name.partition(".")[0] not in sys.stdlib_module_names:
            kept[name] = sys.modules[name]
    if hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)  # before the destructors of the libraries loaded so far
    gc.freeze()  # or each process would copy the whole heap as it collects
    gc.enable()


def run_as_main(first, *rest):
    """What `python first *rest` does."""
    if first == "-c":
        sys.argv, sys.path[0] = [first, *rest[1:]], ""
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    elif first == "-m":
        sys.argv, sys.path[0] = list(rest), os.getcwd()
        sys.modules["__main__"] = types.ModuleType("__main__")
        runpy._run_module_as_main(rest[0])
    else:
        sys.argv, sys.path[0] = [first, *rest], os.path.dirname(os.path.realpath(first))
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        main.__file__ = os.path.abspath(first)
        with open(first, "rb") as script:
            code = compile(script.read(), main.__file__, "exec")
        exec(code, vars(main))


if __name__ == "__main__":
    this_module = sys.modules["__main__"]  # kept alive once another takes its name
    preload()
    connection, request = serve(socket.socket(fileno=int(sys.argv[1])))
    take_over(connection, request)
    run_as_main(*request["arguments"])
