"""Loading the model, and serving it until a signal comes."""

import signal
import socket
import sys
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import uvicorn

from shardwise.errors import explained, notice
from shardwise.llm import LLM
from shardwise.server.app import create_app
from shardwise.server.embedder import Embedder, is_embedding_model
from shardwise.server.generator import Generator
from shardwise.server.guard import Guard
from shardwise.server.service import Service

_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that they close it first


def listen(host: str, port: int) -> socket.socket:
    with explained(f"Port {port} of {host} cannot be opened"):
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token is a small packet
    return listener


def load_model(model: str, chat_template: str | None, options: Mapping[str, Any]) -> Generator | Embedder:
    if is_embedding_model(model, options):
        return Embedder(model, **options)
    return Generator(LLM(model, **options), chat_template)


def serve(listener: socket.socket, service: Service, api_key: str | None) -> None:
    host, port = listener.getsockname()[:2]
    if api_key is None and host not in ("127.0.0.1", "::1"):
        notice("Without --api-key, anyone who can reach this port can use the model.")
    config = uvicorn.Config(
        Guard(create_app(service), api_key),
        lifespan="off",
        ws="none",
        log_level="warning",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    # uvicorn passes it on once the requests have ended.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(f"Error: {service.failure}" if service.failure else 0))
    print(f"Serving {service.name} at http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
    with closing(service):
        uvicorn.Server(config).run([listener])
