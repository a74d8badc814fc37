"""OpenAI's completions and chat completions."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response

from shardwise.server.api_error import ApiError
from shardwise.server.bodies import JsonRoute
from shardwise.server.chat import start_chat
from shardwise.server.completions import start_completion
from shardwise.server.generator import Generator
from shardwise.server.lease import lease_model
from shardwise.server.replies import Reply
from shardwise.server.schemas import ChatRequest, CompletionRequest, GenerationRequest, listed

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/completions")
async def completions(body: CompletionRequest, http: Request) -> Response:
    return await _generate(start_completion, body, len(listed(body.prompt)), http)


@router.post("/v1/chat/completions")
async def chat(body: ChatRequest, http: Request) -> Response:
    return await _generate(start_chat, body, 1, http)


async def _generate(
    start: Callable[[Generator, Any], Reply], body: GenerationRequest, prompts: int, http: Request
) -> Response:
    arrived = time.perf_counter()
    lease = await lease_model(http, body.model, Generator, "text", prompts * max(body.n, body.num_beams))
    try:
        reply = await asyncio.to_thread(start, lease.model, body)  # a long text or a grammar takes a while
    except RecursionError:
        raise ApiError(400, "The request is nested too deeply.") from None
    http.state.cleanup.callback(reply.stream.cancel)
    return await reply.respond(lease.name, lease.metrics, arrived)
