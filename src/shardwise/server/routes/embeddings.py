"""OpenAI's embeddings."""

import asyncio
import base64
import threading

import numpy as np
from fastapi import APIRouter, Request, Response

from shardwise.server.bodies import JsonRoute, large_json
from shardwise.server.embedder import Embedder
from shardwise.server.lease import Lease, lease_model
from shardwise.server.schemas import EmbeddingRequest, listed

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/embeddings")
async def embeddings(body: EmbeddingRequest, http: Request) -> Response:
    lease = await lease_model(http, body.model, Embedder, "embeddings", len(listed(body.input)))
    cancelled = threading.Event()  # a thread outlives its task
    http.state.cleanup.callback(cancelled.set)
    return await asyncio.to_thread(_embed, lease, body, cancelled)


def _embed(lease: Lease[Embedder], body: EmbeddingRequest, cancelled: threading.Event) -> Response:
    vectors, tokens = lease.model.embed(listed(body.input), body.dimensions, cancelled)
    lease.metrics.prompt_tokens.inc(tokens)
    written = vectors if body.encoding_format == "float" else map(_as_base64, vectors)
    data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(written)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return large_json({"object": "list", "data": data, "model": lease.name, "usage": usage})


def _as_base64(vector: list[float]) -> str:
    return base64.b64encode(np.array(vector, "<f4").tobytes()).decode()
