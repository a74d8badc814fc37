"""The process that does the slow imports once, and what makes a fork of it the process that was asked for."""

import atexit
import contextlib
import fcntl
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from support.forking.client import NUMBER, fork_ranks, variables_for

# A module belongs here if many processes import it, and importing it starts no thread and opens no device.
PRELOADED = [
    "shardwise.backends.reference.backend",
    "shardwise.cli.app",
    "shardwise.cli.generate",
    "shardwise.cli.finetune.worker",
    "shardwise.autoshard.api",
    "shardwise.autoshard.worker.mesh.setup",
    "shardwise.train",
    "shardwise.train.trainer",
    "shardwise.engine.worker",
    "shardwise.autoshard.worker.calls",
    "shardwise.autoshard.worker.generation",
    *(["shardwise.backends.xla.worker"] if find_spec("jax") else []),
    "shardwise.spmd.worker",
    "support.interpreter",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.processing_auto",
    "transformers.models.llama.modeling_llama",
]


@contextlib.contextmanager
def running_servers():
    """Yields the environment variables that send processes to them.

    Ranks take turns between two servers, so that, like fresh ones, they differ in their hashes and addresses.
    """
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        paths = [f"{folder}/{name}" for name in ("even", "odd")]
        for path in paths:
            with socket.create_server(path, family=socket.AF_UNIX) as listener:
                server = subprocess.Popen(
                    [sys.executable, "-c", f"import {__name__} as server; server.main({listener.fileno()})"],
                    cwd=Path(__file__).parents[2],
                    pass_fds=[listener.fileno()],
                    stdin=subprocess.PIPE,  # closes when this process ends, however it does
                    stdout=subprocess.PIPE,  # sys.stdout remembers if it can seek, and a fork's may not
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # threads do not survive a fork
                    start_new_session=True,
                )
            servers.enter_context(server)
        yield variables_for(paths)


def main(listener):
    with socket.socket(fileno=listener) as listening:
        if sys.stdin in select.select([sys.stdin, listening], [], [])[0]:  # a run with no ranks needs no imports
            return
        gc.disable()
        for name in PRELOADED:
            import_module(name)
        fork_ranks()  # those of scripts
        gc.freeze()  # or a collection in a fork would copy every page
        gc.enable()
        atexit.register(gc.unfreeze)  # or nanobind reports what was frozen as leaked
        connection = _serve(listening)
    _run(_take_over(connection))


def _serve(listener):
    """Returns only in a fork. A client is sent its fork's pid and exit status, and kills it by hanging up."""
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    clients, killed = {}, set()
    while True:
        poller = select.poll()
        for each in (sys.stdin, woken, listener):
            poller.register(each, select.POLLIN)
        for pid in clients.keys() - killed:
            poller.register(clients[pid], select.POLLRDHUP)
        ready = dict(poller.poll())
        is_over = sys.stdin.fileno() in ready
        for pid in [pid for pid, client in clients.items() if is_over or client.fileno() in ready]:
            os.kill(pid, signal.SIGKILL)
            killed.add(pid)
        if is_over:
            os._exit(0)
        if woken.fileno() in ready:
            woken.recv(4096)
            while clients and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                killed.discard(ended[0])
                with clients.pop(ended[0]) as client, contextlib.suppress(OSError):
                    client.sendall(NUMBER.pack(os.waitstatus_to_exitcode(ended[1])))
        if listener.fileno() in ready:
            client = listener.accept()[0]
            if not (pid := os.fork()):
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for each in (woken, wake, *clients.values()):
                    each.close()
                return client
            clients[pid] = client
            with contextlib.suppress(OSError):
                client.sendall(NUMBER.pack(pid))


def _take_over(client):
    with client, client.makefile("rb") as lines:
        received = socket.recv_fds(client, 1, 64)[1]
        request = json.loads(lines.readline())
    _renumber(received, request["descriptors"])
    os.setsid()
    os.chdir(request["folder"])
    os.sched_setaffinity(0, request["cpus"])
    os.environ.clear()
    os.environ.update(request["environment"])
    os.getppid = lambda: request["caller"]  # a rank leaves if its parent is any other
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()
    sys.path[:1] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return request["arguments"]


def _renumber(descriptors, numbers):
    out_of_the_way = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in descriptors]
    for each in descriptors:
        os.close(each)
    for each, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(each, number)
        os.close(each)


def _run(arguments):
    sys.orig_argv = [sys.executable, *arguments]
    script = sys.modules["__main__"] = ModuleType("__main__")
    match arguments:
        case ["-P", "-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            sys.path.insert(0, "")
            exec(code, vars(script))
        case [path, *_]:
            sys.argv = arguments
            sys.path.insert(0, str(Path(path).parent))
            runpy.run_path(path, run_name="__main__")
