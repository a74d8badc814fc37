"""Serving the models until a signal comes."""

import asyncio
import atexit
import gc
import logging
import math
import os
import signal
import socket
import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import uvicorn
from fastapi import FastAPI
from huggingface_hub.utils.tqdm import disable_progress_bars
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from shardwise.errors import explained
from shardwise.logger import warn
from shardwise.server.access_log import AccessLog
from shardwise.server.app import create_app
from shardwise.server.fleet import Fleet
from shardwise.server.host_check import HostCheck, is_local
from shardwise.server.middleware import GuardMiddleware
from shardwise.server.service import THREADS

_log = logging.getLogger(__name__)
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that they close it first
_UNSENT_BYTES = 64 << 10  # or the system takes megabytes of a stream before it shows that nobody reads it
_GIL_SECONDS = 0.0005  # how long such a thread keeps the event loop waiting, at each of its system calls


def listen(host: str, port: int) -> socket.socket:
    with explained(f"Port {port} of {host} cannot be opened"):
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token is a small packet
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    return listener


@dataclass(frozen=True)
class Access:
    """Who may use the server."""

    api_key: str | None
    hosts: Collection[str]
    origins: Collection[str]


def configure_logging(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    # uvicorn's lower levels would repeat our own lines.
    for name, own in {"shardwise": level, "uvicorn": "error" if level == "error" else "warning"}.items():
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(own.upper())
    if not sys.stderr.isatty():  # in a file, a bar would run into the lines of other models' requests
        disable_progress_bars()


def serve(listener: socket.socket, fleet: Fleet, access: Access, given_host: str, drain_seconds: float | None) -> None:
    host, port = listener.getsockname()[:2]
    if access.api_key is None and not is_local(host):
        warn("Without --api-key, anyone who can reach this port can use the model.")
    config = uvicorn.Config(
        _guarded(create_app(fleet), access, host, given_host),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=None if drain_seconds is None else math.ceil(drain_seconds) + 1,
    )
    server = _Server(config, fleet, f"http://{f'[{host}]' if ':' in host else host}:{port}", drain_seconds)
    # uvicorn passes the signal on once the requests have ended.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    try:
        server.run([listener])
    finally:
        for service in fleet.services:
            if service.model:
                service.model.close()
        if fleet.is_opening and not server.failure:
            # Python cannot end cleanly under a thread that imports torch. Ranks leave with their caller.
            os._exit(128 + signal.SIGINT if sys.exception() else 0)
    if server.failure:
        raise server.failure


def _guarded(api: FastAPI, access: Access, host: str, given_host: str) -> ASGIApp:
    # On other addresses, clients come by names that the server cannot know.
    checks_host = is_local(host) or bool(access.hosts)
    check_host = HostCheck([*access.hosts, given_host.lower(), host], checks_host, access.origins)
    app: ASGIApp = GuardMiddleware(api, access.api_key, check_host if access.api_key is None or access.hosts else None)
    if access.origins:  # outside the guard: a preflight has no key, and a page must be able to read a refusal
        methods, exposed = ["GET", "HEAD", "POST", "DELETE"], ["x-request-id", "request-id", "retry-after"]
        app = CORSMiddleware(app, list(access.origins), methods, ["*"], expose_headers=exposed)
    return AccessLog(app, api.state.metrics)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, fleet: Fleet, url: str, drain_seconds: float | None) -> None:
        super().__init__(config)
        self._fleet, self._url, self._drain_seconds = fleet, url, drain_seconds
        self.failure: Exception | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS, "shardwise"))
        await super().startup(sockets)
        self._running = asyncio.create_task(self._run_fleet())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if not self.failure:
            _log.info("Shutting down, after %d running requests.", len(self.server_state.tasks))
        self._running.cancel()
        self._fleet.drain()
        if self._drain_seconds is not None:  # this ends the requests with errors that their clients can read
            asyncio.get_running_loop().call_later(self._drain_seconds, self._fleet.close)
        await super().shutdown(sockets)

    async def _run_fleet(self) -> None:
        try:
            await self._fleet.run(self._announce)
        except Exception as error:
            self.failure, self.should_exit = error, True

    def _announce(self) -> None:
        sys.setswitchinterval(_GIL_SECONDS)
        gc.freeze()  # or each full collection walks all of transformers and torch
        atexit.register(gc.unfreeze)  # or nanobind reports what was frozen as leaked
        print(f"Serving {', '.join(each.name for each in self._fleet.services)} at {self._url}", flush=True)
