"""The routes."""

import asyncio
import base64
import threading
import time
from collections.abc import Callable
from functools import partial
from importlib import metadata, resources
from typing import Any

import numpy as np
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from shardwise.errors import ShardwiseError
from shardwise.server.api_error import ApiError
from shardwise.server.bodies import JsonRoute, large_json
from shardwise.server.chat import start_chat
from shardwise.server.completions import start_completion
from shardwise.server.embedder import Embedder
from shardwise.server.generator import Generator
from shardwise.server.metrics import Metrics
from shardwise.server.replies import Reply
from shardwise.server.schemas import ChatRequest, CompletionRequest, EmbeddingRequest, GenerationRequest, listed
from shardwise.server.service import Service

_PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)
_ROUTES = "The API has /v1/chat/completions, /v1/completions, /v1/embeddings and /v1/models, so a base URL ends in /v1."


def create_app(service: Service) -> FastAPI:
    # FastAPI's own documentation pages load scripts from other hosts.
    app = FastAPI(title="shardwise", version=metadata.version("shardwise"), docs_url=None, redoc_url=None)
    metrics = Metrics(service)
    for kind in (ApiError, ShardwiseError, HTTPException):
        app.add_exception_handler(kind, _refuse)

    async def generate(
        start: Callable[[Generator, Any], Reply], body: GenerationRequest, prompts: int, http: Request
    ) -> Response:
        arrived, generator = time.perf_counter(), service.model_for(body.model, Generator, "text")
        http.state.cleanup.enter_context(service.admitting(prompts * max(body.n, body.num_beams)))
        try:
            reply = await asyncio.to_thread(start, generator, body)  # a long text or a grammar takes a while
        except RecursionError:
            raise ApiError(400, "The request is nested too deeply.") from None
        http.state.cleanup.callback(reply.stream.cancel)
        return await reply.respond(service.name, metrics, arrived)

    async def completions(body: CompletionRequest, http: Request) -> Response:
        return await generate(start_completion, body, len(listed(body.prompt)), http)

    async def chat(body: ChatRequest, http: Request) -> Response:
        return await generate(start_chat, body, 1, http)

    async def embeddings(body: EmbeddingRequest, http: Request) -> Response:
        embedder = service.model_for(body.model, Embedder, "embeddings")
        http.state.cleanup.enter_context(service.admitting(len(listed(body.input))))
        cancelled = threading.Event()  # a thread outlives its task
        http.state.cleanup.callback(cancelled.set)
        return await asyncio.to_thread(embed, embedder, body, cancelled)

    def embed(embedder: Embedder, body: EmbeddingRequest, cancelled: threading.Event) -> Response:
        vectors, tokens = embedder.embed(listed(body.input), body.dimensions, cancelled)
        metrics.prompt_tokens.inc(tokens)
        written = vectors if body.encoding_format == "float" else map(_as_base64, vectors)
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(written)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return large_json({"object": "list", "data": data, "model": service.name, "usage": usage})

    post = partial(app.router.add_api_route, methods=["POST"], route_class_override=JsonRoute)
    post("/v1/completions", completions)
    post("/v1/chat/completions", chat)
    post("/v1/embeddings", embeddings)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(service.name)]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        service.check_name(name)
        entry = {"id": name, "object": "model", "created": service.created, "owned_by": "shardwise"}
        return entry | {"max_model_len": service.model.max_context}

    @app.get("/health")
    async def health() -> dict[str, str]:
        service.check_up()
        return {"status": "ok"}

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/status", include_in_schema=False)  # private, for the page
    async def status() -> dict[str, Any]:
        return {"model": service.name, "ranks": metrics.ranks()}

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        text = resources.files("shardwise.server").joinpath("page.html").read_bytes()
        return HTMLResponse(text, headers={"Content-Security-Policy": _PAGE_POLICY})

    return app


async def _refuse(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code == 404:
        error = ApiError(404, f"There is no route {http.scope['path'][:200]}. {_ROUTES}")
    response = ApiError.of(error).response
    response.headers.update(getattr(error, "headers", None) or {})
    return response


def _as_base64(vector: list[float]) -> str:
    return base64.b64encode(np.array(vector, "<f4").tobytes()).decode()
