"""Loading the model, and serving it until a signal comes."""

import asyncio
import atexit
import gc
import signal
import socket
import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import uvicorn

from shardwise.errors import explained, warn
from shardwise.server.app import create_app
from shardwise.server.fleet import Fleet
from shardwise.server.host_check import HostCheck, is_local
from shardwise.server.middleware import GuardMiddleware

_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that they close it first
_UNSENT_BYTES = 64 << 10  # or the system takes megabytes of a stream before it shows that nobody reads it
_THREADS = 64  # asyncio's few would all be taken by one client's slow requests
_GIL_SECONDS = 0.0005  # how long such a thread keeps the event loop waiting, at each of its system calls


def listen(host: str, port: int) -> socket.socket:
    with explained(f"Port {port} of {host} cannot be opened"):
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token is a small packet
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    return listener


def serve(
    listener: socket.socket, fleet: Fleet, api_key: str | None, allowed_hosts: Collection[str], given_host: str
) -> None:
    host, port = listener.getsockname()[:2]
    if api_key is None and not is_local(host):
        warn("Without --api-key, anyone who can reach this port can use the model.")
    # On other addresses, clients come by names that the server cannot know.
    checks_host = is_local(host) or bool(allowed_hosts)
    check_host = HostCheck([*allowed_hosts, given_host.lower(), host], checks_host)
    config = uvicorn.Config(
        GuardMiddleware(create_app(fleet), api_key, check_host if api_key is None or allowed_hosts else None),
        lifespan="off",
        ws="none",
        log_level="warning",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    service = fleet.services[0]
    # uvicorn passes it on once the requests have ended.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(f"Error: {service.failure}" if service.failure else 0))
    print(f"Serving {service.name} at http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
    sys.setswitchinterval(_GIL_SECONDS)
    gc.freeze()  # or each full collection walks all of transformers and torch
    atexit.register(gc.unfreeze)  # or nanobind reports what was frozen as leaked
    with closing(fleet):
        _Server(config).run([listener])


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS, "shardwise"))
        await super().startup(sockets)
