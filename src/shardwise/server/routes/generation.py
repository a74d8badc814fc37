"""OpenAI's completions and chat completions."""

from functools import partial

from fastapi import APIRouter, Request, Response

from shardwise.server.bodies import JsonRoute
from shardwise.server.chat import read_chat
from shardwise.server.completions import read_completion
from shardwise.server.replies import generate
from shardwise.server.schemas import ChatRequest, CompletionRequest, listed

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/completions")
async def completions(body: CompletionRequest, http: Request) -> Response:
    sequences = len(listed(body.prompt)) * max(body.n, body.num_beams)
    return await generate(http, body.model, partial(read_completion, body), sequences)


@router.post("/v1/chat/completions")
async def chat(body: ChatRequest, http: Request) -> Response:
    return await generate(http, body.model, partial(read_chat, body), max(body.n, body.num_beams))
